"""Multi-token prediction in verl's real Megatron engine."""

import importlib
import runpy

import megatron_setup
import pytest
import torch
from helpers import GPU, ROOT, same_bits
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron_engines import PROMPT, RESPONSE, SEQUENCES, SPEC, batch, comparing, load, score, small, start_worker, sync
from megatron_layers import GroupedLinear, RMSNorm
from megatron_strict_engine import STRICT, TEMPERATURE, twin_scores
from mtp_layers import StockMtp
from runs import ACTOR, MODEL
from samplers import Holder
from tiny import tiny_config, tiny_model

from nvfp4_plugins import convert
from nvfp4_plugins.checkpoints.files import read_weights
from nvfp4_plugins.ranks import ALONE
from nvfp4_plugins.samplers.mtp import MtpModel
from nvfp4_plugins.samplers.strict import StrictModel
from nvfp4_plugins.samplers.weights import connect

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


@pytest.fixture
def without_te(monkeypatch):
    """Bridge would build the layer from Transformer Engine's modules."""
    block = gpt_layer_specs.get_gpt_mtp_block_spec
    monkeypatch.setattr(
        gpt_layer_specs,
        "get_gpt_mtp_block_spec",
        lambda config, spec, use_transformer_engine, **stage: block(config, spec, False, **stage),
    )
    monkeypatch.setattr(GroupedLinear, "forward", grouped_matmul)
    monkeypatch.setattr(LocalSpecProvider, "layer_norm", lambda *kind, **options: RMSNorm)
    for module in ("verl.workers.engine_workers", "verl.models.mcore.bridge"):
        importlib.import_module(module)  # once, for the ranks to inherit


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs a pipeline")
def test_without_strict_the_layer_trains_and_stays_out_of_the_sync(tmp_path, without_te):
    write_model(tmp_path / "model")
    settings = [
        *(f"{MODEL}.mtp.{switch}=True" for switch in ("enable", "enable_train")),
        f"{ACTOR}.megatron.pipeline_model_parallel_size=2",
        f"++{ACTOR}.megatron.override_transformer_config.moe_grouped_gemm=True",
    ]
    first, last = megatron_setup.on_ranks(2, tmp_path, train, {"stages": settings})("stages")
    policy = {"holds the policy": True, "follows the update": True}
    assert first == policy | {"prediction layers that are Megatron's own": 0, "they trained": False}
    assert last == policy | {"prediction layers that are Megatron's own": 1, "they trained": True}


def drafter(twin):
    """A sampler's MTP layer, and the updates of its policy."""
    model = MtpModel(policy := StrictModel(twin.config, STRICT, ALONE), ALONE)
    (updates := connect(policy, ALONE, None)).receiver.attach_mtp(model.writer)
    return model, updates


def has_layer_of(model, twin, folder):
    fresh = drafter(twin)[0]
    for name, entry in read_weights(folder).items():
        fresh.writer.read(name, entry.read())
    fresh.writer.check()
    return all(map(same_bits, model.parameters(), fresh.parameters()))


def train_strictly(folder, name, family, *settings):
    from megatron.core import parallel_state

    switches = (f"{MODEL}.mtp.{switch}=True" for switch in ("enable", "enable_train", "enable_rollout"))
    settings += (f"{OVERRIDE}.cross_entropy_loss_fusion=False",)  # which is Transformer Engine's
    worker = start_worker(small(folder, f"{MODEL}.path={folder / family}", *switches, *settings, alignment="auto"))
    ids = torch.randint(2, 14, (SEQUENCES, PROMPT + RESPONSE), generator=torch.Generator().manual_seed(0))
    twin = convert(load(folder / family), STRICT)
    model, updates = drafter(twin)

    def is_synced_and_exact(twin, checkpoint):
        updates.load((name, tensor.clone()) for name, tensor in worker.engine.get_per_tensor_param()[0])
        exact = same_bits(score(worker, ids, temperature=TEMPERATURE), twin_scores(twin, ids).detach())
        return exact and has_layer_of(model, twin, checkpoint)

    seen = {"at first": is_synced_and_exact(twin, folder / family)}
    old = score(worker, ids)
    output = worker.train_batch(batch(ids, old_log_probs=old, rollout_log_probs=old, advantages=torch.ones_like(old)))
    if output is not None:
        (loss,) = (
            value for key, value in output["metrics"].items() if key.startswith("mtp_losses") and "loss" in key[10:]
        )
        layers = torch.load(folder / f"{family}.pt", weights_only=False)
        seen["losses"] = [torch.tensor(loss).mean().item(), *(layer.loss(twin, ids, PROMPT) for layer in layers)]
    worker.save_checkpoint(str(folder / name), global_step=1)
    saved = folder / name / "model/huggingface"
    seen["after an update"] = is_synced_and_exact(convert(load(saved, folder / family), STRICT), saved)
    seen["it trained"] = not has_layer_of(model, twin, folder / family)
    parallel_state.destroy_model_parallel()
    return seen


ENGINE = f"{ACTOR}.megatron"
OVERRIDE = f"++{ENGINE}.override_transformer_config"
LAYOUTS = {
    "tensor and experts": [
        "deepseek_v3",
        *(f"{ENGINE}.{size}" for size in ("tensor_model_parallel_size=2", "expert_model_parallel_size=2")),
        f"{ENGINE}.expert_tensor_parallel_size=1",
        *(f"{OVERRIDE}.recompute_{setting}" for setting in ("granularity=full", "method=uniform", "num_layers=1")),
    ],
    "overlap": [
        "glm4_moe_lite",
        *(f"+{ENGINE}.override_ddp_config.overlap_{what}=True" for what in ("grad_reduce", "param_gather")),
    ],
    "stages": [
        "glm4_moe",
        f"{ENGINE}.pipeline_model_parallel_size=2",
        f"{OVERRIDE}.moe_grouped_gemm=True",
        f"{MODEL}.mtp.detach_encoder=True",
    ],
}


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs two GPUs")
def test_under_strict_the_layer_trains_and_reaches_the_sampler(tmp_path, without_te):
    """Its loss is that of a stock transformers layer with the same weights. The control has other weights."""
    for family, *_ in LAYOUTS.values():
        tiny_model(family, num_hidden_layers=LAYERS, vocab_size=32).save_pretrained(folder := tmp_path / family)
        layers = (
            StockMtp(family, vocab_size=32).add_to(folder, copies=family == "glm4_moe_lite"),
            StockMtp(family, vocab_size=32),
        )
        torch.save(layers, tmp_path / f"{family}.pt")
        runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")["write_tokenizer"](folder)
    results = megatron_setup.on_ranks(2, tmp_path, train_strictly, LAYOUTS)
    for name, ranks in {name: results(name) for name in LAYOUTS}.items():
        print(name, ranks)
        losses = [seen.pop("losses") for seen in ranks if "losses" in seen]
        assert losses and all(all(seen.values()) for seen in ranks)
        assert all(abs(found - stock) < 0.02 < 0.04 < abs(found - other) for found, stock, other in losses)
