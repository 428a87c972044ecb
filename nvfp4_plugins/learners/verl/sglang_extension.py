"""Hands verl's weight buckets to a plugin's receiver, in each of SGLang's scheduler processes."""

import pkgutil
from typing import Any

from sglang.srt.distributed import get_tp_group
from sglang.srt.managers.scheduler import run_scheduler_process
from sglang.srt.managers.tp_worker import BaseTpWorker
from sglang.srt.model_executor.model_runner import ModelRunner
from torch import Tensor

from ...errors import SyncError
from ...patch_points import wraps
from ...plugins.hookspecs import Receiver
from ...ranks import Ranks
from ...samplers.frozen import replaced
from ...samplers.sglang import patch_points
from .job import current_job

FINISH = "nvfp4_plugins.finish:"
"""SGLang 0.5 has no call that ends an update, so `get_weights_by_name` of this name does. It answers [error or None].

A weight version may follow the colon, which every rank must then hold."""


class _Sync:
    """One rank's calls to its receiver, if it has one. The first bucket after `finish` starts the next sync."""

    def __init__(self, model: Any, receiver: Receiver | None) -> None:
        self._model, self._receiver = model, receiver
        self._unfinished = False

    def update(self, update: Any, *arguments: Any, **keywords: Any) -> Any:
        """Lets SGLang unpack a bucket, and gives the receiver what the model's `load_weights` would have got."""
        if not self._receiver:
            return update(*arguments, **keywords)
        tensors: list[tuple[str, Tensor]] = []
        with replaced(self._model, "load_weights", tensors.extend):
            answer = update(*arguments, **keywords)
        if not self._unfinished:
            self._receiver.restart()
        self._unfinished = True
        self._receiver.receive(tensors)
        return answer

    def answer(self, get: Any, worker: Any, request: Any) -> Any:
        """Answers `FINISH` for all ranks, as only the first one replies."""
        if not request.name.startswith(FINISH):
            return get(worker, request)
        problem = self._finish(self._receiver, request.name.removeprefix(FINISH)) if self._receiver else None
        return [Ranks(get_tp_group()).first_text(problem)]

    def _finish(self, receiver: Receiver, version: str) -> str | None:
        try:
            if self._unfinished:
                self._unfinished = False
                receiver.finish()
            if version:
                receiver.require(int(version))
        except SyncError as error:  # an uncaught error would end the scheduler
            return str(error) or repr(error)
        return None


def _load_model(load: Any, runner: Any, *arguments: Any, **keywords: Any) -> None:
    load(runner, *arguments, **keywords)
    if not runner.is_draft_worker:
        sync = _Sync(runner.model, current_job().plugins.single("receive_weights", model=runner.model))
        wraps(pkgutil.resolve_name(patch_points.names().updater), "update_weights_from_tensor")(sync.update)
        wraps(BaseTpWorker, "get_weights_by_name")(sync.answer)


def run_scheduler(*arguments: Any, **keywords: Any) -> None:
    """Runs SGLang's scheduler process, which calls `receive_weights` once it has loaded the model."""
    wraps(ModelRunner, "load_model")(_load_model)
    run_scheduler_process(*arguments, **keywords)
