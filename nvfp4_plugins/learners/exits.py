"""Ends a launch that cannot run, from a trainer's driver."""

import sys
from typing import NoReturn


def refuse_launch(error: Exception) -> NoReturn:
    """Prints one line and exits with status 2, as argparse does for bad input."""
    print(f"nvfp4: error: {error}", file=sys.stderr, flush=True)
    raise SystemExit(2) from None
