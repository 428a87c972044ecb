"""The adapters for training frameworks, one folder each, and the code that they share."""
