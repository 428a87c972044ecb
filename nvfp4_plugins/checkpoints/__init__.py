"""Reads a Hugging Face checkpoint as transformers does, but one tensor at a time, for the commands."""
