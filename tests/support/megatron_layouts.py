"""Compares the strict decoder in Megatron's DDP and pipeline schedule with the same decoder in transformers."""

import collections
import copy
import functools

import megatron_setup  # noqa: F401
import torch
from helpers import DEVICE, relative_error, same_bits
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron_layers import layer_spec
from megatron_models import gpt_model, install, shard, transformer_config
from tiny import tiny_model

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.learners.megatron.strict import score
from nvfp4_plugins.models import strict

VOCABULARY, LIMIT, TEMPERATURE = 96, 90, 0.7
MICRO_BATCHES = ([5, 67, 1], [19, 12])
"""The sequences' lengths. One crosses a tile of keys, and a delta net's chunk."""
SIZES = {"tp": "tensor_model", "pp": "pipeline_model", "ep": "expert_model", "cp": "context"}


def twin_model(family, crowded=False, **changes):
    """If `crowded`, a router with a bias chooses only among the first half of its experts."""
    torch.manual_seed(0)
    twin = tiny_model(family, **{"vocab_size": VOCABULARY, "pad_token_id": None} | changes)
    with torch.no_grad():
        for name, weight in twin.named_parameters():
            if name.endswith("linear_attn.norm.weight"):  # Megatron stores this minus 1
                weight.copy_(weight - 1 + 1)
        for name, bias in twin.named_buffers() if crowded else ():
            if name.endswith("e_score_correction_bias"):
                bias[: len(bias) // 2] += 4
    return twin.to(DEVICE).train()


def micro_batches(replica):
    """For each sequence its ids, its labels, and the loss's factors of log-probabilities and entropies."""
    random = {"generator": torch.Generator().manual_seed(replica)}
    return [
        [[x.to(DEVICE) for x in (*torch.randint(LIMIT, (2, n), **random), *torch.randn(2, n, **random))] for n in sizes]
        for sizes in MICRO_BATCHES
    ]


def twin_scores(twin, sequences):
    """Each sequence's [log-probabilities, entropies], and the loss."""
    ids, labels, *factors = (torch.cat(part)[None] for part in zip(*sequences))
    lengths = [len(sequence[0]) for sequence in sequences]
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])[None]
    scores = torch.cat(strict.score(twin, labels, TEMPERATURE, LIMIT, input_ids=ids, position_ids=positions))
    return [part.unbind() for part in scores.detach().split(lengths, 1)], (scores * torch.cat(factors)).sum()


def router_losses(logits, config):
    """The z-loss of ST-MoE, and Switch Transformer's loss for balance."""
    logits = logits.float()
    chosen = logits.topk(config.moe_router_topk).indices.flatten().bincount(minlength=logits.shape[1])
    balance = (logits.softmax(1).mean(0) * chosen / chosen.sum()).sum() * logits.shape[1]
    return config.moe_z_loss_coeff * logits.logsumexp(1).square().mean() + config.moe_aux_loss_coeff * balance


def twin_gradients(twin, replicas, config):
    """The mean over all replicas' micro-batches, added in FP32."""
    total, losses = collections.defaultdict(int), []
    for layer in twin.model.layers if config.moe_z_loss_coeff else ():
        layer.mlp.gate.register_forward_hook(lambda gate, x, logits: losses.append(router_losses(logits, config)))
    for sequences in (one for replica in range(replicas) for one in micro_batches(replica)):
        twin.zero_grad(), losses.clear()
        sum(losses, twin_scores(twin, sequences)[1]).backward()
        for name, weight in twin.named_parameters(remove_duplicate=False):
            total[name] += weight.grad.float() / (replicas * len(MICRO_BATCHES))
    return total


def lay_out(rows, packed):
    """As verl pads sequences, and cuts them for context parallelism. Returns this rank's part, and the packing."""
    context, tensor = parallel_state.get_context_parallel_group(), parallel_state.get_tensor_model_parallel_group()
    pieces, rank = 2 * context.size(), context.rank()
    multiple = tensor.size() * (pieces if pieces > 2 else 1)
    lengths = [-(-(len(row) if packed else max(map(len, rows))) // multiple) * multiple for row in rows]
    rows = [torch.nn.functional.pad(row, (0, length - len(row))) for row, length in zip(rows, lengths)]
    if pieces > 2:
        rows = [torch.cat([row.chunk(pieces)[rank], row.chunk(pieces)[-1 - rank]]) for row in rows]
    if not packed:
        return torch.stack(rows), None
    edges = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    return torch.cat(rows)[None], PackedSeqParams("thd", edges, edges, edges, edges, max(lengths), max(lengths))


def _step(equal, twin, packed, recompute, batches, model):
    sequences = next(batches)
    (ids, packing), (labels, _), *factors = (lay_out(part, packed) for part in zip(*sequences))

    def loss(hidden):
        got = score(model, hidden, labels, TEMPERATURE, LIMIT, recompute=recompute)
        real = lay_out([torch.ones_like(sequence[0]) for sequence in sequences], packed)[0].bool()
        with torch.no_grad():
            want = [lay_out(part, packed)[0] for part in zip(*twin_scores(twin, sequences)[0])]
        equal.extend(same_bits(ours[real], theirs[real]) for ours, theirs in zip(got, want))
        return sum((values * factor).sum() for values, (factor, _) in zip(got, factors)), {}

    return model(ids, None, None, packed_seq_params=packing), loss


def compare(family="qwen3_moe", *, model=(), spec=(), packed=True, layers=layer_spec, fault=None, **settings):
    """Whether each scoring has the twin's bits, and the relative error of all gradients and of the worst one.

    `settings` are the sizes in SIZES and fields of Megatron's config. A `fault` changes Megatron's model.
    """
    sizes = {f"{name}_parallel_size": settings.pop(short, 1) for short, name in SIZES.items()}
    parallel_state.initialize_model_parallel(**sizes, expert_tensor_parallel_size=1)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    plain, spec = twin_model(family, **dict(model)), ExecutionSpec(alignment="strict", **dict(spec))
    twin, config = convert(copy.deepcopy(plain), spec), transformer_config(plain.config, **sizes, **settings)
    config.finalize_model_grads_func = finalize_model_grads
    chunk = gpt_model(plain, config, layers)
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), chunk)
    install(wrapped, plain.config, spec)
    if fault:
        fault(chunk.module)
    wrapped.zero_grad_buffer()
    equal, replicas = [], parallel_state.get_data_parallel_group()
    get_forward_backward_func()(
        forward_step_func=functools.partial(_step, equal, twin, packed, config.recompute_granularity is not None),
        data_iterator=iter(micro_batches(replicas.rank())),
        model=wrapped,
        num_microbatches=len(MICRO_BATCHES),
        seq_length=1,
        micro_batch_size=1,
        forward_only=False,
    )

    state = twin_gradients(twin, replicas.size(), config)
    pairs = {
        name: (weight.main_grad.flatten(), shard(chunk.module, plain.config, state, name).flatten())
        for name, weight in chunk.module.named_parameters()
    }
    errors = {name: relative_error(got, want) for name, (got, want) in pairs.items() if got.any() or want.any()}
    biases = [
        not torch.equal(bias, shard(chunk.module, plain.config, plain.state_dict(), name))
        for name, bias in chunk.module.named_buffers()
        if name.endswith("expert_bias")
    ]
    parallel_state.destroy_model_parallel()
    return {
        "equal": equal,
        "error": relative_error(*map(torch.cat, zip(*pairs.values()))),
        "worst": max(zip(errors.values(), errors)),
        "biases moved": biases,
    }


def compare_on_rank(folder, name, settings):
    return compare(**settings)


def forget_sums(model):
    """A fault: Megatron is not told to add up the ranks' gradients of the parameters that are whole."""
    for weight in model.parameters():
        weight.sequence_parallel = False


def forget_losses(model):
    """A fault: the routers take themselves to be in evaluation."""
    for layer in model.decoder.layers:
        layer.mlp.router.eval()


def nudge(model):
    """A fault: the last norm's weights are off by one unit of BF16."""
    model.decoder.final_layernorm.weight.data *= 1 + 2**-7


def check(ranks):
    """`ranks` has each rank's result of `compare`."""
    print(ranks)
    assert any(seen["equal"] for seen in ranks)
    for seen in ranks:
        assert all(seen["equal"]) and all(seen["biases moved"])
        assert seen["error"] < 0.005 and seen["worst"][0] < 0.02
