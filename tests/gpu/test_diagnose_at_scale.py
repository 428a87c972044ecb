import json
import subprocess
import sys

from helpers import DEVICE
from tiny import QWEN3_30B_WIDTHS, tiny_model

MEASURED = """
import json, resource, sys, torch
from nvfp4_plugins.cli import main
if __name__ == "__main__":
    code = main(sys.argv[1:])
    peaks = [resource.getrusage(who).ru_maxrss << 10 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    print(json.dumps([*peaks, torch.cuda.max_memory_allocated()]))
    sys.exit(code)
"""


def test_memory_stays_flat_at_ten_times_the_tokens(tmp_path):
    tiny_model(device=DEVICE, **QWEN3_30B_WIDTHS, vocab_size=32768).save_pretrained(tmp_path)
    command = [sys.executable, "-c", MEASURED, "diagnose", tmp_path, "--sampler=vllm", "--max-gap=0", "--no-control"]
    command += ["--engine=kv_cache_memory_bytes=1073741824", "--engine=gpu_memory_utilization=0.05"]
    runs = [
        subprocess.Popen([*command, f"--sequences={count}"], stdout=subprocess.PIPE, text=True) for count in (256, 2560)
    ]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0] and all("Clean." in output for output in outputs)
    small, large = (json.loads(output.splitlines()[-1]) for output in outputs)
    print("peak bytes of the learner, the sampler and the learner's GPU:", small, large)
    assert all(b < 1.1 * a for a, b in zip(small, large))
