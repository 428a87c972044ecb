"""Collectives and shape checks for the ranks of one sampler."""

from typing import Any

import torch
from torch import Tensor

from .errors import SettingError

LARGEST_ALL_REDUCE = 400 << 20
"""The bytes that a rank sends over NVLink in about 1.1 ms, which is the CPU time of launching one layer."""


def check_heads(config: Any, ranks: int) -> None:
    """Raises SettingError unless each of `ranks` ranks can hold whole attention heads and the KV heads they read."""
    text = config.get_text_config()
    heads = text.num_attention_heads
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    key_heads = getattr(text, "linear_num_key_heads", 0)
    sizes = [n for n in sizes if key_heads % n == 0]
    if ranks not in sizes:
        delta_net = f", and a delta net's {key_heads} key heads" if key_heads else ""
        raise SettingError(
            f"{ranks} ranks cannot share {heads} attention heads and {kv_heads} KV heads{delta_net}: "
            f"set the sampler's tensor parallel size to one of {', '.join(map(str, sizes))}"
        )


def share_of(count: int, rank: int, ranks: int) -> range:
    """Returns a rank's range out of `count` items. The first ranks take any remainder."""
    each, spare = divmod(count, ranks)
    first = rank * each + min(rank, spare)
    return range(first, first + each + (rank < spare))


def pass_a_sum(ranks: int) -> bool:
    """Whether that many ranks pass a running sum of the experts' outputs from one to the other.

    It moves the fewest bytes, but more than two ranks would have to wait for each other in turn.
    """
    return ranks == 2


def exchange_pays(values: float, ranks: int) -> bool:
    """Whether tensor-parallel ranks should use the sparse exchange for that many BF16 values of the experts' outputs.

    It moves fewer bytes than their all-reduce, but the CPU waits for its sizes, and so cannot launch kernels ahead.
    """
    return not pass_a_sum(ranks) and 4 * values * (1 - 1 / ranks) > LARGEST_ALL_REDUCE


class Ranks:
    """Wraps one of vLLM's or SGLang's groups of ranks, which have the same interface. No group means a single rank."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = group.rank_in_group if group else 0
        self.size: int = group.world_size if group else 1
        self.pass_a_sum = pass_a_sum(self.size)

    def share(self, count: int, rank: int | None = None) -> range:
        """Returns a rank's range out of `count` items, by default this one's."""
        return share_of(count, self.rank if rank is None else rank, self.size)

    def all_reduce(self, part: Tensor) -> Tensor:
        """All-reduces `part`. Each element must be nonzero on at most one rank, so that the sum is exact."""
        return self._group.all_reduce(part)

    def reduce_scatter(self, part: Tensor) -> Tensor:
        """Returns this rank's equal share of the rows that `all_reduce` would return."""
        return self._group.reduce_scatter(part, 0)

    def all_gather(self, part: Tensor, dim: int = -1) -> Tensor:
        """All-gathers the ranks' parts along `dim`."""
        return part if self.size == 1 else self._group.all_gather(part, dim)

    def send(self, tensor: Tensor, rank: int) -> None:
        """Sends a contiguous tensor to another rank, which must `receive` it."""
        self._group.send(tensor, rank)

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype, rank: int) -> Tensor:
        """Returns the tensor that another rank sends."""
        return self._group.recv(torch.Size(shape), dtype, rank)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends each rank its number of `rows`, in the ranks' order, and returns those that they sent to this one."""
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        torch.distributed.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self._group.device_group)
        return arrived

    def first_text(self, text: str | None) -> str | None:
        """Returns the text of the lowest rank that has one, or None. This is a collective: every rank must call it."""
        texts: list[str | None] = [text] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(texts, text, group=self._group.cpu_group)
        return next(filter(None, texts), None)


ALONE = Ranks()
