"""SGLang's scheduler process, kept on the first GPU whatever its rank."""

from pathlib import Path

from one_gpu import note_graph_replays, own_machine
from sglang.srt.managers.scheduler import run_scheduler_process


def run_scheduler(server_args, port_args, gpu_id, tp_rank, *rest):
    own_machine(f"sglang-{tp_rank}")
    note_graph_replays(Path(server_args.model_path), tp_rank)
    run_scheduler_process(server_args, port_args, 0, tp_rank, *rest)
