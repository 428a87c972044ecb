"""One line of the doctor's report."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

Check = Callable[[], Iterable["Result"]]


class Result(NamedTuple):
    """The outcome of one check. Only `FAILED` makes the command exit with an error."""

    status: Literal["ok", "note", "absent", "FAILED"]
    subject: str
    detail: str


def in_one_line(error: BaseException) -> str:
    """Describes an error's root cause in one line. transformers and the engines wrap failed imports in other errors."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(error).split()).rstrip(".")
    if len(text) > 300:  # a long message often names its cause last
        text = f"{text[:150]} ... {text[-150:]}"
    return f"{type(error).__name__}: {text}"


def results_of(subject: str, check: Check) -> list[Result]:
    """Runs a check. If it raises or exits, that becomes its last result."""
    results = []
    try:
        for result in check():
            results.append(result)
    except (Exception, SystemExit) as error:
        results.append(Result("FAILED", subject, f"cannot be checked: {in_one_line(error)}"))
    return results
