"""What each rank of test_ulysses runs. Spawned processes must be able to import it."""

import torch
from helpers import relative_error, same_bits
from tiny import tiny_model
from verl.utils.ulysses import set_ulysses_sequence_parallel_group

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.learners.verl.ulysses import sequence_shards
from nvfp4_plugins.plugins.scoring import attend_across_ranks
from nvfp4_plugins.standins import verl_platform  # noqa: F401  (for its all-to-all over gloo)


def compare_with_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    set_ulysses_sequence_parallel_group(torch.distributed.group.WORLD)
    for family, changes in (("deepseek_v3", {}), ("gpt_oss", {}), ("qwen3_moe", {"num_key_value_heads": 1})):
        torch.manual_seed(0)
        model = convert(tiny_model(family, torch.float32, **changes), ExecutionSpec(alignment="strict").unquantized())
        ids, positions = torch.randint(331, (1, 20)), torch.cat([torch.arange(13), torch.arange(7)])[None]
        direction, own = torch.randn(1, 20, 331).bfloat16(), slice(10 * rank, 10 * rank + 10)
        want = model(ids, position_ids=positions, use_cache=False).logits
        part = {"input_ids": ids[:, own], "position_ids": positions[:, own], "use_cache": False}
        got = model(**part, attend=attend_across_ranks(model, positions[:, own], sequence_shards())).logits
        assert same_bits(got, want[:, own]) and (rank == 0 or not same_bits(model(**part).logits, got))

        names, parameters = zip(*model.named_parameters())
        shares = torch.autograd.grad(got, parameters, direction[:, own])
        for name, share, whole in zip(names, shares, torch.autograd.grad(want, parameters, direction)):
            torch.distributed.all_reduce(share := share.contiguous())
            assert relative_error(share, whole) < 0.05, name
    torch.distributed.destroy_process_group()
