"""Multi-token prediction for training alone, in verl's real Megatron engine."""

import importlib
import runpy

import megatron_setup
import pytest
import torch
from helpers import GPU, ROOT
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron_engines import PROMPT, RESPONSE, SEQUENCES, SPEC, batch, comparing, load, score, small, start_worker, sync
from megatron_layers import GroupedLinear
from runs import ACTOR, MODEL
from samplers import Holder
from tiny import tiny_config, tiny_model

LAYERS = 4
SIZES = {"family": "glm4_moe", "attention_bias": True, "vocab_size": 32}


def write_model(folder):
    """GLM's checkpoints keep the prediction layer after the last decoder layer, where transformers ignores it."""
    model = tiny_model(**SIZES, num_hidden_layers=LAYERS + 1)
    width, extra = model.config.hidden_size, model.model.layers[LAYERS]
    extra.enorm, extra.hnorm = torch.nn.RMSNorm(width), torch.nn.RMSNorm(width)
    extra.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
    extra.shared_head = torch.nn.ModuleDict({"norm": torch.nn.RMSNorm(width)})
    model.bfloat16().save_pretrained(folder)
    entries = {"num_hidden_layers": LAYERS, "num_nextn_predict_layers": 1, "architectures": [type(model).__name__]}
    tiny_config(**SIZES, **entries).save_pretrained(folder)
    runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")["write_tokenizer"](folder)


def grouped_matmul(linear, rows, counts):
    """Stands in for Transformer Engine's kernel, which only the prediction layer's experts call."""
    parts = rows.split(list(counts))
    return torch.cat([part @ getattr(linear, f"weight{index}").T for index, part in enumerate(parts)]), None


def train(folder, name, *settings):
    worker, model = start_worker(small(folder, *settings)), load(folder / "model")
    layers = [module for chunk in worker.engine.module for module in chunk.modules() if isinstance(module, MoELayer)]
    predicting = [layer.experts for layer in layers if layer.is_mtp_layer]
    before = [weight.detach().clone() for experts in predicting for weight in experts.parameters()]
    sync(worker, holder := Holder(model, SPEC))
    seen = {"holds the policy": holder.holds(model)}

    ids = torch.randint(2, 14, (SEQUENCES, PROMPT + RESPONSE), generator=torch.Generator().manual_seed(0))
    old = score(worker, ids)
    worker.train_batch(batch(ids, old_log_probs=old, rollout_log_probs=old, advantages=torch.ones_like(old)))
    sync(worker, holder)
    with comparing(worker, holder) as equal:
        score(worker, ids)
    after = [weight for experts in predicting for weight in experts.parameters()]
    return seen | {
        "follows the update": all(equal) and bool(equal) and not holder.holds(model),
        "prediction layers that are Megatron's own": sum("forward" not in vars(experts) for experts in predicting),
        "they trained": any(not torch.equal(*pair) for pair in zip(before, after)),
    }


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs a pipeline")
def test_the_prediction_layer_trains_and_stays_out_of_the_sync(tmp_path, monkeypatch):
    # Bridge would build the layer from Transformer Engine's modules.
    block = gpt_layer_specs.get_gpt_mtp_block_spec
    monkeypatch.setattr(
        gpt_layer_specs,
        "get_gpt_mtp_block_spec",
        lambda config, spec, use_transformer_engine, **stage: block(config, spec, False, **stage),
    )
    monkeypatch.setattr(GroupedLinear, "forward", grouped_matmul)
    write_model(tmp_path / "model")
    settings = [
        *(f"{MODEL}.mtp.{switch}=True" for switch in ("enable", "enable_train")),
        f"{ACTOR}.megatron.pipeline_model_parallel_size=2",
        f"++{ACTOR}.megatron.override_transformer_config.moe_grouped_gemm=True",
    ]
    for module in ("verl.workers.engine_workers", "verl.models.mcore.bridge"):
        importlib.import_module(module)  # once, for the ranks to inherit
    first, last = megatron_setup.on_ranks(2, tmp_path, train, {"stages": settings})("stages")
    policy = {"holds the policy": True, "follows the update": True}
    assert first == policy | {"prediction layers that are Megatron's own": 0, "they trained": False}
    assert last == policy | {"prediction layers that are Megatron's own": 1, "they trained": True}
