"""Changes what a new process finds installed, through a folder at the front of its path."""

import os


def declare(folder, name, release, *requirements):
    """Only the metadata: the code that is imported stays the environment's own."""
    info = folder / f"{name.replace('-', '_')}-{release}.dist-info"
    info.mkdir(parents=True)
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {release}"]
    (info / "METADATA").write_text("\n".join([*fields, *(f"Requires-Dist: {line}" for line in requirements)]) + "\n")


def in_front(folder):
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
