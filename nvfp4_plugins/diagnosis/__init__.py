"""`nvfp4 diagnose` and `nvfp4 doctor`."""
