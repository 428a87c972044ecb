"""Samples with transformers' own KV cache, from packed experts."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch

from ... import record
from ...errors import SettingError
from ...models import experts as layouts
from ...models import strict
from ...models.convert import convert
from ...models.layout import PROJECTIONS, expert_modules
from ...models.loading import load_model
from ...ops.experts import PackedExperts
from ...ops.strict import log_softmax
from ...spec import ExecutionSpec
from ..experts import StoredExperts
from ..frozen import Recorder, Recording, Sample

_BATCH = 64


class Sampler:
    """A `FrozenSampler` on a transformers model, which needs no inference engine."""

    ranks = 1

    def __init__(
        self, path: str, spec: ExecutionSpec | None, longest: int, seed: int, arguments: Mapping[str, Any]
    ) -> None:
        """`arguments` go to `from_pretrained`."""
        self.model = load_model(path, **arguments)
        self.spec = spec and record.recorded_spec(convert(self.model, spec).config)
        self._generator = torch.Generator(self.model.device).manual_seed(seed)
        self._hooks = contextlib.ExitStack()
        self._layers = {}
        for index, (name, module) in expert_modules(self.model).items():
            if spec is not None:
                module = _stored(index, module)
                self.model.set_submodule(name, module)
            self._layers[index] = module

    def generate(self, prompts: list[list[int]], tokens: int, temperature: float) -> list[Sample]:
        batches = (prompts[first : first + _BATCH] for first in range(0, len(prompts), _BATCH))
        return [sample for batch in batches for sample in self._generate(batch, tokens, temperature)]

    @torch.no_grad()
    def _generate(self, prompts: list[list[int]], tokens: int, temperature: float) -> list[Sample]:
        device, width = self.model.device, max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * (len(prompt) + tokens) for prompt in prompts])
        mask = mask.to(device)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        normalize = log_softmax if strict.is_installed(self.model) else functools.partial(torch.log_softmax, dim=-1)
        cache, chosen, scores = None, [], []
        for end in range(width, width + tokens):
            output = self.model(
                input_ids=ids,
                attention_mask=mask[:, :end],
                position_ids=positions[:, end - ids.shape[1] : end],
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            logprobs = normalize(output.logits[:, -1].float() / torch.full((1, 1), temperature, device=device))
            if logprobs.isnan().any():
                raise SettingError("the policy's log-probabilities hold a NaN: its activations overflow")
            cache, ids = output.past_key_values, logprobs.exp().multinomial(1, generator=self._generator)
            chosen.append(ids)
            scores.append(logprobs.gather(1, ids))
        return list(map(Sample, prompts, torch.cat(chosen, 1).tolist(), torch.cat(scores, 1).tolist()))

    def experts(self, layer: int) -> list[PackedExperts]:
        module = self._layers[layer]
        if self.spec is not None:
            return [module.nvfp4_store.packed()]
        return [PackedExperts(*layouts.operands(module, ExecutionSpec().unquantized()))]

    def start_recording(self, tokens: int, rows: int) -> None:
        def hook(index: int, module: Any, inputs: Any, output: torch.Tensor) -> None:
            self._recorder.add(index, inputs[0], inputs[1], inputs[2], output)

        self._recorder = Recorder(tokens, rows)
        for index, module in self._layers.items():
            self._hooks.enter_context(module.register_forward_hook(functools.partial(hook, index)))

    def stop_recording(self) -> list[dict[int, Recording]]:
        self._hooks.close()
        return [self._recorder.recordings()]


def _stored(index: int, module: Any) -> StoredExperts:
    shape, biased = layouts.shapes(module)[1], layouts.is_gpt_oss(module)
    with module.down_proj.device:
        stored = StoredExperts(index, shape, module.nvfp4_spec, biased=biased, clamp=layouts.clamp(module))
    for name in layouts.BIASES if biased else ():
        stored.load_bias(name, getattr(module, name))
    for projection in PROJECTIONS:
        for expert, matrix in enumerate(layouts.matrices(module, projection)):
            stored.nvfp4_store.load(expert, projection, matrix)
        if not stored.nvfp4_store.is_finite(projection):
            raise SettingError(f"{projection} in layer {index} holds a NaN or an infinity")
    return stored
