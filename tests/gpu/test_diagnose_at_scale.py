import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from helpers import DEVICE
from tiny import QWEN3_30B_WIDTHS, tiny_model

MEASURED = """
import sys, torch
from nvfp4_plugins.cli import main
code = main(sys.argv[1:])
print(torch.cuda.max_memory_allocated())
sys.exit(code)
"""


def peaks(command):
    """Bytes in the learner's process, in the sampler's, and of the learner on the GPU."""
    own = children = 0
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                own = max(own, memory.rss - memory.shared)
                for memory in (child.memory_info() for child in process.children()):
                    children = max(children, memory.rss - memory.shared)
            time.sleep(0.02)
        output = process.stdout.read()
    assert process.returncode == 0 and "Clean." in output
    return own, children, int(output.splitlines()[-1])


def test_memory_stays_flat_at_ten_times_the_tokens(tmp_path):
    tiny_model(device=DEVICE, **QWEN3_30B_WIDTHS, vocab_size=32768).save_pretrained(tmp_path)
    torch.cuda.empty_cache()
    command = [sys.executable, "-c", MEASURED, "diagnose", tmp_path, "--sampler=vllm", "--max-gap=0", "--no-control"]
    command += ["--engine=kv_cache_memory_bytes=1073741824", "--engine=gpu_memory_utilization=0.05"]
    with ThreadPoolExecutor() as threads:
        small, large = threads.map(peaks, ([*command, f"--sequences={count}"] for count in (256, 2560)))
    print("peak bytes:", small, large)
    assert all(0 < b < 1.15 * a for a, b in zip(small, large))
