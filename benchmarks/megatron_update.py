"""The strict learner's update under Megatron against the same update under FSDP2, on one GPU.

Both keep FP32 master weights and Adam's moments, recompute each layer, and clip the gradients, as verl sets them up.
Megatron has its local layers and PyTorch's Adam, as the tests build it without Transformer Engine.
"""

import argparse
import gc
import sys
import time
from pathlib import Path
from statistics import median
from types import MethodType

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import gpu_lock
import megatron_setup  # noqa: F401
import torch
from architectures import DEFAULT
from learner_update import GPU, make_model
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron_models import gpt_model, install, transformer_config
from megatron_moe import alone
from results import save
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.learners.megatron import strict as megatron_strict
from nvfp4_plugins.models import strict

SPEC, RATE = ExecutionSpec(alignment="strict"), 1e-6


class Fsdp:
    def __init__(self, model):
        self.model = convert(model.float(), SPEC)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=precision)
        model.score = MethodType(strict.score, model)
        register_fsdp_forward_method(model, "score")
        self.optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def passes(self, batches):
        """Runs each micro-batch of ids [sequences, length] packed, and returns the last one's log-probabilities."""
        for ids in batches:
            positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids))[None]
            inputs = {"input_ids": ids.view(1, -1), "position_ids": positions}
            logprobs = self.model.score(ids.view(1, -1).roll(-1, 1), 1.0, **inputs)[0]
            (-logprobs.mean() / len(batches)).backward()
        return logprobs.detach()

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Megatron:
    def __init__(self, model):
        recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
        config = transformer_config(model.config, **recompute, finalize_model_grads_func=finalize_model_grads)
        buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self.model = DistributedDataParallel(config, buffers, gpt_model(model, config))
        install(self.model, model.config, SPEC)
        settings = OptimizerConfig(lr=RATE, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True)
        self.optimizer = get_megatron_optimizer(settings, [self.model], use_gloo_process_groups=False)

    def passes(self, batches):
        def forward(remaining, model):
            ids = next(remaining)
            edges = torch.arange(0, ids.numel() + 1, ids.shape[1], dtype=torch.int32, device=ids.device)
            packing = PackedSeqParams("thd", edges, edges, edges, edges, ids.shape[1], ids.shape[1])

            def loss(hidden):
                logprobs = megatron_strict.score(model, hidden, ids.view(1, -1).roll(-1, 1), 1.0)[0]
                return -logprobs.mean(), logprobs.detach()

            return model(ids.view(1, -1), None, None, packed_seq_params=packing), loss

        sizes = {"num_microbatches": len(batches), "seq_length": 1, "micro_batch_size": 1}
        schedule = get_forward_backward_func()
        return schedule(forward_step_func=forward, data_iterator=iter(batches), model=self.model, **sizes)[-1]

    def step(self):
        assert self.optimizer.step()[0], "the optimizer skipped its step"
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()


def milliseconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def measure(arm, options):
    """Returns the log-probabilities before any update, and the figures."""
    torch.manual_seed(0)
    model = make_model(DEFAULT, options)
    shape = options.micro_batches, *map(int, options.shape.split("x"))
    batches = torch.randint(model.config.vocab_size, shape).to(model.device)
    learner = arm(model)
    del model  # Megatron has a copy
    logprobs = learner.passes(batches)
    milliseconds(learner.step)
    passes, steps = zip(*((milliseconds(learner.passes, batches), milliseconds(learner.step)) for _ in range(3)))
    return logprobs, {"passes ms": median(passes), "update ms": median(map(sum, zip(passes, steps)))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="2x8192", metavar="SEQUENCESxLENGTH", help="of one micro-batch")
    parser.add_argument("--micro-batches", type=int, default=4, help="for each optimizer step")
    parser.add_argument("--layers", type=int, default=4, help="sized for an H200: on 80 GB, take 2")
    parser.add_argument("--toy", action="store_true", help="tiny widths, to rehearse on a CPU")
    options, logprobs, results = parser.parse_args(namespace=argparse.Namespace(compile_only=False)), [], {}
    with gpu_lock.exclusive(), alone():
        for arm in (Fsdp, Megatron):
            own, results[arm.__name__] = measure(arm, options)
            logprobs.append(own)
            gc.collect()
            if GPU:
                torch.cuda.empty_cache()
    assert torch.equal(*logprobs), "the two learners do not compute the same model"
    for name, fsdp in results["Fsdp"].items():
        megatron = results["Megatron"][name]
        print(f"{name}: FSDP2 {fsdp:.1f}, Megatron {megatron:.1f}, which is {megatron / fsdp:.2f} times as long")
    save("megatron_update", results)


if __name__ == "__main__":
    main()
