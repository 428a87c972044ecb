"""The errors that a user can act on. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class SettingError(ValueError):
    """A setting, model or input file that is malformed or unsupported."""


class SyncError(RuntimeError):
    """The sampler does not hold the learner's weights."""


class GapError(RuntimeError):
    """The learner's and the sampler's log-probabilities differ by more than the run allows."""

    def __init__(self, message: str, sequence: int = 0, token: int = 0, options: Iterable[str] = ()) -> None:
        """`sequence` and `token` locate the gap. `options` give `nvfp4 diagnose` the run's arithmetic."""
        super().__init__(message)
        self.sequence, self.token, self.options = sequence, token, list(options)


def unknown(kind: str, name: object, known: Iterable[str]) -> SettingError:
    """Builds the error for an unknown name, with the closest match and the list of known names."""
    known = sorted(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f"did you mean {close[0]!r}? Known" if close else "known"
    return SettingError(f"unknown {kind} {name!r}; {hint}: {', '.join(known) or 'none'}")
