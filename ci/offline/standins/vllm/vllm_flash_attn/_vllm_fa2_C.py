"""Stands in for FlashAttention, which vLLM imports even when another backend runs."""
