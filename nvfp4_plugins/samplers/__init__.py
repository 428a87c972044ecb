"""One folder per inference engine."""
