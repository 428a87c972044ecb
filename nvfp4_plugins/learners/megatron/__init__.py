"""The Megatron adapter, for any trainer. Only `settings` and `patch_points` can be imported without megatron-core."""
