"""The weight sync: one wire format, its sender and its receiver. The transport is the host's."""
