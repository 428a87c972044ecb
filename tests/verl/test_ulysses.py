import pytest
import torch
from ulysses_ranks import compare_with_one_rank


@pytest.mark.extended
def test_each_kind_of_attention_has_one_ranks_bits_and_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(compare_with_one_rank, (tmp_path,), 2)
