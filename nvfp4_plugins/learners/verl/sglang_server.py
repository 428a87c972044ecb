"""Extends verl's SGLang server with our quantization method, and with the plugins' side of the weight sync."""

from typing import Any

import ray
from sglang.srt.entrypoints import engine
from sglang.srt.managers.io_struct import GetWeightsByNameReqInput
from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer, SGLangReplica

from ...errors import SyncError
from ...samplers.sglang import register
from .job import current_job


class Server(SGLangHttpServer):
    """verl's SGLang server. If a plugin has `receive_weights`, its schedulers hand each sync to that receiver."""

    _has_receiver = False

    async def launch_server(self, **address: Any) -> None:
        register()  # before verl builds SGLang's arguments
        if current_job().plugins.implement("receive_weights"):
            from .sglang_extension import run_scheduler

            engine.run_scheduler_process, self._has_receiver = run_scheduler, True
        await super().launch_server(**address)

    async def set_global_steps(self, global_steps: int) -> None:
        """Ends a sync. verl calls this after the last bucket, and before the sampler gets requests again."""
        if self._has_receiver:
            await self._finish()
        await super().set_global_steps(global_steps)

    async def require_weight_version(self, version: int) -> None:
        """Raises `SyncError` unless the engine holds that weight version."""
        await self._finish(str(version))

    async def _finish(self, version: str = "") -> None:
        from .sglang_extension import FINISH

        (problem,) = await self.tokenizer_manager.get_weights_by_name(GetWeightsByNameReqInput(name=FINISH + version))
        if problem:
            raise SyncError(problem)


class Replica(SGLangReplica):
    """A rollout replica that starts our `Server`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.server_class = ray.remote(Server)
