"""SGLang's arguments, `nvfp4 diagnose`, `nvfp4 doctor` and the patch."""

import json
import os
import subprocess
import sys

import pytest
import sglang_engines
from helpers import GPU
from learning import gaps, learner
from overlays import nvfp4, patched
from servers import ask_server
from tiny import byte_tokenizer, tiny_model

from nvfp4_plugins import ExecutionSpec, convert, record
from nvfp4_plugins.diagnosis.diagnose import Request, diagnose
from nvfp4_plugins.standins.environment import SGLANG_ARGUMENTS

os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = sglang_engines.other_models("qwen3_moe")


def configured(folder, **arguments):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    return sglang_engines.resolved(model_path=str(folder), **{} if GPU else SGLANG_ARGUMENTS, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "float16"}, "dtype=float16"),
        ({"enable_lora": True}, "enable_lora"),
        ({"dp_size": 2}, "dp_size=2"),
        ({"moe_a2a_backend": "deepep"}, "moe_a2a_backend=deepep"),
        ({"speculative_algorithm": "NGRAM"}, "speculative_algorithm"),
        ({"kv_cache_dtype": "fp4_e2m1"}, "strict cannot be met, as kv_cache_dtype"),
        ({"attention_backend": "triton"}, "strict cannot be met, as attention_backend"),
        ({"page_size": 16}, "strict cannot be met, as page_size=16"),
    ],
)
def test_conflicts_are_refused(tmp_path, arguments, message):
    learner(tmp_path, ExecutionSpec(alignment="strict"))
    with pytest.raises(ValueError, match=message):
        configured(tmp_path, quantization=record.METHOD, **arguments)


def test_auto_gives_way_to_a_conflict_and_no_flag_changes_nothing(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    for arguments, alignment in (({}, "strict"), ({"attention_backend": "torch_native"}, "experts")):
        overrides = json.loads(configured(tmp_path, quantization=record.METHOD, **arguments).json_model_override_args)
        assert record.read_record(overrides[record.KEY]).alignment == alignment
    plain = configured(tmp_path)
    assert plain.json_model_override_args == "{}" and plain.attention_backend != record.METHOD


def test_an_8_bit_cache_type_selects_ours_under_strict_and_stays_sglangs_otherwise(tmp_path, capsys):
    def caches(folder=tmp_path, **arguments):
        made = configured(folder, quantization=record.METHOD, kv_cache_dtype="fp8_e5m2", **arguments)
        return record.read_record(json.loads(made.json_model_override_args)[record.KEY]).kv_cache, made.kv_cache_dtype

    learner(tmp_path, ExecutionSpec())
    assert caches() == ("int8", "auto")
    said = capsys.readouterr().err
    assert "fp8_e5m2 selects kv_cache=int8" in said and "changes the policy that the model" in said
    with pytest.raises(ValueError, match="strict cannot be met, as enable_hierarchical_cache"):
        caches(enable_hierarchical_cache=True)
    tiny_model().save_pretrained(tmp_path / "plain")
    assert caches(tmp_path / "plain", attention_backend="torch_native") == ("bf16", "fp8_e5m2")


def python(code, folder, environment=os.environ):
    start = "from sglang.srt.plugins import load_plugins; from sglang.srt.configs.model_config import ModelConfig"
    ask = f"load_plugins(); ModelConfig({str(folder)!r}); print('plain')"
    ask += f"; ModelConfig({str(folder)!r}, quantization='nvfp4_plugins')"
    return subprocess.run(
        [sys.executable, "-c", f"{start}; {code}; {ask}"], env=environment, capture_output=True, text=True
    )


def test_an_error_of_the_plugin_stops_those_who_ask_for_it_and_no_others(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    done = python("import sglang.srt.server_args as a; del a.add_quantization_method_choices", tmp_path)
    assert "plain" in done.stdout and done.returncode == 1
    assert (
        "could not attach to SGLang" in done.stderr
        and "add_quantization_method_choices" in done.stderr.splitlines()[-1]
    )


def test_with_the_patch_no_allow_list_hides_the_method(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    assert "Unknown quantization" in python("pass", tmp_path / "model", os.environ | {"SGLANG_PLUGINS": "other"}).stderr
    done = python("pass", tmp_path / "model", patched("sglang", tmp_path) | {"SGLANG_PLUGINS": "other"})
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("alignment", "other", "causes"),
    [("strict", False, ["clean"]), pytest.param("experts", True, ["stale_weights"], marks=pytest.mark.extended),
     pytest.param(None, False, ["attention"], marks=pytest.mark.extended)],
)  # fmt: skip
def test_diagnose(tmp_path, alignment, other, causes):
    for name in ("learner", "other"):
        tiny_model().save_pretrained(tmp_path / name)
    spec = alignment and ExecutionSpec(alignment=alignment)
    settings = {
        "sampler_model": str(tmp_path / "other") if other else None,
        "sequences": 4,
        "tokens": 8,
        "control": False,
    }
    arguments = {**sglang_engines.WITHOUT_LIBRARIES, "cuda_graph_bs": [4], "max_total_tokens": 4096} if GPU else {}
    report = diagnose(Request(str(tmp_path / "learner"), "sglang", spec, spec, engine_arguments=arguments, **settings))
    assert [finding["cause"] for finding in report["findings"]][:1] == causes
    assert (report["logprob_gap"]["max"] == 0) == (alignment == "strict")


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs two GPUs")
def test_two_ranks_have_their_fault_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_DISABLED_MODEL_ARCHS", sglang_engines.other_models("qwen3_moe"))
    monkeypatch.setenv("SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK", "0")
    # On the CPU, SGLang pads the widths that leave a rank no multiple of 32.
    model = tiny_model(vocab_size=332, moe_intermediate_size=64, intermediate_size=64)
    model.save_pretrained(tmp_path / "learner")
    model.model.layers[1].mlp.experts.down_proj.data[4, 0] *= -1
    model.save_pretrained(tmp_path / "other")
    spec = ExecutionSpec(alignment="strict")
    settings = {"sampler_model": str(tmp_path / "other"), "sequences": 4, "tokens": 8, "control": False}
    report = diagnose(
        Request(str(tmp_path / "learner"), "sglang", spec, spec, engine_arguments={"tp_size": 2}, **settings)
    )
    (finding,) = report["findings"]
    assert (finding["cause"], finding["layer"]) == ("weight_bytes", 1) and "expert 4 on rank 1" in finding["text"]
    assert not any(report["layers"][0]["own_routes"].values())


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="its arguments are the CPU's")
def test_the_server_quantizes_a_bf16_checkpoint_as_its_record_says(tmp_path):
    model = learner(tmp_path, ExecutionSpec.preset("miles"))
    byte_tokenizer().save_pretrained(tmp_path)
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", tmp_path, "--quantization=nvfp4_plugins"]
    command += ["--device=cpu", "--grammar-backend=none", "--sampling-backend=pytorch", "--max-total-tokens=4096"]
    settings = {"max_new_tokens": 20, "ignore_eos": True, "temperature": 1.0}
    body = {"input_ids": [5, 6, 7], "sampling_params": settings, "return_logprob": True}
    answer = ask_server(command, os.environ | {"SGLANG_CPU_OMP_THREADS_BIND": "all"}, "/generate", body)
    logprobs, ids, _ = zip(*answer["meta_info"]["output_token_logprobs"])
    samples = [([*body["input_ids"], *ids], logprobs)]
    assert gaps(model, samples).max() == 0
    assert gaps(convert(model, ExecutionSpec()), samples).max() > 0


def test_doctor_says_what_the_unpatched_engine_lacks():
    done = nvfp4("doctor", environment=os.environ)
    assert done.returncode == 0 and "sglang patch points" in done.stdout, done.stdout
    assert "not applied. You need it only if SGLANG_PLUGINS" in done.stdout
