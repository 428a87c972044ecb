"""The Megatron adapter, for any trainer. Only `settings` and `seams` can be imported without megatron-core."""
