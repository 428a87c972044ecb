"""Chooses the forward pass from which PPO's ratio is computed.

Even a tiny optimizer step changes how values round to 4 bits, and PPO would clip that noise as if the policy had moved.
The smooth ratio measures the step with unquantized experts instead.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .. import log
from ..errors import SettingError
from ..models.convert import experts_with
from ..spec import ExecutionSpec
from .launch import Launch

_WITHOUT_PASS = "verl's bypass_mode and its separate_async trainer have none"


def choose_ratio(asked: str, launch: Launch, spec: ExecutionSpec) -> str:
    """Resolves `auto` to `own` or `smooth`, and announces what that means for this launch."""
    if asked == "smooth" and not launch.has_ratio_pass:
        raise SettingError(f"ratio=smooth needs a forward pass before the updates, and {_WITHOUT_PASS}: drop it")
    # An agent loop can return more trajectories than it was asked for, which adds updates.
    several = launch.updates_per_rollout > 1 or bool(launch.having("custom_loop"))
    noisy = several and spec.activation_scale != "none"
    if asked == "smooth" or (asked == "auto" and noisy and launch.has_ratio_pass):
        log.say(
            "ratio smooth: after a rollout's first update, PPO's ratio comes from forward passes with unquantized "
            "experts, so that 4-bit rounding noise is not clipped. nvfp4/ratio_pass_seconds is the price"
        )
        return "smooth"
    if noisy and launch.updates_per_rollout > 1:
        remedy = (
            "The default, ratio=auto, prevents it"
            if launch.has_ratio_pass
            else f"ratio=smooth needs a forward pass before the updates, and {_WITHOUT_PASS}"
        )
        log.say(
            f"ratio own, with {launch.updates_per_rollout} updates per rollout: each one draws the 4-bit rounding "
            "afresh, so the later ones clip more tokens than in BF16, whatever the gap. "
            f"Watch nvfp4/clipped_later_updates. {remedy}"
        )
    return "own"


class Smoothing:
    """A context manager that runs a learner's experts unquantized during a ratio pass."""

    def __init__(self) -> None:
        self._active = False

    @contextlib.contextmanager
    def __call__(self, model: nn.Module) -> Iterator[None]:
        self._active = True
        try:
            with experts_with(model, weight_scale="none", activation_scale="none"):
                yield
        finally:
            self._active = False

    def either(self, usual: Callable[..., Tensor], unquantized: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Returns a function that calls `unquantized` during a ratio pass, and `usual` otherwise.

        Megatron needs this, as its experts are functions and carry no spec that `experts_with` could change.
        """
        return lambda *arguments, **keywords: (unquantized if self._active else usual)(*arguments, **keywords)


def unquantized_rows(fc1: Any, fc2: Any, rows: Tensor, counts: list[int]) -> Tensor:
    """Runs the experts on rows [rows, hidden] in Megatron's grouped linears, which use BF16 outside a recipe."""
    gate, up = fc1(rows, counts).chunk(2, -1)
    return fc2(nn.functional.silu(gate) * up, counts)
