"""Several ranks as threads on one device, which take turns, and exchange tensors through a list."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from nvfp4_plugins.ranks import Ranks


class Group:
    def __init__(self, rank, parts, barrier, turn):
        self.rank_in_group, self.world_size = rank, len(parts)
        self._parts, self._barrier, self._turn = parts, barrier, turn
        self.sent = 0
        """The bytes that have left this rank, in all but all-reduces."""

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
        self.sent += part.nbytes * (self.world_size - 1)
        return torch.cat(self._exchange(part), dim)

    def send(self, part, rank):
        self.sent += part.nbytes
        self._exchange(part)

    def recv(self, shape, dtype, rank):
        part = self._exchange(None)[rank]
        assert (part.shape, part.dtype) == (shape, dtype)
        return part

    def reduce_scatter(self, part, dim):
        self.sent += part.nbytes * (self.world_size - 1) // self.world_size
        return sum(self._exchange(part)).chunk(self.world_size, dim)[self.rank_in_group]


class ThreadRanks(Ranks):
    def first_text(self, text):
        return next(filter(None, self._group._exchange(text)), None)

    def all_to_all(self, rows, sent, received):
        pieces = rows.split(sent)
        self._group.sent += rows.nbytes - pieces[self.rank].nbytes
        arrived = [theirs[self.rank] for theirs in self._group._exchange(pieces)]
        assert list(map(len, arrived)) == received
        return torch.cat(arrived)


def on_ranks(size, function):
    """Returns each rank's `function(ranks)`."""
    return on_groups(size, 1, lambda everyone, _: function(everyone))


def on_groups(size, peers, function):
    """Returns each rank's `function(all ranks, its group of `peers` consecutive ranks)`."""
    turn = threading.Lock()
    whole, *groups = (([None] * n, threading.Barrier(n), turn) for n in (size, *[peers] * (size // peers)))

    def run(rank):
        try:
            with turn:
                own = Group(rank % peers, *groups[rank // peers])
                return function(ThreadRanks(Group(rank, *whole)), ThreadRanks(own))
        except BaseException:
            for _, barrier, _ in (whole, *groups):
                barrier.abort()
            raise

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))
