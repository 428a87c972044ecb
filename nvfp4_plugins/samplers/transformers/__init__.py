"""A converted transformers model as a sampler, for diagnosis without an engine."""
