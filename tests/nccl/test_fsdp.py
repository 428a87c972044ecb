import torch
from one_gpu import free_port
from one_gpu_fsdp import train_and_compare


def test_fsdp2_has_the_log_probabilities_and_the_stream_of_one_rank():
    finished = torch.multiprocessing.get_context("spawn").Barrier(2)
    torch.multiprocessing.spawn(train_and_compare, (free_port(), finished), 2)
