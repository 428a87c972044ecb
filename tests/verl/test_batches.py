"""Which trajectories a rollout's first update gets, through verl's own balancing and iterator."""

import random

import numpy
import pytest
import torch
from tensordict import TensorDict
from verl.utils import tensordict_utils
from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions

from nvfp4_plugins.learners.verl.batches import MiniBatches, mend_positions, names_custom_loop, shows_custom_loop

ROWS, SIZE, STEPS = 48, 12, 1000
SHARE = SIZE / ROWS


def first_update(order, updates):
    """As verl dispatches a batch, and as `train_mini_batch` cuts it."""
    found = []
    for rank, rows in enumerate(torch.tensor(order).chunk(updates.ranks)):
        data = TensorDict({"id": rows}, batch_size=len(rows))
        options = updates.seed + rank, {"shuffle": updates.shuffle}
        found += next(tensordict_utils.make_iterator(data, SIZE // updates.ranks, 1, *options))["id"].tolist()
    return found


@pytest.mark.parametrize(("ranks", "shuffle"), [(1, False), (4, False), (2, True)])
def test_a_corrupt_trajectory_in_any_mini_batch_is_caught_with_the_stated_probability(ranks, shuffle):
    updates = MiniBatches(ROWS, ranks, SIZE, shuffle, seed=42)
    lengths = sorted(random.Random(0).sample(range(1, 999), ROWS))  # the short ones finish first
    parts = get_seqlen_balanced_partitions(lengths, ranks, equal_size=True)
    balanced = numpy.concatenate(parts)
    assert set(first_update(balanced, updates)) == set(balanced[sorted(updates.first())])

    compared, positions = numpy.zeros((STEPS, ROWS), bool), sorted(updates.first())
    for step in range(STEPS):
        order = balanced[updates.random_order(step)]
        assert [sorted(rows) for rows in order.reshape(ranks, -1).tolist()] == parts
        compared[step, order[positions]] = True
    error = 4 * (SHARE * (1 - SHARE) / STEPS) ** 0.5
    assert numpy.abs(compared.mean(0) - SHARE).max() < error
    # Several at once, and one that stays corrupt for several steps.
    assert compared[:, -4:].any(1).mean() > 1 - (1 - SHARE) ** 4 - error
    assert compared.reshape(-1, 4, ROWS).any(1).mean() == pytest.approx(1 - (1 - SHARE) ** 4, abs=error)


def test_verls_own_order_would_never_compare_the_slowest():
    assert max(first_update(list(range(ROWS)), MiniBatches(ROWS, 1, SIZE, False, 42))) == SIZE - 1


@pytest.mark.parametrize(
    ("columns", "custom"),
    [
        ({}, False),
        ({"agent_name": ["single_turn_agent"] * 2}, False),
        ({"agent_name": ["single_turn_agent", "a"]}, True),
    ],
)
def test_a_dataset_can_name_a_loop(columns, custom):
    assert names_custom_loop(tensordict_utils.get_tensordict({"index": torch.arange(2), **columns})) == custom


@pytest.mark.parametrize(
    ("turns", "mask", "custom"), [(2, [1, 1], False), (0, [0], False), (4, [1, 1], True), (2, [1, 0, 1], True)]
)
def test_a_trajectory_can_show_a_loop(turns, mask, custom):
    masks = torch.nested.as_nested_tensor([torch.ones(3, dtype=torch.long), torch.tensor(mask)], layout=torch.jagged)
    data = tensordict_utils.get_tensordict({"num_turns": [2, turns], "response_mask": masks})
    assert shows_custom_loop(data) == custom


@pytest.mark.parametrize("lengths", [(7, 7, 7), (7, 5, 6), (7,)])
def test_multimodal_positions_survive_rows_of_equal_length(lengths):
    rows = [torch.randint(99, (4, length)) for length in lengths]
    fields = {"position_ids": rows, "input_ids": [row[0] for row in rows]}
    nested = {name: torch.nested.as_nested_tensor(parts, layout=torch.jagged) for name, parts in fields.items()}
    mend_positions(data := TensorDict(nested, batch_size=len(rows)))
    tensordict_utils.maybe_fix_3d_position_ids(data)
    last = tensordict_utils.index_select_tensor_dict(data, [len(rows) - 1])
    assert torch.equal(last["position_ids"].values(), rows[-1])
