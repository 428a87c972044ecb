"""OpenRLHF's actor around vLLM, with the plugins' engine arguments."""

import contextvars
import copy
from typing import Any

import ray
from openrlhf.trainer.ray import vllm_engine
from openrlhf.utils.agent import SingleTurnAgentExecutor

from ...plugins.manager import Plugins
from ...truncation import Truncation
from .. import requests

_asked: contextvars.ContextVar[Any] = contextvars.ContextVar("asked")
"""The sampling settings that the trainer gave to the running agent."""


def _note_asked(settings: Any) -> None:
    _asked.set(copy.copy(settings))


def _changed_by_agent(settings: Any) -> list[str]:
    asked = _asked.get(settings)
    request = {name: getattr(settings, name, None) for name in requests.NAMES}
    truncation = Truncation(asked.min_p, max(asked.top_k, 0), asked.top_p)
    return requests.foreign_settings(request, asked.temperature, truncation)


def replace_engine(plugins: Plugins) -> None:
    """Runs in the driver, before the engines are made."""
    changes, compares = plugins.merged("sampler_arguments"), plugins.implement("rollout_metrics")
    if plugins.implement("export_weights"):
        changes["worker_extension_cls"] = f"{__package__}.extension.WorkerExtension"
    if compares:
        changes |= {"logprobs_mode": "processed_logprobs", "max_logprobs": 1}
        print("nvfp4: set min_tokens=0 (was 1), which hid the end token from the sampler alone", flush=True)
    print(f"nvfp4: set vLLM's {', '.join(changes)}", flush=True)
    truncation = plugins.single("truncation") or Truncation()

    class RolloutRayActor(vllm_engine.RolloutRayActor.__ray_actor_class__):
        async def __init__(self, **arguments: Any) -> None:  # type: ignore[misc]
            await super().__init__(**arguments | changes)
            self._foreign: set[str] = set()

        async def generate_responses(self, *, sampling_params: Any, **request: Any) -> Any:
            from vllm.sampling_params import RequestOutputKind

            sampling_params = copy.copy(sampling_params)
            if compares:
                sampling_params.min_tokens, sampling_params.logprobs = 0, sampling_params.logprobs or 0
            for name, value in truncation.settings().items():
                if name != "top_p" and sampling_params.temperature:
                    setattr(sampling_params, name, value)
            _note_asked(sampling_params)
            if type(self.executor) is SingleTurnAgentExecutor:
                # It reads the tokens of the last output. An agent may read text, or outputs on the way.
                sampling_params.detokenize = bool(sampling_params.stop)
                sampling_params.output_kind = RequestOutputKind.FINAL_ONLY
            return await super().generate_responses(sampling_params=sampling_params, **request)

        async def generate(self, prompt_token_ids: Any, sampling_params: Any, *arguments: Any, **keywords: Any) -> Any:
            if type(self.executor) is not SingleTurnAgentExecutor:
                self._foreign.update(_changed_by_agent(sampling_params))
            return await super().generate(prompt_token_ids, sampling_params, *arguments, **keywords)

        async def foreign_settings(self) -> set[str]:
            """Those that an agent has passed since the last call."""
            found, self._foreign = self._foreign, set()
            return found

        async def collective_rpc(self, method: Any, *arguments: Any) -> Any:
            return await self.llm.collective_rpc(method, args=arguments)

    vllm_engine.RolloutRayActor = ray.remote(RolloutRayActor)
