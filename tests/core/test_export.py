"""The plugin's format: from every kind of checkpoint, to the bytes of the weight sync."""

import json
import shutil

import pytest
import torch
import transformers
from exports import change_config, change_tensors, export, loaded, tensors_in
from helpers import DEVICE, same_bits
from learning import learner
from safetensors.torch import save_file
from tiny import FAMILIES, byte_tokenizer, tiny_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.cli import main
from nvfp4_plugins.errors import SettingError, SyncError
from nvfp4_plugins.export import destination
from nvfp4_plugins.spec import PRESETS
from nvfp4_plugins.sync.checkpoint import MARK

SPEC = ExecutionSpec(alignment="strict", bf16_last_layers=0.5)
UP, NORM = "model.layers.0.mlp.experts.3.up_proj.weight", "model.norm.weight"


@pytest.mark.parametrize(("family", "preset"), list(zip(FAMILIES, [*PRESETS] * 3)))
def test_a_sampler_gets_the_learners_bytes_in_any_order(tmp_path, monkeypatch, family, preset):
    monkeypatch.setattr(destination, "SHARD_BYTES", 30_000)
    share = 0 if "first_k_dense_replace" in FAMILIES[family] else 0.5
    model = learner(tmp_path / "in", ExecutionSpec.preset(preset, bf16_last_layers=share), family)
    tensors = list(tensors_in(export(tmp_path / "in", tmp_path / "out")).items())
    assert len(list((tmp_path / "out").glob("nvfp4-*.safetensors"))) > 2
    holder = loaded(model, dict(tensors[index] for index in torch.randperm(len(tensors))))
    assert holder.holds(model) and not holder.holds(tiny_model(family, device=DEVICE))


def save_like_verl(model, folder, mesh):
    """Each rank's file in turn. Sharding a whole model needs no collective."""
    size = torch.Size(mesh).numel()
    model.config.save_pretrained(folder / "actor/huggingface")
    (folder / "actor/fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": size}))
    for rank in range(size):
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
        try:
            own = tiny_model(model.config.model_type, torch.float32)
            own.load_state_dict(model.state_dict())
            fully_shard(own, mesh=init_device_mesh("cpu", mesh, mesh_dim_names=("ddp", "fsdp")[-len(mesh) :]))
            torch.save(own.state_dict(), folder / f"actor/model_world_size_{size}_rank_{rank}.pt")
        finally:
            torch.distributed.destroy_process_group()


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_every_way_to_save_gives_one_export(tmp_path, monkeypatch, family):
    model = learner(tmp_path / "plain", SPEC, family).cpu()
    model.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    save_like_verl(model, tmp_path / "fsdp", (4,))  # which leaves a rank without experts
    save_like_verl(model, tmp_path / "hybrid", (2, 2))
    model.bfloat16().save_pretrained(tmp_path / "megatron/actor/model/huggingface")
    cached, commit = tmp_path / "hub/models--someone--policy", "0" * 40
    model.save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)

    want = tensors_in(export("plain", tmp_path / "out"))
    names = "sharded", "fused", "fsdp", "fsdp/actor/huggingface", "hybrid/actor", "megatron", "someone/policy"
    for number, name in enumerate(names):
        got = tensors_in(export(name, tmp_path / f"out{number}"))
        assert got.keys() == want.keys() and all(same_bits(got[key], want[key]) for key in want), name


def test_the_tokenizer_comes_along_and_transformers_refuses_the_weights(tmp_path):
    model = learner(tmp_path / "in", SPEC)
    model.generation_config.eos_token_id = [1, 7]
    model.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    byte_tokenizer().save_pretrained(tmp_path / "in")
    (tmp_path / "in/optimizer.pt").touch()
    (out := tmp_path / "out [1]").mkdir()
    export(tmp_path / "in", out)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == byte_tokenizer().chat_template
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [1, 7]
    assert transformers.AutoConfig.from_pretrained(out).dtype == torch.bfloat16
    assert not (out / "optimizer.pt").exists() and len({path.stat().st_mode for path in out.iterdir()}) == 1
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(out)


def test_it_says_where_the_spec_comes_from(tmp_path, capsys):
    learner(tmp_path / "trained", SPEC)
    tiny_model().save_pretrained(tmp_path / "bare")
    for number, (name, options, spec, words) in enumerate([
        ("trained", [], SPEC, ", as trained"),
        ("trained", ["--nvfp4", "four_over_six=true"], SPEC.replace(four_over_six=True), "NOT as trained (four_over"),
        ("bare", [], ExecutionSpec(), "the default, as the checkpoint records no NVFP4 training"),
        ("bare", ["--nvfp4", "preset=miles"], ExecutionSpec.preset("miles"), "from --nvfp4"),
    ]):  # fmt: skip
        config = transformers.AutoConfig.from_pretrained(export(tmp_path / name, tmp_path / str(number), *options))
        assert record.recorded_spec(record.as_trained(config)) == spec and words in capsys.readouterr().out


def test_a_sampler_refuses_a_damaged_or_foreign_export(tmp_path):
    model = learner(tmp_path / "in", SPEC)
    whole, scales = tensors_in(export(tmp_path / "in", tmp_path / "out")), "nvfp4.layers.0.2.down_proj.block_scales"
    for name in (MARK, NORM, scales, "nvfp4.layers.1.5.gate_up_proj.bf16"):
        with pytest.raises(SyncError, match="the weights lack"):
            loaded(model, {key: tensor for key, tensor in whole.items() if key != name})
    for wrong in (whole[scales][1:], whole[scales].bfloat16()):
        with pytest.raises(SyncError, match="block_scales of down_proj of expert 2 in layer 0 is"):
            loaded(model, {**whole, scales: wrong})
    with pytest.raises(SyncError, match="activation_scale=row against none"):
        loaded(model, whole, SPEC.replace(activation_scale="none"))
    assert loaded(model, whole, SPEC.replace(alignment="experts", tensor_cores="16bit")).holds(model)
    with pytest.raises(SettingError, match="format version 2: upgrade"):
        record.check_quantization({**record.export_quantization(SPEC), "version": 2}, SPEC)


def test_an_engine_may_add_the_8_bit_cache_to_an_export_but_not_drop_it(tmp_path):
    fast = ExecutionSpec.preset("fast", alignment="strict")
    model, plain = learner(tmp_path / "in", fast), fast.replace(kv_cache="bf16")
    out = export(tmp_path / "in", tmp_path / "out")
    assert record.recorded_spec(transformers.AutoConfig.from_pretrained(out)) == fast
    with pytest.raises((SettingError, SyncError), match="kv_cache=int8 against bf16"):
        loaded(model, tensors_in(out), plain)
    without = export(tmp_path / "in", tmp_path / "plain", "--nvfp4=kv_cache=bf16")
    assert loaded(model, tensors_in(without), fast).holds(model)
    assert main(["export", str(tmp_path / "in"), str(tmp_path / "no"), "--nvfp4=alignment=experts"]) == 2


def tensors(change):
    return lambda folder, model: change_tensors(folder, change)


def config(**entries):
    return lambda folder, model: change_config(folder, lambda settings: settings.update(entries))


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


def sharded(damage):
    def save(folder, model):
        shutil.rmtree(folder)
        model.save_pretrained(folder, max_shard_size="100KB")
        damage(sorted(folder.glob("model*"))[1])

    return save


def raw(damage):
    def save(folder, model):
        save_like_verl(model.cpu(), folder, (2,))
        damage(folder / "actor/model_world_size_2_rank_1.pt")

    return save


def megatron(folder, model):
    (folder / "actor/model/dist_ckpt").mkdir(parents=True)


FAULTS = {
    f"{UP} holds a NaN": tensors(lambda found: found[UP][0].fill_(torch.nan)),
    f"{NORM} holds a NaN or an infinity": tensors(lambda found: found[NORM].fill_(3.4e38)),  # in BF16
    "lacks up_proj of expert 3 in model.layers.0": tensors(lambda found: found.pop(UP)),
    f"lacks {NORM}": tensors(lambda found: found.pop(NORM)),
    "has no tensor score.weight": tensors(lambda found: found.update({"score.weight": torch.ones(1)})),
    f"{UP} is torch.int8": tensors(lambda found: found.update({UP: found[UP].char()})),
    "has no tensor model.layers.1": config(num_hidden_layers=1),
    "has shape (32, 64), but config.json says (16, 64)": config(moe_intermediate_size=16),
    "is malformed: Validation error for field 'hidden_size'": config(hidden_size="64"),
    "config.json": lambda folder, model: (folder / "config.json").write_text("[]"),
    "already quantized": config(quantization_config={"quant_method": "fp8"}),
    "record has version 2": config(nvfp4={"version": 2, "spec": {}}),
    "safetensors is truncated": sharded(cut),
    "safetensors is missing": sharded(lambda path: path.unlink()),
    "in another shard": sharded(lambda path: save_file(tensors_in(path.parent), path)),
    "index.json is truncated": sharded(lambda path: cut(path.with_name("model.safetensors.index.json"))),
    "rank_1.pt is truncated": raw(cut),
    "rank_1.pt is missing": raw(lambda path: path.unlink()),
    "merge --backend fsdp --local_dir '": raw(lambda path: torch.save({"a": ExecutionSpec()}, path)),
    "merge --backend megatron --local_dir '": megatron,
    "give one step": lambda folder, model: (folder / "config.json").rename(folder / "global_step_3"),
    "has no config.json": lambda folder, model: (folder / "config.json").unlink(),
    "has neither model.safetensors": lambda folder, model: (folder / "model.safetensors").unlink(),
    "no layer to convert": lambda folder, model: tiny_model("qwen3").save_pretrained(folder),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_checkpoint_is_named_and_leaves_nothing(tmp_path, capsys, message):
    folder = tmp_path / "my run"
    FAULTS[message](folder, learner(folder, SPEC))
    assert main(["export", str(folder), str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nvfp4 presett=miles", "did you mean 'preset'"),
        ("--nvfp4 weight_scale=none --nvfp4 activation_scale=none", "nothing to pack"),
        ("--nvfp4 activation_scale=tensor", "strict cannot be met"),
        ("--prompts x.txt", "is for --format modelopt"),
        ("--format modelopt --prompts x.txt", "prompts file x.txt"),
        ("--format modelopt --sequences 4096", "exceeds 262,144"),
    ],
)
def test_bad_options_are_refused(tmp_path, capsys, arguments, message):
    learner(tmp_path / "in", SPEC)
    assert main(["export", str(tmp_path / "in"), str(tmp_path / "out"), *arguments.split()]) == 2
    assert message in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 1
