"""The weight sync: a manifest of what a sampler holds, a sender and a receiver. The transport is the framework's."""
