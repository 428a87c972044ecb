"""One folder per training framework."""
