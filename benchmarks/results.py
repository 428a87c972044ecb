"""Where the benchmarks keep their figures. BENCHMARK_DIR moves them from outputs/benchmarks."""

import json
import os
from pathlib import Path

import torch

FOLDER = Path(os.environ.get("BENCHMARK_DIR", Path(__file__).parents[1] / "outputs" / "benchmarks"))


def save(name, results):
    FOLDER.mkdir(parents=True, exist_ok=True)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    record = {"version": 1, "gpu": gpu, "results": results}
    (FOLDER / f"{name}.json").write_text(json.dumps(record, indent=1))
