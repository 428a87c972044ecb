"""Extends verl's SGLang server, so that our method is registered before verl builds SGLang's arguments."""

from typing import Any

import ray
from sglang.srt.managers.io_struct import GetWeightsByNameReqInput
from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer, SGLangReplica

from ...samplers.sglang import register
from ...sync.receiver import require_version


class Server(SGLangHttpServer):
    """verl's SGLang server, with our quantization method and a check of the weight version."""

    async def launch_server(self, **address: Any) -> None:
        register()
        await super().launch_server(**address)

    async def require_weight_version(self, version: int) -> None:
        """Raises `SyncError` unless the engine holds that weight version."""
        from ...samplers.sglang.scheduler import VERSION_QUERY

        (held,) = await self.tokenizer_manager.get_weights_by_name(GetWeightsByNameReqInput(name=VERSION_QUERY))
        require_version(held, version)


class Replica(SGLangReplica):
    """A rollout replica that starts our `Server`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.server_class = ray.remote(Server)
