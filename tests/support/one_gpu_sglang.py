"""SGLang's scheduler process, on a GPU that other ranks or other jobs use too."""

from pathlib import Path

import torch
from one_gpu import note_graph_replays, own_machine
from sglang.srt.managers.scheduler import run_scheduler_process


def run_scheduler(server_args, port_args, gpu_id, tp_rank, *rest):
    """Stays on the first GPU, whatever its rank."""
    own_machine(f"sglang-{tp_rank}")
    note_graph_replays(Path(server_args.model_path), tp_rank)
    run_scheduler_process(server_args, port_args, 0, tp_rank, *rest)


def run_scheduler_on_a_busy_gpu(*arguments):
    """The copies of the model's buffers, which SGLang launches as it goes to sleep, run half a second late."""
    from sglang.srt.managers import scheduler_update_weights_mixin as sleeping

    export = sleeping._export_static_state

    def late(model):
        export(model)  # so that the second call's memory is at hand, as allocating it would wait for the GPU
        torch.cuda._sleep(1 << 30)
        return export(model)

    sleeping._export_static_state = late
    run_scheduler_process(*arguments)
