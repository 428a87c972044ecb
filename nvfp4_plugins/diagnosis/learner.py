"""The learner's side of a diagnosis: a frozen model that scores samples by teacher forcing."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..models import strict
from ..models.convert import convert, restore
from ..models.experts import operands
from ..models.layout import expert_modules
from ..models.loading import load_model
from ..ops.experts import PackedExperts, pack_experts
from ..ops.strict import score
from ..samplers.frozen import Sample
from ..spec import ExecutionSpec
from .layers import Calls

_BATCH_TOKENS = 8192


class Learner:
    """A checkpoint loaded with transformers. It runs in stock BF16 until `use` gives it a spec."""

    def __init__(self, path: str) -> None:
        self.model = load_model(path)
        self.layers = expert_modules(self.model)
        self.spec: ExecutionSpec | None = None

    def use(self, spec: ExecutionSpec | None) -> None:
        """Converts the model to a spec, or restores stock BF16 for None."""
        self.spec = spec
        restore(self.model) if spec is None else convert(self.model, spec)

    @torch.no_grad()
    def hidden(self, sequences: Sequence[list[int]]) -> Tensor:
        """Runs the sequences as one right-padded batch, and returns the last hidden states [batch, length, width]."""
        width = max(map(len, sequences))
        ids = torch.tensor([[*sequence, *[0] * (width - len(sequence))] for sequence in sequences])
        mask = torch.arange(width) < torch.tensor([len(sequence) for sequence in sequences])[:, None]
        inputs = {"input_ids": ids.to(self.model.device), "attention_mask": mask.long().to(self.model.device)}
        return self.model.base_model(**inputs, use_cache=False).last_hidden_state

    @torch.no_grad()
    def logits(self, samples: Sequence[Sample]) -> Iterator[Tensor]:
        """Yields each sample's logits [response tokens, vocabulary] at the positions that predict its response."""
        states = self.hidden([fed_tokens(sample) for sample in samples])
        for hidden, sample in zip(states, samples):
            rows = hidden[len(sample.prompt) - 1 :][: len(sample.response)]
            if strict.is_installed(self.model):
                yield strict.logits(self.model, rows)
            else:
                yield self.model.get_output_embeddings()(rows) / getattr(self.model.config, "logits_scaling", 1)

    def logprobs(self, logits: Tensor, sample: Sample, temperature: float) -> Tensor:
        """Returns the log-probabilities of a sample's response as FP32 on the CPU."""
        labels = torch.tensor(sample.response, device=logits.device)
        if strict.is_installed(self.model):
            return score(logits, labels, temperature)[0].cpu()
        return (logits.float() / temperature).log_softmax(-1).gather(1, labels[:, None])[:, 0].cpu()

    def score(self, samples: Sequence[Sample], temperature: float, label: str) -> np.ndarray:
        """Returns the log-probabilities of all response tokens, concatenated. `label` names the progress bar."""
        size = max(1, _BATCH_TOKENS // max(len(fed_tokens(sample)) for sample in samples))
        scores = []
        for first in tqdm(range(0, len(samples), size), label, unit="batch", leave=False, disable=None):
            batch = samples[first : first + size]
            scores += [self.logprobs(logits, sample, temperature) for logits, sample in zip(self.logits(batch), batch)]
        return torch.cat(scores).numpy()

    @contextlib.contextmanager
    def watching(self, watcher: Callable[[int, tuple[Tensor, ...], Tensor], None]) -> Iterator[None]:
        """Context manager: calls `watcher(layer, inputs, output)` after each expert layer runs."""
        with contextlib.ExitStack() as hooks:
            for index, (_, module) in self.layers.items():
                hook = functools.partial(lambda index, _, inputs, output: watcher(index, inputs, output), index)
                hooks.enter_context(module.register_forward_hook(hook))
            yield

    def packed(self, layer: int) -> PackedExperts:
        """Packs a layer's experts as a sampler with the learner's spec should hold them."""
        module = self.layers[layer][1]
        spec = module.nvfp4_spec if self.spec else ExecutionSpec().unquantized()
        return pack_experts(*operands(module, spec))

    @torch.no_grad()
    def run_experts(self, layer: int, calls: Calls) -> Tensor:
        """Runs a layer's experts on recorded inputs and routes."""
        return self.layers[layer][1](*calls.inputs(self.model.device))

    @torch.no_grad()
    def route(self, layer: int, hidden: Tensor) -> Tensor:
        """Returns the router's expert ids [tokens, K]. Routers differ by family, so the block runs up to its
        experts.
        """
        name, module = self.layers[layer]

        def stop(module: Any, inputs: tuple[Tensor, ...]) -> None:
            raise _Routed(inputs[1])

        with module.register_forward_pre_hook(stop):
            try:
                self.model.get_submodule(name.rpartition(".")[0])(hidden[None].to(self.model.device))
            except _Routed as routed:
                return routed.args[0]
        raise AssertionError(f"{name} did not run")

    @torch.no_grad()
    def take_step(self, size: float, seed: int) -> None:
        """Moves every weight by `size` in a random direction, as Adam's first step does with that learning rate."""
        generator = torch.Generator(self.model.device).manual_seed(seed)
        for parameter in self.model.parameters():
            for part in parameter.view(-1).split(1 << 24):
                signs = torch.empty_like(part, dtype=torch.float32).bernoulli_(generator=generator) * 2 - 1
                part.copy_(part.float() + size * signs)


class _Routed(Exception):
    pass


def fed_tokens(sample: Sample) -> list[int]:
    """Returns the tokens that the model reads for a sample: all but the last."""
    return sample.prompt + sample.response[:-1]
