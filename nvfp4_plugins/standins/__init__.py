"""What lets the real hosts run without a GPU or their compiled libraries. No GPU user's run loads it."""
