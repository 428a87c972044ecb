"""The sampler's routes, laid out as verl lays out a micro-batch's tokens."""

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from verl.utils import ulysses

from nvfp4_plugins.learners.verl.routes import sampler_routes


@pytest.fixture
def second_of_two_ranks():
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    ulysses.set_ulysses_sequence_parallel_group(torch.distributed.group.WORLD)
    yield
    ulysses.set_ulysses_sequence_parallel_group(None)
    torch.distributed.destroy_process_group()


# For a multimodal model verl only pads the ids, and the model slices their embeddings.
@pytest.mark.parametrize("lay_out", [ulysses.ulysses_pad_and_slice_inputs, ulysses.ulysses_pad])
def test_under_ulysses_a_rank_gets_the_routes_of_its_own_tokens(second_of_two_ranks, lay_out):
    routes = torch.arange(1, 15, dtype=torch.int16).view(7, 1, 2)
    batch = {"routed_experts": torch.nested.as_nested_tensor(routes.split([3, 4]), layout=torch.jagged)}
    ids, _, padding = lay_out(torch.ones(1, 7, dtype=torch.long), None, 2)
    assert sampler_routes(batch, {"input_ids": ids}, padding).flatten().tolist() == [9, 10, 11, 12, -1, -1, -1, -1]
