"""Registers our drafts as a speculative algorithm of SGLang's."""

from typing import Any

from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from ... import record
from ...errors import SettingError
from .arguments import ALGORITHM

_DEFAULT_ROWS = 5
"""SGLang's `speculative_num_draft_tokens` counts a request's last token too, so this drafts up to 4."""


class _Algorithm(CustomSpecAlgo):
    def is_speculative(self) -> bool:
        # Only the model runner asks, to capture graphs for drafts of a fixed length. Ours run in its decode graphs.
        return False


def _configure(arguments: Any) -> None:
    if arguments.quantization != record.METHOD:
        raise SettingError(f"speculative_algorithm={ALGORITHM} needs --quantization {record.METHOD}")
    if arguments.speculative_num_draft_tokens is None:
        arguments.speculative_num_draft_tokens = _DEFAULT_ROWS
    # A draft follows the last step's tokens, so a step cannot be prepared while that one runs.
    arguments.disable_overlap_schedule = True


def _worker(arguments: Any) -> type:
    from .draft_worker import DraftWorker

    return DraftWorker


def register() -> None:
    """Registers the algorithm. Call it once per process."""
    SpeculativeAlgorithm.register(ALGORITHM, validate_server_args=_configure, spec_class=_Algorithm)(_worker)
