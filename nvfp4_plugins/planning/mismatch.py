"""The expected gap between a token's log-probability when it is sampled and when it is trained on."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import SettingError
from ..reporting import DIAGNOSIS_VERSION
from ..spec import ExecutionSpec
from .job import Setting
from .shape import Shape

MAX_FILE_BYTES = 16 << 20


def _same_forward(one: ExecutionSpec | None, other: ExecutionSpec | None) -> bool:
    return one.replace(backward=other.backward) == other if one and other else one == other


class Measurement(NamedTuple):
    """Mean absolute gaps in nats, from a report of `nvfp4 diagnose`."""

    spec: ExecutionSpec | None
    model: str
    step_size: float
    gap: float
    """The gap between learner and sampler on equal weights."""
    noise: float
    """The gap between the learner before one update and after it."""
    bf16_noise: float

    def covers(self, setting: Setting) -> bool:
        """Whether this was measured with the setting's forward pass."""
        return setting.candidate and _same_forward(self.spec, setting.spec)

    def expected(self, lag: np.ndarray) -> float:
        """Returns the expected gap. `lag[i]` is the share of tokens that are trained on i updates after sampling.

        The first update already re-randomizes the 4-bit rounding, so that noise does not grow. Each further update is
        assumed to add an independent step of the size measured in BF16.
        """
        later = np.sqrt(max(self.gap, self.noise) ** 2 + np.arange(len(lag) - 1) * self.bf16_noise**2)
        return float(lag[0] * self.gap + lag[1:] @ later)


def read_report(path: Path, shape: Shape) -> list[Measurement]:
    """Reads the run in a diagnosis report, and its BF16 control if any. Raises `SettingError` for a bad file."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise SettingError(f"larger than {MAX_FILE_BYTES >> 20} MiB")
        return _measurements(json.loads(text), shape)
    except (OSError, SettingError) as error:
        problem = str(error)
    except (ValueError, RecursionError) as error:
        problem = f"not valid JSON ({error}): give the file that `nvfp4 diagnose --json` wrote"
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "its parts are of other types"
        problem = f"not a report of `nvfp4 diagnose --json`, as {cause}"
    raise SettingError(f"--report {path}: {problem}")


def _measurements(report: Any, shape: Shape) -> list[Measurement]:
    if report["version"] != DIAGNOSIS_VERSION:
        raise SettingError(
            f"version {report['version']!r} is not {DIAGNOSIS_VERSION}: upgrade nvfp4-plugins to read it"
        )
    model, noise = str(report["model"]), report["update_noise"]
    if (layers := len(report["layers"])) != len(shape.expert_layers):
        raise SettingError(f"{model} has {layers} expert layers, not {len(shape.expert_layers)}: diagnose this model")
    learner, sampler = (report[side] for side in ("learner", "sampler"))
    ours, theirs = (
        None if side["spec"] is None else ExecutionSpec.from_dict(side["spec"]) for side in (learner, sampler)
    )
    if not _same_forward(ours, theirs) or learner["temperature"] != sampler["temperature"]:
        raise SettingError("its two sides differ in spec or temperature, as no planned run does: diagnose with --nvfp4")
    if not (step_size := _number(noise, "step_size")):
        raise SettingError("it took a step of size 0: diagnose with your learning rate as --step-size")
    bf16 = _number(noise["bf16"], "mean")
    own = _number(noise["learner"], "mean") if ours else bf16
    found = [Measurement(ours, model, step_size, _number(report["logprob_gap"], "mean"), own, bf16)]
    if report["bf16_control"]:
        found.append(Measurement(None, model, step_size, _number(report["bf16_control"], "mean"), bf16, bf16))
    return found


def _number(part: Any, key: str) -> float:
    if type(value := part[key]) not in (int, float) or not 0 <= value < 1e6:
        raise SettingError(f"it has a {key} of {json.dumps(value)}: repair what its verdict names, and diagnose again")
    return float(value)
