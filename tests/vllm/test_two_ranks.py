"""Real vLLM on two ranks over gloo. The learner has the bits of one rank."""

import pytest
from engines import engine, sample
from helpers import GPU, ROOT
from learning import gaps, learner, optimizer_step, prompts, stream
from workers import receive

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.errors import SyncError
from nvfp4_plugins.standins.environment import python_path


@pytest.mark.skipif(GPU, reason="needs two GPUs")
@pytest.mark.parametrize(
    ("alignment", "expert_parallel", "family"),
    [
        ("strict", False, "qwen3_moe"),
        ("strict", True, "qwen3_moe"),
        *(
            pytest.param("strict", True, family, marks=pytest.mark.extended)
            for family in ("qwen3_5_moe", "deepseek_v3")
        ),
        *(pytest.param("experts", way, "qwen3_moe", marks=pytest.mark.extended) for way in (False, True)),
    ],
)
def test_two_ranks(tmp_path, monkeypatch, alignment, expert_parallel, family):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    monkeypatch.setenv("PYTHONPATH", python_path(ROOT / "tests" / "support"))
    cache = "int8" if alignment == "strict" and not expert_parallel else "bf16"
    spec = ExecutionSpec(alignment=alignment, bf16_last_layers=0.5, kv_cache=cache)
    model = learner(tmp_path, spec, family, vocab_size=332, num_hidden_layers=2 + (family == "deepseek_v3"))
    # Prefix caching would need batches as large as a delta net's page.
    ranks = {"tensor_parallel_size": 2, "enable_prefix_caching": family != "qwen3_5_moe"}

    def assert_aligned():
        found = gaps(model, sample(llm, prompts()))
        assert found.max() == 0 if alignment == "strict" else found.median() < 0.1, found

    with engine(tmp_path, spec, enable_expert_parallel=expert_parallel, **ranks) as llm:
        assert_aligned()
        optimizer_step(model, lr=0.02)
        assert gaps(model, sample(llm, prompts())).median() > 0.1
        packed = list(stream(model, max_bytes=5000))
        with pytest.raises(SyncError, match="the sync lacks"):
            llm.collective_rpc(receive, args=(packed[:-1],))
        with pytest.raises(SyncError, match="the last weight update failed"):
            sample(llm, prompts())
        assert llm.collective_rpc(receive, args=(packed,)) == [[0, 1, 2], [3, 4, 5]]
        llm.reset_prefix_cache()
        assert_aligned()
