import torch
from two_ranks import train_and_export


def test_shards_export_the_bytes_of_one_rank_and_every_parameter_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_and_export, (tmp_path,), 2)
