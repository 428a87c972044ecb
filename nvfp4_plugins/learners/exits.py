"""Ends a launch that cannot run, from a trainer's driver."""

from typing import NoReturn

from .. import log


def refuse_launch(error: Exception) -> NoReturn:
    """Logs one line and exits with status 2, as argparse does for bad input."""
    log.error(str(error))
    raise SystemExit(2) from None
