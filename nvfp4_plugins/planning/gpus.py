"""The memory and peak rates of each supported GPU, and clusters of them."""

import re
from typing import NamedTuple

from ..errors import SettingError, unknown

GIB = 2**30
NODE = 8
MAX_GPUS = 4096
NETWORK = 320e9
"""Bytes per second of a collective across nodes, taking 400 Gbit/s per GPU."""
PCIE = 25e9
CPU_MEMORY = 224 * GIB
"""The CPU memory that a learner may take for each GPU, of a node's 2 TiB."""


class Gpu(NamedTuple):
    """One type of GPU. `memory` is in bytes."""

    name: str
    memory: float
    bandwidth: float
    """Bytes per second that a copy reads and writes."""
    flops: float
    """FLOP/s of a large BF16 matmul."""
    link: float
    """Bytes per second of a collective inside a node."""
    narrow_cores: bool
    """Whether the tensor cores support MXFP8 and NVFP4, at 2 and 4 times the BF16 rate."""


def _gpu(name: str, gib: float, tb_per_s: float, tflops: float, link_gb_per_s: float, narrow_cores: bool) -> Gpu:
    """Scales a data sheet's rates by what an H200 reached: 4.22 of its 4.8 TB/s, and 806 of its 989 TFLOP/s."""
    return Gpu(name, gib * GIB, tb_per_s * 4.22e12 / 4.8, tflops * 806e12 / 989, link_gb_per_s * 0.8e9, narrow_cores)


GPUS = {
    gpu.name: gpu
    for gpu in (
        _gpu("A100", 79, 2.04, 312, 300, False),
        _gpu("H100", 79, 3.35, 989, 450, False),
        _gpu("H200", 139, 4.8, 989, 450, False),
        _gpu("B200", 178, 7.7, 2250, 900, True),
    )
}
MEASURED_GPU = "H200"


class Cluster(NamedTuple):
    """A number of GPUs of one type."""

    gpus: int
    gpu: Gpu

    @classmethod
    def parse(cls, text: str) -> "Cluster":
        """Reads the value of `--gpus`, such as `8xH100`. Raises `SettingError` for anything else."""
        if not (match := re.fullmatch(r"\s*(\d{1,9})\s*[x\N{MULTIPLICATION SIGN}]\s*(\S+)\s*", text, re.IGNORECASE)):
            raise SettingError(f"--gpus takes a count and a GPU, such as 8xH100, not {text!r}")
        count, name = int(match[1]), match[2].upper()
        if name not in GPUS:
            raise unknown("GPU", name, GPUS)
        if not 1 <= count <= MAX_GPUS or (count > NODE and count % NODE):
            raise SettingError(f"--gpus {text}: give 1 to {NODE} GPUs, or whole nodes of {NODE} up to {MAX_GPUS}")
        return cls(count, GPUS[name])

    def splits(self) -> range:
        """The possible numbers of GPUs that only sample. Beyond one node, verl gives each side whole nodes."""
        unit = NODE if self.gpus > NODE else 1
        return range(unit, self.gpus, unit)

    def __str__(self) -> str:
        return f"{self.gpus}x{self.gpu.name}"
