"""The "nvfp4: ..." lines, each case in a process of its own, as logging's state is global."""

import os
import subprocess
import sys

import pytest

from nvfp4_plugins import log

IMPORT = "from nvfp4_plugins import log"
LINES = "log.say('100% said'); log.say('aside', stderr=True); log.warn('warned'); log.error('failed')"
OUT, ERR = "nvfp4: 100% said\n", "nvfp4: aside\nnvfp4: warned\nnvfp4: error: failed\n"
LOGGER = "logging.getLogger('nvfp4_plugins')"


def shown(*statements, level=""):
    command = [sys.executable, "-c", "\n".join(["import logging, logging.config, sys", *statements, LINES])]
    environment = {**os.environ, log.LEVEL_VARIABLE: level}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return done.stdout, done.stderr


@pytest.mark.parametrize(
    "setup",
    [
        "pass",
        "logging.basicConfig(level='ERROR')",
        "logging.basicConfig(level='DEBUG', force=True)",
        "logging.config.dictConfig({'version': 1, 'disable_existing_loggers': False, 'root': {'level': 'INFO'}})",
    ],
)
def test_each_line_shows_once_however_the_root_logger_is_set_up(setup):
    assert shown(setup, IMPORT) == shown(IMPORT, setup) == (OUT, ERR)


def test_lines_follow_a_replaced_stream():
    assert shown(IMPORT, "sys.stdout, sys.stderr = sys.stderr, sys.stdout") == (ERR, OUT)


def test_a_level_silences_them():
    quiet, expected = f"{LOGGER}.setLevel('WARNING')", ("", ERR.removeprefix("nvfp4: aside\n"))
    assert shown(quiet, IMPORT) == shown(IMPORT, quiet) == shown(IMPORT, level="warning") == expected
    out, err = shown(IMPORT, level="loud")
    assert out == OUT and err.endswith(ERR) and "=loud is ignored" in err


def test_a_handler_redirects_them():
    own = f"{LOGGER}.handlers = [logging.StreamHandler(sys.stdout)]"
    assert shown(own, IMPORT) == shown(IMPORT, own) == (OUT + ERR, "")
