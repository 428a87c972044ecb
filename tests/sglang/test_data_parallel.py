"""Real SGLang with data-parallel attention, over gloo. The learner has the bits of one rank."""

from importlib.metadata import version

import pytest
from helpers import GPU
from learning import learner, optimizer_step, stream
from sglang_engines import engine, resolved, update
from sglang_groups import TWO_GROUPS, answers, gap
from tiny import tiny_model

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.standins.environment import SGLANG_ARGUMENTS

pytestmark = pytest.mark.skipif(GPU, reason="tests/nccl has the case for one GPU")
SUPPORTED = version("sglang").startswith("0.5.12")


@pytest.mark.extended
@pytest.mark.skipif(not SUPPORTED, reason="this release is refused")
def test_two_groups_with_uneven_batches_and_updates(tmp_path):
    model = learner(tmp_path, ExecutionSpec(alignment="strict", bf16_last_layers=0.5), vocab_size=332)
    with engine(tmp_path, tp_size=2, ep_size=2, **TWO_GROUPS) as started:

        def assert_aligned():
            for lengths in (([1, 7, 151], [70]), ([5], []), ([], [3, 100])):
                assert gap(started, model, *lengths).max() == 0

        assert_aligned()
        optimizer_step(model, lr=0.02)
        assert gap(started, model, [20], []).mean() > 0.01
        packed = list(stream(model, max_bytes=5000))
        assert update(started, packed[:-1]) is None
        for lengths in (([5], []), ([], [5])):
            with pytest.raises(ValueError, match="the last weight update failed: the sync lacks"):
                answers(started, *lengths)
        assert update(started, packed) is None
        assert_aligned()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_backend": "triton"}, "needs strict alignment.*attention_backend"),
        ({"enable_two_batch_overlap": True}, "enable_two_batch_overlap is not" if SUPPORTED else "needs SGLang 0.5.12"),
        ({"tp_size": 3}, "a multiple of dp_size=2"),
    ],
)
def test_what_the_groups_cannot_do_is_refused(tmp_path, changes, message):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    tiny_model().save_pretrained(tmp_path)
    arguments = {**SGLANG_ARGUMENTS, **TWO_GROUPS, "tp_size": 2, **changes}
    with pytest.raises(ValueError, match=message):
        resolved(model_path=str(tmp_path), quantization=record.METHOD, **arguments)
