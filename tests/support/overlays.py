"""A package's real files in another folder, where a test can patch them."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from nvfp4_plugins.standins.environment import python_path


def overlay(package, folder):
    """Links to the installed files. Returns the environment that imports them."""
    shutil.copytree(Path(find_spec(package).origin).parent, folder / package, copy_function=os.symlink)
    return {**os.environ, "PYTHONPATH": python_path(folder)}


def nvfp4(*arguments, environment):
    command = [sys.executable, Path(sys.prefix, "bin", "nvfp4"), *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def patched(package, folder):
    environment = overlay(package, folder)
    done = nvfp4("patch", "apply", package, environment=environment)
    assert done.returncode == 0, done.stderr
    return environment
