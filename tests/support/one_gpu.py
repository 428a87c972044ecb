"""Several ranks on one GPU, over real NCCL. Without a GPU the same code runs over gloo.

NCCL refuses two ranks on a GPU unless it takes them for separate machines, and then it uses loopback sockets.
A collective takes milliseconds that way, so this tests results and never speed.
"""

import os
import socket

import torch
from helpers import GPU

from nvfp4_plugins import ranks

BACKEND = "nccl" if GPU else "gloo"


def own_machine(name):
    """Call this in each rank's process, before its first collective."""
    loopback = dict.fromkeys(["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"], "lo")
    os.environ.update(loopback, NCCL_HOSTID=str(name), NCCL_IB_DISABLE="1")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def join(rank, size, port):
    """As torchrun would start a rank that is alone on its machine."""
    own_machine(f"{port}-{rank}")
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    if GPU:
        torch.cuda.set_device(0)
    torch.distributed.init_process_group(BACKEND)


def note_graph_replays(folder, rank):
    replay = torch.cuda.CUDAGraph.replay

    def noted(graph):
        (folder / f"replayed.{rank}").touch()
        replay(graph)

    torch.cuda.CUDAGraph.replay = noted


def ranks_that_replayed(folder):
    return sorted(int(path.suffix[1:]) for path in folder.glob("replayed.*"))


def exchange_sparsely(folder, rank):
    """Makes two ranks exchange as more would, and sparsely for a tiny model's prompts. Notes that this ran on them."""
    ranks.pass_a_sum = lambda size: False
    ranks.LARGEST_ALL_REDUCE, all_to_all = 8 << 10, ranks.Ranks.all_to_all

    def noted(*arguments):
        (folder / f"exchanged.{rank}").touch()
        return all_to_all(*arguments)

    ranks.Ranks.all_to_all = noted


def ranks_that_exchanged(folder):
    """Returns those that have done so since the last call."""
    marks = list(folder.glob("exchanged.*"))
    for path in marks:
        path.unlink()
    return sorted(int(path.suffix[1:]) for path in marks)
