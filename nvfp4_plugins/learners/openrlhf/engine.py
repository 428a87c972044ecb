"""Extends OpenRLHF's Ray actor around vLLM with the plugins' engine arguments."""

import contextvars
import copy
import json
from typing import Any

import ray
from openrlhf.trainer.ray import vllm_engine
from openrlhf.utils.agent import SingleTurnAgentExecutor

from ... import log
from ...plugins.manager import Plugins
from ...truncation import Truncation
from .. import requests
from ..probe import Answer

VERSION = "nvfp4_weight_version"
"""The key in a trajectory's logs for the number of syncs that its engine had received when it began."""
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
    """Replaces `RolloutRayActor` with a subclass. Call it in the driver, before the engines are created."""
    changes, compares = plugins.merged("sampler_arguments", engine="vllm"), plugins.implement("rollout_metrics")
    exports, job = plugins.implement("export_weights"), json.dumps(plugins.settings)
    if exports:
        changes["worker_extension_cls"] = f"{__package__}.extension.WorkerExtension"
    if compares:
        changes |= {"logprobs_mode": "processed_logprobs", "max_logprobs": 1}
        log.say("set min_tokens=0 (was 1), which hid the end token from the sampler alone")
    log.say(f"set vLLM's {', '.join(changes)}")
    truncation = plugins.single("truncation") or Truncation()

    class RolloutRayActor(vllm_engine.RolloutRayActor.__ray_actor_class__):
        async def __init__(self, **arguments: Any) -> None:  # type: ignore[misc]
            await super().__init__(**arguments | changes)
            if exports:
                await self.llm.collective_rpc("load_plugins", args=(job,))
            self._foreign: set[str] = set()
            self._version = 0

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
                # This executor reads only the final tokens. An agent may also read text or partial outputs.
                sampling_params.detokenize = bool(sampling_params.stop)
                sampling_params.output_kind = RequestOutputKind.FINAL_ONLY
            logs = {VERSION: self._version}
            responses = await super().generate_responses(sampling_params=sampling_params, **request)
            return [own | {"extra_logs": {**(own.get("extra_logs") or {}), **logs}} for own in responses]

        async def probe(self, prompt: list[int], tokens: int, temperature: float) -> Answer:
            """Samples exactly `tokens` tokens with their log-probabilities, for the gap check."""
            from vllm import SamplingParams

            settings = {"max_tokens": tokens, "ignore_eos": True, "logprobs": 0, "detokenize": False}
            sampling = SamplingParams(temperature=temperature, **settings, **truncation.settings())
            (output,) = (await super().generate(prompt, sampling)).outputs
            logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs)]
            return Answer(prompt, list(output.token_ids), logprobs)

        async def weight_version(self) -> int:
            """Returns the number of packed syncs that this engine has finished."""
            return self._version

        async def generate(self, prompt_token_ids: Any, sampling_params: Any, *arguments: Any, **keywords: Any) -> Any:
            if type(self.executor) is not SingleTurnAgentExecutor:
                self._foreign.update(_changed_by_agent(sampling_params))
            return await super().generate(prompt_token_ids, sampling_params, *arguments, **keywords)

        async def foreign_settings(self) -> set[str]:
            """Returns the settings that agents have passed since the last call and the learner cannot reproduce."""
            found, self._foreign = self._foreign, set()
            return found

        async def collective_rpc(self, method: Any, *arguments: Any) -> Any:
            answers = await self.llm.collective_rpc(method, args=arguments)
            self._version += method == "finish_sync"
            return answers

    vllm_engine.RolloutRayActor = ray.remote(RolloutRayActor)
