"""The tables, plots, pages and statistics that the commands' reports share."""

DIAGNOSIS_VERSION = 1
"""The version of the JSON report that `nvfp4 diagnose` writes and `nvfp4 plan` reads."""
