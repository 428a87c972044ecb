"""Zeroes the GPU code in a shared library that one architecture never loads, so that the library compresses well."""

import mmap
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

CONTAINER = struct.Struct("<IHHQ")  # magic number, version, size of this header, size of the images
IMAGE = struct.Struct("<HHIQ12xI")  # kind, version, size of this header, size of the code, architecture
MAGIC, PTX, CUBIN = 0xBA55ED50, 1, 2


def _fatbin_section(library: Path) -> tuple[int, int]:
    sections = subprocess.run(["readelf", "-SW", library], check=True, capture_output=True, text=True).stdout.split()
    offset, size = (int(field, 16) for field in sections[sections.index(".nv_fatbin") :][3:5])
    return offset, offset + size


def _containers(data: mmap.mmap, start: int, end: int) -> Iterator[list[tuple[int, int, slice]]]:
    """For each compiled source file, the kind, architecture and position of its images."""
    while (start := data.find(struct.pack("<I", MAGIC), start, end)) >= 0:
        _, _, header, size = CONTAINER.unpack_from(data, start)
        position, start, images = start + header, start + header + size, []
        while position < start:
            kind, _, header, size, architecture = IMAGE.unpack_from(data, position)
            images.append((kind, architecture, slice(position + header, position + header + size)))
            position += header + size
        yield images


def thin(library: Path, architecture: int) -> None:
    """Works in place. The driver loads machine code for its own architecture, or else the newest PTX that it can."""
    section = _fatbin_section(library)
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        for images in _containers(data, *section):
            present = {(kind, built_for) for kind, built_for, _ in images}
            fallback = max(((PTX, n) for n in range(architecture + 1) if (PTX, n) in present), default=None)
            loaded = (CUBIN, architecture) if (CUBIN, architecture) in present else fallback
            for kind, built_for, code in images:
                if (kind, built_for) != loaded:
                    data[code] = bytes(code.stop - code.start)
