"""The package's "nvfp4: ..." lines, which all go through the `nvfp4_plugins` logger.

Trainers and engines each set the root logger up in their own way, mostly so that it drops INFO. So this logger has a
handler of its own and does not propagate: each line shows once, whatever they do. A level or a handler that the user
has given the logger before this module is imported is kept, and that handler then takes the place of ours.
"""

import logging
import os
import sys

LEVEL_VARIABLE = "NVFP4_PLUGINS_LOG_LEVEL"
"""Sets the logger's level in processes that run no code of the user's, such as Ray's workers and the engines."""

logger = logging.getLogger("nvfp4_plugins")


def say(line: str, *, stderr: bool = False) -> None:
    """Logs `nvfp4: LINE` as INFO. By default it shows on standard output, or with `stderr` on standard error."""
    logger.info("nvfp4: %s", line, extra={"stderr": stderr}, stacklevel=2)


def warn(line: str, *, stderr: bool = True) -> None:
    """Logs `nvfp4: LINE` as WARNING. By default it shows on standard error, or without `stderr` on standard output."""
    logger.warning("nvfp4: %s", line, extra={"stderr": stderr}, stacklevel=2)


def error(line: str) -> None:
    """Logs `nvfp4: error: LINE` as ERROR. By default it shows on standard error."""
    logger.error("nvfp4: error: %s", line, stacklevel=2)


class _Console(logging.Handler):
    """Writes bare messages. It looks its stream up for each one, as Ray and vLLM replace the streams of a process."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if getattr(record, "stderr", record.levelno >= logging.WARNING) else sys.stdout
        try:
            stream.write(self.format(record) + "\n")
            stream.flush()
        except Exception:  # as in logging's own handlers: a closed stream must not end a run
            self.handleError(record)


def _set_up() -> None:
    if not logger.handlers:
        logger.addHandler(_Console())
    logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
        name = os.environ.get(LEVEL_VARIABLE) or "INFO"
        try:
            logger.setLevel(name.upper())
        except ValueError:
            warn(f"{LEVEL_VARIABLE}={name} is ignored: use DEBUG, INFO, WARNING or ERROR")


_set_up()
