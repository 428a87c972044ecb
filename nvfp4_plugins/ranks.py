"""The ranks that share one sampler."""

from typing import Any

import torch
from torch import Tensor


class Ranks:
    """An engine's tensor-parallel group, which has one interface in vLLM and SGLang, or a lone rank."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = group.rank_in_group if group else 0
        self.size: int = group.world_size if group else 1

    def share(self, count: int) -> range:
        """This rank's part of `count` things. The first ranks take what does not divide."""
        each, spare = divmod(count, self.size)
        first = self.rank * each + min(self.rank, spare)
        return range(first, first + each + (self.rank < spare))

    def merge(self, part: Tensor) -> Tensor:
        """For tensors whose every element is zero on all ranks but one, so that their sum rounds nothing."""
        return self._group.all_reduce(part)

    def join(self, part: Tensor) -> Tensor:
        """Concatenates the ranks' parts along the last dimension."""
        return part if self.size == 1 else self._group.all_gather(part, -1)

    def first(self, text: str | None) -> str | None:
        """The first rank's text that is not None. Every rank must call it."""
        texts: list[str | None] = [text] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(texts, text, group=self._group.cpu_group)
        return next(filter(None, texts), None)


ALONE = Ranks()
