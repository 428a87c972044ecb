"""Conversion of transformers models: which layers, and how they run."""
