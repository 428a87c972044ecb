"""The OpenRLHF adapter."""
