"""An export takes what transformers loads, keeps all of the policy and its files, and promises only what is true."""

import json

import pytest
import torch
import transformers
from exports import change_config, change_tensors, export, tensors_in
from helpers import same_bits
from safetensors.torch import save_file
from tiny import byte_tokenizer, tiny_model

from nvfp4_plugins.cli import main

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
FREQUENCIES = "model.layers.0.self_attn.rotary_emb.inv_freq"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "in"


def assert_exports_what_transformers_loads(folder):
    """Returns the export."""
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    model, loading = kind.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not loading["missing_keys"]
    model.save_pretrained(folder.with_name("clean"), save_original_format=False)
    want = tensors_in(export(folder.with_name("clean"), folder.with_name("want")))
    got = tensors_in(out := export(folder, folder.with_name("out")))
    assert got.keys() == want.keys() and all(same_bits(got[name], want[name]) for name in want)
    return out


def refusal(folder, capsys):
    assert main(["export", str(folder), str(folder.with_name("refused"))]) == 2
    assert not list(folder.parent.glob("refused*"))
    return capsys.readouterr().err


def test_experts_that_are_stored_transposed(folder):
    text = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 16}
    text |= {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config={**vision, "deepstack_visual_indexes": [0]})
    model = transformers.Qwen3VLMoeForConditionalGeneration(config).bfloat16()
    model.save_pretrained(folder)
    turned = {name: (x.mT if ".experts." in name else x).contiguous() for name, x in model.state_dict().items()}
    save_file(turned, folder / "model.safetensors", {"format": "pt"})
    assert_exports_what_transformers_loads(folder)


@pytest.mark.parametrize("form", ["no prefix", "float64", "pickle", "pickled shards", "named in the config"])
def test_other_forms_of_the_weights(folder, form):
    tiny_model(tie_word_embeddings=form == "pickle").save_pretrained(folder)
    state, file = {name: x.clone() for name, x in tensors_in(folder).items()}, folder / "model.safetensors"
    file.unlink()
    if form == "no prefix":
        save_file({name.removeprefix("model."): x for name, x in state.items()}, file)
    elif form == "float64":
        save_file({name: x.double() for name, x in state.items()}, file)
    elif form == "pickle":
        torch.save({**state, HEAD: state[EMBEDDING]}, folder / "pytorch_model.bin")
    elif form == "pickled shards":
        shards = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
        for shard in set(shards.values()):
            torch.save({name: x for name, x in state.items() if shards[name] == shard}, folder / shard)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    else:
        save_file(state, folder / "policy.safetensors")
        change_config(folder, lambda config: config.update(transformers_weights="policy.safetensors"))
    out = assert_exports_what_transformers_loads(folder)
    assert {path.name for path in out.iterdir()} == {"config.json", "generation_config.json", "nvfp4-00001.safetensors"}
    assert "transformers_weights" not in (out / "config.json").read_text()


@pytest.mark.parametrize("stored", ["a copy", "only the head"])
def test_a_tied_head_is_written_once(folder, stored):
    tiny_model(tie_word_embeddings=True).save_pretrained(folder)
    take = dict.pop if stored == "only the head" else dict.get
    change_tensors(folder, lambda tensors: tensors.update({HEAD: take(tensors, EMBEDDING).clone()}))
    out = assert_exports_what_transformers_loads(folder)
    assert HEAD not in tensors_in(out) and transformers.AutoConfig.from_pretrained(out).tie_word_embeddings


@pytest.mark.parametrize("form", ["plugin", "modelopt --sequences=2 --tokens=2"])
def test_a_head_of_its_own_is_kept_although_the_config_says_tied(tmp_path, folder, capsys, form):
    tiny_model(tie_word_embeddings=True).save_pretrained(folder)
    head = tensors_in(folder)[EMBEDDING].clone()
    head[-1, -1] *= 2
    change_tensors(folder, lambda tensors: tensors.update({HEAD: head}))
    out = export(folder, tmp_path / "out", *f"--format={form}".split())
    assert same_bits(tensors_in(out)[HEAD], head) and "says untied" in capsys.readouterr().out
    assert not transformers.AutoConfig.from_pretrained(out).tie_word_embeddings


def copy_layer(source, target):
    def change(tensors):
        tensors |= {name.replace(source, target): -x for name, x in tensors.items() if name.startswith(source)}

    return change


def test_a_further_layer_is_left_out_only_if_it_drafts_tokens(folder, capsys):
    tiny_model("glm4_moe").save_pretrained(folder)
    change_config(folder, lambda config: config.pop("num_mtp_layers", None))
    change_config(folder, lambda config: config.update(num_nextn_predict_layers=1))
    change_tensors(folder, copy_layer("model.layers.1.", "model.layers.2."))
    assert "has no tensor model.layers.2." in refusal(folder, capsys)

    change_tensors(folder, lambda tensors: tensors.update({"model.layers.2.eh_proj.weight": torch.ones(64, 128)}))
    out = assert_exports_what_transformers_loads(folder)
    assert "leaving out" in capsys.readouterr().out
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == 0

    # transformers ignores this layer of any GLM-4-MoE, as it drafts tokens in one of them.
    change_tensors(folder, copy_layer("model.layers.2.", "model.layers.46."))
    assert "has no tensor model.layers.46." in refusal(folder, capsys)


def test_a_draft_modules_experts_are_not_taken_for_the_policys(folder):
    tiny_model("qwen3_next").save_pretrained(folder)
    change_tensors(folder, copy_layer("model.layers.0.", "mtp.layers.0."))
    assert_exports_what_transformers_loads(folder)


def test_stored_rope_frequencies_must_be_the_configs(folder, capsys):
    (model := tiny_model()).save_pretrained(folder)
    change_tensors(folder, lambda tensors: tensors.update({FREQUENCIES: model.model.rotary_emb.inv_freq.bfloat16()}))
    assert_exports_what_transformers_loads(folder)
    change_tensors(folder, lambda tensors: tensors[FREQUENCIES].div_(2))
    assert f"{FREQUENCIES} differs from the RoPE settings" in refusal(folder, capsys)


def test_every_file_is_kept_or_the_export_fails(tmp_path, folder, capsys):
    tiny_model().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    kept = {"NOTICE", "README.md", "tokenizer.model.v3", "additional_chat_templates/tools.jinja"}
    for name in (*kept, "training_args.bin", "wandb/run.log"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (folder / "tokenizer.json").rename(tmp_path / "blob")
    (folder / "tokenizer.json").symlink_to("../blob")
    out = export(folder, tmp_path / "out")
    assert all((out / name).read_text() == name for name in kept) and "subfolders: wandb" in capsys.readouterr().out
    assert not (out / "training_args.bin").exists() and not (out / "tokenizer.json").is_symlink()

    (tmp_path / "blob").unlink()
    assert "tokenizer.json is a broken link" in refusal(folder, capsys)
    (folder / "adapter_config.json").write_text("{}")
    assert "PEFT adapter: merge it" in refusal(folder, capsys)


@pytest.mark.parametrize(
    ("family", "options", "exact"),
    [
        ("qwen3_moe", [], True),
        ("qwen3_moe", ["--nvfp4=alignment=experts"], False),
        ("qwen3_moe", ["--nvfp4=alignment=quantizer"], False),
        ("minimax_m2", [], False),
    ],
)
def test_only_strict_alignment_is_promised_bit_for_bit(tmp_path, folder, capsys, family, options, exact):
    tiny_model(family).save_pretrained(folder)
    export(folder, tmp_path / "out", *options)
    said = capsys.readouterr().out
    assert ("bit for bit" in said) == exact and "W4A4 experts (preset default)" in said
