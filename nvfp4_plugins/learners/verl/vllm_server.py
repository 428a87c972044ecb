"""Extends verl's vLLM server to skip per-token work whose results verl never reads. Its HTTP routes do not change."""

from typing import Any

import ray
from verl.workers.rollout.replica import RolloutReplicaRegistry
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica

from ...samplers.vllm.responses import WholeResponses, without_text


class Server(vLLMHttpServer):
    """verl's vLLM server, without detokenization and without an output for each token."""

    engine: Any

    async def run_server(self, args: Any) -> None:
        await super().run_server(args)
        self.engine = WholeResponses(self.engine)

    async def generate(self, prompt_ids: Any, sampling_params: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        return await super().generate(prompt_ids, without_text(sampling_params), *arguments, **keywords)


class Replica(vLLMReplica):
    """A rollout replica that starts our `Server`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.server_class = ray.remote(Server)


def register() -> None:
    """Makes verl use our replica class for vLLM, unless the user has registered their own."""
    if RolloutReplicaRegistry.get("vllm") is vLLMReplica:
        RolloutReplicaRegistry.register("vllm", lambda: Replica)
