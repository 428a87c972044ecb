"""Decides at start-up whether the learner reproduces the sampler's top-k, top-p and min-p truncation."""

from collections.abc import Mapping

from .. import log
from ..errors import SettingError
from ..spec import ExecutionSpec
from ..truncation import Truncation
from .launch import Feature, Launch

TRUNCATION_OPTIONS = ("top_k", "min_p")
"""These are plugin options because OpenRLHF has an argument for neither, and verl has none for `min_p`."""


def _with_options(truncation: Truncation, options: Mapping[str, str]) -> Truncation:
    if (text := options.get("top_k")) is not None:
        if not text.isdecimal() or not 2 <= int(text) < 1 << 31:
            raise SettingError(f"top_k={text!r} is not a whole number of 2 or more")
        if truncation.top_k not in (0, int(text)):
            raise SettingError(f"--nvfp4 top_k={text} contradicts the trainer's top_k={truncation.top_k}: remove one")
        truncation = truncation._replace(top_k=int(text))
    try:
        min_p = float(options.get("min_p", 0))
    except ValueError:
        min_p = -1
    if not 0 <= min_p < 1:
        raise SettingError(f"min_p={options['min_p']!r} is not a number from 0 to below 1")
    return truncation._replace(min_p=min_p)


def choose_truncation(
    launch: Launch, spec: ExecutionSpec, options: Mapping[str, str]
) -> tuple[Truncation | None, list[Feature]]:
    """Returns the truncation that both sides share, if any, and the settings that truncate in the sampler alone.

    Raises `SettingError` if an option is invalid, or if the learner could not reproduce it.
    """
    truncation = _with_options(launch.truncation, options)
    if not truncation.settings():
        return None, []
    obstacle = None
    if spec.alignment != "strict":
        obstacle = f"the learner does not truncate under alignment={spec.alignment}"
    elif truncation.top_k == 1:
        obstacle = "top_k=1 is greedy decoding, which has no policy gradient"
    if obstacle is None:
        log.say(f"truncation {truncation}: the learner rebuilds the kept tokens, and trains the truncated policy")
        return truncation, []
    for name in TRUNCATION_OPTIONS:
        if name in options:
            raise SettingError(f"--nvfp4 {name}={options[name]} would open a gap, as {obstacle}: remove it")
    return None, [feature._replace(remedy=f"{feature.remedy}: {obstacle}") for feature in launch.having("truncation")]
