"""The verl adapter."""
