"""Sequences with both sides' log-probabilities, which carry a framework's batches to the plugins."""

import json
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import GapError
from ..plugins.hookspecs import Rollout

FORMAT_VERSION = 1


class Scored(NamedTuple):
    """One sequence. `prompt` and `response` are token ids, and all but `prompt` are [response length].

    `sampler` and `learner` are log-probabilities, and `mask` marks the tokens that the sampler chose.
    """

    prompt: Tensor
    response: Tensor
    mask: Tensor
    sampler: Tensor
    learner: Tensor
    ages: Tensor | None = None
    """The age of each token's weights, as in `Rollout.ages`."""

    def current(self) -> Tensor:
        """Returns a mask of the tokens that the sampler chose with the learner's current weights."""
        return self.mask.bool() if self.ages is None else self.mask.bool() & (self.ages == 0)

    def differs(self) -> bool:
        """Returns whether the two log-probabilities differ for any current token."""
        return bool(((self.learner != self.sampler) & self.current()).any())

    def save(self, fault: GapError, folder: Path) -> Path:
        """Writes a prompts file for `nvfp4 diagnose`, whose prompt is the faulty token's context."""
        token, path = fault.token, folder.absolute() / "nvfp4_gap.jsonl"
        line = {
            "version": FORMAT_VERSION,
            "prompt_token_ids": self.prompt.tolist() + self.response[:token].tolist(),
            "prompt_length": len(self.prompt),
            "continuation_token_ids": self.response[token:].tolist(),
            "learner_logprob": self.learner[token].item(),
            "sampler_logprob": self.sampler[token].item(),
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(line) + "\n")
        return path


class SamplerSetup(NamedTuple):
    """A job's sampler, for the advice that follows a gap."""

    model: str
    engine: str
    temperature: float
    ranks: int
    """The tensor parallel size."""
    without_caches: str
    """The framework's settings that switch off CUDA graphs and the prefix cache."""


def with_evidence(
    fault: GapError, sequence: Scored, save_checkpoint: Callable[[], Path | None], folder: Path, setup: SamplerSetup
) -> GapError:
    """Saves a checkpoint and the faulty sequence. Returns the error to raise, which says what to run next.

    `save_checkpoint` returns the checkpoint's folder, or None if it wrote none. The sequence then goes into `folder`.
    """
    parts, checkpoint = [str(fault)], None
    try:
        checkpoint = save_checkpoint()
    except Exception as error:  # whatever the framework raises must not hide the gap
        parts.append(f"The checkpoint could not be saved: {error}")
    try:
        path = sequence.save(fault, checkpoint or folder)
    except OSError as error:
        return GapError(". ".join([*parts, f"The sequence could not be saved: {error}"]))
    command = ["nvfp4", "diagnose", setup.model, f"--sampler={setup.engine}", f"--prompts={path}"]
    command += [f"--temperature={max(setup.temperature, 0.01)}", *fault.options]
    if setup.ranks > 1:
        command.append(f"--engine={'tp_size' if setup.engine == 'sglang' else 'tensor_parallel_size'}={setup.ranks}")
    parts += [
        f"Saved {'the checkpoint of the weights before this step, and ' if checkpoint else ''}{path}",
        f"To find the layer where the two sides differ on this context, run `{shlex.join(command)}`",
    ]
    if setup.ranks > 1:
        parts += [
            f"That splits the sampler over {setup.ranks} GPUs of one machine, and loads the learner on one",
            "If the model does not fit, run `nvfp4 doctor` on every node, and repeat the job "
            f"{setup.without_caches} to test CUDA graphs and the prefix cache",
        ]
    return GapError(". ".join(parts))


def as_rollout(
    step: int,
    sequences: Sequence[Scored],
    clip_range: tuple[float, float],
    share: float = 1.0,
    loop: bool = False,
    cause: str = "",
) -> Rollout:
    """Pads the sequences on the right into one `Rollout`."""
    learner, sampler, mask = (
        pad_sequence([getattr(sequence, name) for sequence in sequences], batch_first=True)
        for name in ("learner", "sampler", "mask")
    )
    ages = None
    if any(sequence.ages is not None for sequence in sequences):
        rows = [torch.zeros(len(own.mask), dtype=torch.long) if own.ages is None else own.ages for own in sequences]
        ages = pad_sequence(rows, batch_first=True)
    return Rollout(step, learner, sampler, mask.bool(), clip_range, share, loop, cause, ages)
