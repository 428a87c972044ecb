"""What the study compares, and what all its arms share."""

from typing import NamedTuple

from task import Task

from nvfp4_plugins import ExecutionSpec


class Settings(NamedTuple):
    """The task and the learning rate gained most in `--choose`, which runs BF16 alone."""

    task: Task = Task(31, 8)
    learning_rate: float = 3e-5
    seeds: tuple = (1, 2, 3, 4, 5)
    rollouts: int = 60
    samples: int = 512
    """Per rollout, in groups of `group`. An update takes a quarter of them."""
    group: int = 8
    held_out: int = 2048
    layers: int = 7
    solved: float = 0.28
    pretraining_steps: int = 2000

    @property
    def identity(self):
        """What runs must share to be compared."""
        return {**self._asdict(), "task": self.task.name, "seeds": None}


class Arm(NamedTuple):
    sampler: ExecutionSpec
    learner: ExecutionSpec | None
    """None is transformers' own model."""
    tis: bool = True
    updates: int = 4
    """Per rollout. With fewer, rollouts are smaller and more, so that samples and updates stay the same."""
    reference: str | None = None
    remedy: str | None = None


def both(spec, **rest):
    return Arm(spec, spec, **rest)


STRICT, EXPERTS = ExecutionSpec(alignment="strict"), ExecutionSpec(alignment="experts")
BF16, W4A16 = EXPERTS.unquantized(), STRICT.replace(activation_scale="none")
PER_TENSOR = EXPERTS.replace(weight_scale="expert", activation_scale="tensor", backward="original", bf16_last_layers=0)
SCORED_IN = {"BF16": STRICT.unquantized(), "W4A16": W4A16, "W4A4": STRICT}

GROUPS = {
    "Alignment": {
        "BF16": Arm(BF16, None, tis=False),
        "BF16 learner, NVFP4 sampler": Arm(EXPERTS, None),
        "per-tensor NVFP4, no TIS": both(PER_TENSOR, tis=False),
        "experts": both(EXPERTS),
        "experts, no TIS": both(EXPERTS, tis=False),
        "strict": both(STRICT),
        "strict, no TIS": both(STRICT, tis=False),
        "w4a16": both(W4A16),
        "fast": both(ExecutionSpec.preset("fast", alignment="strict")),
    },
    "Settings under strict": {
        "original backward": both(STRICT.replace(backward="original")),
        "no BF16 last layer": both(STRICT.replace(bf16_last_layers=0)),
        "4over6": both(STRICT.replace(four_over_six=True)),
        "KL to an NVFP4 reference": both(STRICT, reference="actor"),
        "KL to a BF16 reference": both(STRICT, reference="bf16"),
    },
    "Update noise": {
        "BF16, one update": Arm(BF16, None, tis=False, updates=1),
        "strict, one update": both(STRICT, updates=1),
        "ratio from BF16 activations": both(STRICT, remedy="smooth ratio"),
        "routes held": both(STRICT, remedy="held routes"),
        "learner with BF16 activations": Arm(STRICT, W4A16),
    },
}
ARMS = {name: arm for group in GROUPS.values() for name, arm in group.items()}
