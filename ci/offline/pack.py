"""Packs the trainers and engines into .hosts/ for a GPU machine without a network: `ci/pack_hosts.sh [PACK...]`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib
from thin import thin

HERE = Path(__file__).parent
TARGET = ["--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_34"]
ARCHITECTURE = 90  # Hopper


def pack(uv, name, recipe):
    archive = HERE.parents[1] / ".hosts" / f"{name}.tar.xz"
    archive.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder)
        install = [uv, "pip", "install", "-q", "--no-deps", "--link-mode=copy", *TARGET]
        for target, packages in {".": recipe["packages"], **recipe.get("folders", {})}.items():
            subprocess.run([*install, "--target", site / target, *packages.split()], check=True)

        def matches(patterns):
            return [path for pattern in patterns for path in site.glob(pattern)]

        for path in matches(["bin", *recipe.get("drop", [])]):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in matches(recipe.get("thin", [])):
            thin(path, ARCHITECTURE)
        for path in matches([*recipe.get("thin", []), *recipe.get("strip", [])]):
            subprocess.run(["strip", path], check=True)
        kept = sorted(path.name for path in site.iterdir())
        # Blocks are unpacked in parallel.
        compress = "xz -T0 --block-size=48MiB --x86 --lzma2=preset=2,dict=48MiB"
        subprocess.run(["tar", "--exclude=__pycache__", "-I", compress, "-cf", archive, "-C", site, *kept], check=True)
    print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    recipes = tomllib.loads((HERE / "packs.toml").read_text())
    for name in sys.argv[2:] or recipes:
        pack(sys.argv[1], name, recipes[name])
