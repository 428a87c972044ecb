"""The errors that a user can act on. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class SettingError(ValueError):
    """A setting, model or input file that is malformed or unsupported."""


class SyncError(RuntimeError):
    """The sampler does not hold the learner's weights."""


class GapError(RuntimeError):
    """Learner and sampler disagree where they must not."""

    def __init__(self, message: str, sequence: int = 0, token: int = 0, options: Iterable[str] = ()) -> None:
        """`options` are the arguments that give `nvfp4 diagnose` the run's arithmetic."""
        super().__init__(message)
        self.sequence, self.token, self.options = sequence, token, list(options)


def unknown(kind: str, name: object, known: Iterable[str]) -> SettingError:
    known = sorted(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f"did you mean {close[0]!r}? Known" if close else "known"
    return SettingError(f"unknown {kind} {name!r}; {hint}: {', '.join(known) or 'none'}")
