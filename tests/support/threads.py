"""Several ranks as threads on one device, which take turns, and exchange tensors through a list."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from nvfp4_plugins.ranks import Ranks


class Group:
    def __init__(self, rank, parts, barrier, turn):
        self.rank_in_group, self.world_size = rank, len(parts)
        self._parts, self._barrier, self._turn = parts, barrier, turn

    def _exchange(self, part):
        self._parts[self.rank_in_group] = part
        self._turn.release()
        try:
            self._barrier.wait()
            parts = list(self._parts)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return parts

    def all_reduce(self, part):
        return sum(self._exchange(part))

    def all_gather(self, part, dim):
        return torch.cat(self._exchange(part), dim)


class ThreadRanks(Ranks):
    def first(self, text):
        return next(filter(None, self._group._exchange(text)), None)


def on_ranks(size, function):
    """Returns each rank's `function(ranks)`."""
    shared = [None] * size, threading.Barrier(size), threading.Lock()

    def run(rank):
        try:
            with shared[2]:
                return function(ThreadRanks(Group(rank, *shared)))
        except BaseException:
            shared[1].abort()
            raise

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))
