import workers
from helpers import GPU
from learning import learner
from one_gpu import ranks_that_replayed
from vllm_groups import gap, serve

from nvfp4_plugins import ExecutionSpec


def test_dp_2_with_ep_2_under_cuda_graphs_has_the_bits_of_one_rank(tmp_path):
    model = learner(tmp_path, ExecutionSpec(alignment="strict", bf16_last_layers=0.5))

    async def check(llm):
        await llm.collective_rpc(workers.note_replays, args=(str(tmp_path),))
        for lengths in (([1, 7, 150], [70]), ([5], []), ([], [3, 100])):
            assert (await gap(llm, model, *lengths)).max() == 0
        assert ranks_that_replayed(tmp_path) == ([0, 1] if GPU else [])
        await llm.collective_rpc(workers.on_rank, args=(1, workers.negate_experts))
        assert (await gap(llm, model, [20], [])).mean() > 0.01

    serve(tmp_path, check, two_machines=True, enforce_eager=not GPU)
