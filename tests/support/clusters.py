"""A Ray cluster on loopback whose nodes know nothing of any job. As a program it runs one until its input ends."""

import contextlib
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

QUICKSTART = Path(__file__).parents[2] / "recipes" / "quickstart"


def quickstart_environment(folder):
    """What the quickstart sets for the machine: loopback, and the stand-ins where there is no GPU."""
    sys.path.append(str(QUICKSTART))
    return runpy.run_path(QUICKSTART / "run.py")["environment"](folder)


@contextlib.contextmanager
def cluster(environment, gpus):
    """`gpus` has each node's count, which Ray takes on trust. Yields the address."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__, *map(str, gpus)], env=environment, **pipes) as nodes:
        yield next(line for line in nodes.stdout if line.startswith("address ")).split()[1]


def main():
    runpy.run_path(QUICKSTART / "no_dashboard.py")
    from ray.cluster_utils import Cluster

    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:
        os.environ["RAY_TMPDIR"] = scratch
        nodes = Cluster()
        try:
            for gpus in map(int, sys.argv[1:]):
                size = {"num_cpus": 16, "num_gpus": gpus, "object_store_memory": 256 << 20}
                nodes.add_node(**size, include_dashboard=False, node_ip_address="127.0.0.1")
            print("address", nodes.address, flush=True)
            sys.stdin.read()
        finally:
            nodes.shutdown()


if __name__ == "__main__":
    main()
