"""A checkpoint's tensors in the receiver: what is refused, what may be left out, and retries."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file
from samplers import Holder
from tiny import COMMON, FAMILIES, QWEN, tiny_model

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.errors import SettingError, SyncError
from nvfp4_plugins.sync.manifest import Manifest
from nvfp4_plugins.sync.receiver import Receiver
from nvfp4_plugins.sync.sender import Sender
from nvfp4_plugins.sync.writer import Writer

SPEC = ExecutionSpec(alignment="experts", weight_scale="expert")
HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"
EXPERT = "model.layers.1.mlp.experts.4.{}_proj.weight"


def saved(model, folder):
    model.save_pretrained(folder)
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loads_under_either_of_its_namings(tmp_path, family):
    model = tiny_model(family, torch.float32)
    for tensors in (saved(model, tmp_path), model.state_dict()):
        holder = Holder(model, SPEC)
        holder.take(random.Random(0).sample(list(tensors.items()), len(tensors)))
        assert holder.holds(model)


DAMAGE = [
    (lambda t: t * torch.nan, "holds a NaN"),
    (lambda t: t.float().fill_(torch.finfo(torch.float32).max), "holds a NaN or an infinity"),
    (lambda t: t.to(torch.float8_e4m3fn), "is torch.float8_e4m3fn"),
    (lambda t: t.view(torch.int16), "is torch.int16"),
    (lambda t: t[:1], "is of shape"),
]


@pytest.mark.parametrize("name", [NORM, HEAD, EXPERT.format("gate"), EXPERT.format("down")])
def test_a_bad_tensor_is_refused_until_a_whole_update(tmp_path, name):
    holder = Holder(model := tiny_model(), SPEC)
    good = saved(model, tmp_path)
    for damage, message in DAMAGE:
        with pytest.raises(SyncError, match=message):
            holder.take({**good, name: damage(good[name])}.items())
        assert message in holder.receiver.problem()
        holder.take(good.items())
        assert holder.receiver.problem() is None and holder.holds(model)


@pytest.mark.parametrize("seed", range(3))
def test_broken_attempts_never_add_up_and_a_whole_one_heals(tmp_path, seed):
    """Each attempt has other weights, and a request comes after each."""
    chance, models = random.Random(seed), [tiny_model(num_experts=2) for _ in range(3)]
    holder, versions = Holder(models[0], SPEC), [list(saved(model, tmp_path).items()) for model in models]
    packed = list(Sender(models[0], SPEC)(models[0].state_dict(), torch.device("cpu"), 1 << 30, 1))
    halves = [index for index, (name, _) in enumerate(versions[0][1:-1], 1) if "gate_proj" in name or "up_proj" in name]
    for _ in range(6):
        holder.receiver.receive(packed[: chance.randrange(len(packed))])
        for tensors, lost in zip(versions, chance.sample(halves, 2)):
            holder.receiver.receive(tensors[:lost] + tensors[lost + 1 :])
            assert "the weights lack" in holder.receiver.problem()
        holder.take(chance.sample(versions[2], len(versions[2])))
        assert holder.holds(models[2])


def test_a_tied_head_is_compared_with_its_embedding(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    tensors = saved(model, tmp_path)
    embedding = tensors.pop(EMBEDDING)
    for ends in ({EMBEDDING: embedding}, {HEAD: embedding}, {HEAD: embedding.float(), EMBEDDING: embedding}):
        holder = Holder(model, SPEC)
        holder.take({**tensors, **ends}.items())
        assert holder.holds(model)
    for ends in ({HEAD: -embedding, EMBEDDING: embedding}, {EMBEDDING: embedding, HEAD: -embedding}):
        with pytest.raises(SyncError, match="set tie_word_embeddings to false"):
            holder.take({**tensors, **ends}.items())


def test_only_what_the_config_rules_out_is_left_out(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
    model = tiny_model(num_nextn_predict_layers=1, rope_parameters=yarn)
    holder, tensors, frequencies = Holder(model, SPEC), saved(model, tmp_path), "model.layers.0.rotary_emb.inv_freq"
    harmless = {
        frequencies: (1e4 ** -(torch.arange(16) / 16)).half(),
        "model.rotary_emb.inv_freq": model.model.rotary_emb.inv_freq,
        "model.layers.2.mlp.experts.0.up_proj.weight": torch.ones(32, 64),
        "mtp.layers.0.mlp.experts.0.down_proj.weight": torch.ones(64, 32),
    }
    holder.take({**tensors, **harmless}.items())
    assert holder.holds(model)
    for name, message in {
        frequencies: "differs from the RoPE settings",
        "model.layers.3.input_layernorm.weight": "does not know",
        "draft.lm_head.weight": "does not know",
        "lm_head.bias": "does not know",
    }.items():
        with pytest.raises(SyncError, match=message):
            holder.take({**tensors, name: torch.ones(16)}.items())


def test_fused_experts_are_transposed_only_where_transformers_does_it():
    def transposed(model):
        return {name: t.mT if ".experts." in name else t for name, t in model.state_dict().items()}.items()

    sizes = {**COMMON, **QWEN, "moe_intermediate_size": 48, "head_dim": 16}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config=sizes, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    holder = Holder(model, SPEC)
    holder.take(transposed(model))
    assert holder.holds(model)
    assert Manifest(model, SPEC).optional == {name for name in model.state_dict() if ".visual." in name}
    with pytest.raises(SyncError, match="is of shape"):
        Holder(model := tiny_model(moe_intermediate_size=48), SPEC).take(transposed(model))


def test_an_engine_whose_model_is_not_the_manifests_is_refused():
    model = tiny_model()
    manifest, stores = Manifest(model, SPEC), list(Holder(model, SPEC).stores.values())
    names, cpu = set(manifest.dense), torch.device("cpu")
    with pytest.raises(SettingError, match="in layer 1"):
        Writer(manifest, stores[:1], dict, names, cpu)
    for parameters, message in (
        (names - {NORM}, f"no place for {NORM}"),
        (names | {"bias"}, "fills the engine's bias"),
    ):
        receiver = Receiver(Writer(manifest, stores, lambda tensors: set(dict(tensors)), parameters, cpu))
        receiver.receive(model.state_dict().items())
        assert message in receiver.problem()
