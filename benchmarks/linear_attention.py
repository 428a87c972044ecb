"""Finds flash-linear-attention. The packs hold it aside, as transformers would use it in every process that sees it."""

import os
import sys
import sysconfig
from pathlib import Path


def expose(keep_tuning=True):
    """Call this before transformers imports a model. Tuning that ran beside other work should not be kept."""
    sys.path.append(str(Path(sysconfig.get_path("purelib")) / "linear-attention"))
    os.environ["FLA_CACHE_RESULTS"] = str(int(keep_tuning))
