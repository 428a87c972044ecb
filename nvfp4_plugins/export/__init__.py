"""Writes checkpoints: a trained one with packed experts (`export`), and a published one in BF16 (`dequantize`)."""
