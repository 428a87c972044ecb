"""Real vLLM at TP 2 on one GPU. Its own executors want a GPU for each rank, so we launch the ranks for it."""

import contextlib
import multiprocessing.connection
import os
import traceback

from engines import engine, sample, scheduling_ahead, worker_of
from one_gpu import exchange_sparsely, free_port, join, note_graph_replays
from verifier import verification

from nvfp4_plugins.samplers.weights import expert_stores

PATIENCE = 600


def _serve(rank, port, folder, unsummed, arguments, pipe):
    try:
        os.environ["VLLM_ALLREDUCE_USE_SYMM_MEM"] = "0"
        join(rank, 2, port)
        note_graph_replays(folder, rank)
        if unsummed:
            exchange_sparsely(folder, rank)
        own = {"distributed_executor_backend": "external_launcher", "disable_custom_all_reduce": True, "seed": 0}
        ahead = scheduling_ahead() if "speculative_config" in arguments else contextlib.nullcontext()
        with ahead, engine(folder, tensor_parallel_size=2, **own, **arguments) as llm:
            while True:
                function, *given = pipe.recv()
                pipe.send(function(llm, *given))
    except BaseException:
        traceback.print_exc()
        os._exit(1)


class TwoRanks:
    def __init__(self, pipes):
        self._pipes = pipes

    def begin(self, function, *arguments):
        """Starts `function(llm, *arguments)` on both ranks. Returns a function that waits for their results."""
        for pipe in self._pipes:
            pipe.send((function, *arguments))
        return self._results

    def _results(self):
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            assert ready, "a rank hangs"
            results |= {pipe: pipe.recv() for pipe in ready}
        return [results[pipe] for pipe in self._pipes]

    def __call__(self, function, *arguments):
        first, second = self.begin(function, *arguments)()
        assert first == second
        return first


@contextlib.contextmanager
def two_ranks(folder, unsummed=False, **arguments):
    spawn, port = multiprocessing.get_context("spawn"), free_port()
    ours, theirs = zip(*(spawn.Pipe() for _ in range(2)))
    common = port, folder, unsummed, arguments
    ranks = [spawn.Process(target=_serve, args=(rank, *common, theirs[rank])) for rank in range(2)]
    try:
        for process, pipe in zip(ranks, theirs):
            process.start()
            pipe.close()
        yield TwoRanks(ours)
    finally:
        for process in filter(lambda process: process.pid, ranks):
            process.kill()
            process.join()


def call_worker(llm, method, *arguments):
    llm.collective_rpc(method, args=arguments)


def reset_prefix_cache(llm):
    llm.reset_prefix_cache()


def sample_counting_drafts(llm, *arguments):
    assert worker_of(llm).model_runner.use_async_spec_decode
    with verification() as counts:
        return sample(llm, *arguments), counts


def negate_second_ranks_experts(llm):
    def negate(worker):
        if worker.rank == 1:
            expert_stores(worker.get_model())[0].parts()["down_proj", "codes"].data ^= 0x88

    llm.collective_rpc(negate)
    llm.reset_prefix_cache()
