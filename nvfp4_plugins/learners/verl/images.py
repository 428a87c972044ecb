"""Finds out whether a launch's prompts have images or videos."""

import os
from collections.abc import Iterator
from typing import Any

import pyarrow.parquet
from verl.utils.fs import copy_to_local

from ...plugins.launch import Feature
from .keys import plain


def image_features(config: Any, model_config: Any) -> Iterator[Feature]:
    """Yields a feature that rules out strict alignment if the datasets have images or videos.

    Only Parquet files are read. With images from elsewhere, a strict sampler and learner raise an error later.
    """
    if getattr(model_config, "vision_config", None) is None:
        return
    columns = [plain(config, f"data.{kind}_key") for kind in ("image", "video")]
    for key in ("data.train_files", "data.val_files"):
        files = plain(config, key) or []
        for file in [files] if isinstance(files, str) else files:
            if file.endswith(".parquet") and (column := _filled(copy_to_local(os.path.expanduser(file)), columns)):
                yield Feature("blocks_strict", f"{key} has {column} in {file}", "strict runs text only")
                return


def _filled(path: str, columns: list[str]) -> str | None:
    """Returns the first of these columns in which some row has an entry, if any."""
    if not os.path.isfile(path):  # verl reports a missing file itself
        return None
    with pyarrow.parquet.ParquetFile(path) as table:
        for column in (name for name in columns if name in table.schema_arrow.names):
            if any(any(rows[0].to_pylist()) for rows in table.iter_batches(64, columns=[column])):
                return column
    return None
