"""For the benchmarks that start several verl runs on one GPU, as starting takes minutes."""

import contextlib
import json
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from nvfp4_plugins.standins.environment import python_path

HERE = Path(__file__).resolve().parent
QUICKSTART = HERE.parent / "recipes" / "quickstart"


def describe_model(folder, config):
    """Its tokenizer covers the vocabulary, so that sampled tokens, and with them the routes, vary."""
    shutil.rmtree(folder, ignore_errors=True)
    config.save_pretrained(folder)
    runpy.run_path(QUICKSTART / "echo_task.py")["write_tokenizer"](folder)
    description = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = description["model"]["vocab"]
    vocabulary |= {f"{index}"[::-1] + "x": index for index in range(len(vocabulary), config.vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(description))


def scratch_folder():
    (outputs := HERE.parent / "outputs").mkdir(exist_ok=True)
    if outputs.resolve().is_relative_to("/tmp"):
        sys.exit("the runs cannot see /tmp: move the checkout")
    return tempfile.TemporaryDirectory(dir=outputs, ignore_cleanup_errors=True)


class VerlRun:
    """The quickstart's launch with further arguments, one of which must load `in_rounds.py` as an external library.

    The two exchange files in `folder`, which that file describes.
    """

    def __init__(self, folder, arguments, poll):
        sys.path.append(str(QUICKSTART))
        self.name, self.folder, quickstart = folder.name, folder, runpy.run_path(QUICKSTART / "run.py")
        variables = {"RUN_FOLDER": str(folder), "RUN_POLL": str(poll), "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
        variables["PYTHONPATH"] = python_path(QUICKSTART, HERE)
        command = [HERE.parent / "ci" / "own_tmp.sh", *quickstart["command"](folder, Path("/tmp/ray"), arguments)]
        with (folder / "log.txt").open("w") as log:
            environment = quickstart["environment"](folder) | variables
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def running(self):
        return self.process.poll() is None

    def tell(self, name):
        (self.folder / name).touch()

    def read(self, name):
        return json.loads((self.folder / name).read_text()) if (self.folder / name).exists() else None

    def log(self):
        return (self.folder / "log.txt").read_text(errors="replace")

    def stop(self):
        children = []
        with contextlib.suppress(psutil.NoSuchProcess):
            children += psutil.Process(self.process.pid).children(recursive=True) if self.running() else ()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.kill()
        self.process.wait()
        psutil.wait_procs(children, timeout=3)  # the next run needs their GPU memory
