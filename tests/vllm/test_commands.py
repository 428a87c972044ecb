"""`vllm serve`, `nvfp4 diagnose` and `nvfp4 doctor`, each in processes of its own."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import engines  # noqa: F401  (it sets vLLM's variables)
import plants
import pytest
from helpers import DEVICE, GPU
from learning import gaps
from servers import ask_server
from tiny import byte_tokenizer, tiny_model

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.diagnosis.diagnose import Request, diagnose
from nvfp4_plugins.diagnosis.tables import as_text
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.samplers.vllm.frozen import Sampler

SMALL = {"kv_cache_memory_bytes": 64 << 20, "gpu_memory_utilization": 0.05}


def test_serve_quantizes_a_bf16_checkpoint_as_its_record_says(tmp_path):
    model = convert(tiny_model(device=DEVICE), ExecutionSpec.preset("miles"))
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", tmp_path, "--quantization=nvfp4_plugins"]
    command += [f"--{name}={value}" for name, value in SMALL.items()]
    body = {"prompt": [5, 6, 7], "max_tokens": 20, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    answer = ask_server(command, environment, "/v1/completions", body)["choices"][0]
    samples = [(body["prompt"] + answer["token_ids"], answer["logprobs"]["token_logprobs"])]
    assert gaps(model, samples).max() == 0
    assert gaps(convert(model, ExecutionSpec()), samples).max() > 0


@pytest.mark.parametrize(
    ("alignment", "plant", "causes"),
    [
        ("strict", None, ["clean"]),
        ("experts", plants.scale, ["weight_scale", "attention"]),
        (None, None, ["attention"]),
    ],
    ids=["strict", "planted", "bf16"],
)
def test_diagnose(tmp_path, alignment, plant, causes):
    if not GPU and alignment is None and version("vllm") != "0.24.0":
        pytest.skip("this vLLM's BF16 experts need a GPU")
    tiny_model(device=DEVICE).save_pretrained(tmp_path)
    spec = alignment and ExecutionSpec(alignment=alignment)
    settings = {"engine_arguments": SMALL, "prepare_sampler": plant, "sequences": 8, "control": False}
    report = diagnose(Request(str(tmp_path), "vllm", spec, spec, **settings))
    assert [finding["cause"] for finding in report["findings"]] == causes
    assert (report["logprob_gap"]["max"] == 0) == (alignment == "strict")
    assert report["layers"][0]["weights"] == {"experts": 6, "differing": {}}


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs two GPUs")
@pytest.mark.parametrize(("alignment", "expert_parallel"), [("strict", False), ("experts", True)])
def test_two_ranks_have_their_faults_named(tmp_path, alignment, expert_parallel):
    # With an even vocabulary the ranks share the head, and so sample the same tokens despite the faults.
    tiny_model(num_hidden_layers=3, vocab_size=332).save_pretrained(tmp_path)
    spec, split = ExecutionSpec(alignment=alignment), {"enable_expert_parallel": expert_parallel}
    settings = {"prepare_sampler": plants.second_rank, "sequences": 4, "tokens": 8, "control": False}
    arguments = {"tensor_parallel_size": 2, **split}
    report = diagnose(Request(str(tmp_path), "vllm", spec, spec, engine_arguments=arguments, **settings))
    scale, norm = report["findings"][:2]
    assert (scale["cause"], scale["layer"]) == ("weight_scale", 1) and "of expert 4 on rank 1 (1 of 18" in scale["text"]
    assert (norm["cause"], norm["layer"], norm["boundary"]) == ("ranks", 2, "expert inputs")
    assert "rank 1" in norm["text"] and "vllm on 2 ranks" in as_text(report)
    # The layer before the faults is the control.
    sound = report["layers"][0]
    assert sound["weights"] == {"experts": 6, "differing": {}} and sound["odd_rank"] is None
    assert not any(sound["equal_inputs"][name] for name in ("codes", "fc1", "fc2", "output"))
    assert alignment != "strict" or (len(report["findings"]) == 2 and not any(sound["own_routes"].values()))


@pytest.mark.parametrize("name", ["data_parallel_size", "pipeline_parallel_size"])
def test_a_split_that_hides_tokens_or_layers_from_a_rank_is_refused(name):
    with pytest.raises(SettingError, match=f"drop {name}"):
        Sampler("unread", None, 8, 0, {name: 2})


def test_doctor():
    done = subprocess.run([Path(sys.prefix, "bin", "nvfp4"), "doctor"], capture_output=True, text=True)
    print(done.stdout)
    assert "vllm patch points" in done.stdout and done.stdout.count("self-check passed") == 6
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert done.returncode == bool(failed)
    # The packs leave out libraries that the other trainers and engines import.
    packed = Path(sys.prefix, "offline").exists()
    assert [line for line in failed if not (packed and "raises ModuleNotFoundError" in line)] == []
