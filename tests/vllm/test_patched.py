"""vLLM's own reload, as any trainer can drive it, with the patch and without."""

import subprocess
import sys

import pytest
import torch
from engines import engine, sample, worker_of
from helpers import DEVICE
from learning import gaps, learner, optimizer_step, prompts, stream
from overlays import patched
from safetensors.torch import load_file

from nvfp4_plugins import ExecutionSpec, patching
from nvfp4_plugins.errors import SyncError
from nvfp4_plugins.samplers.vllm.patch_points import has_v1_runner

APPLIED = patching.is_applied("vllm")


@pytest.mark.skipif(APPLIED, reason="this is the inner run")
def test_with_the_patch_and_an_allow_list_that_hides_the_plugin(tmp_path):
    environment = patched("vllm", tmp_path) | {"VLLM_PLUGINS": "nvfp4_plugins_cpu"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--show-capture=no", __file__],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "2 passed" in done.stdout, done.stdout[-5000:]


@pytest.mark.skipif(not APPLIED, reason="runs inside the test above")
@pytest.mark.parametrize("alignment", ["strict", "experts"])
def test_updates_are_packed_in_place_and_checked(tmp_path, alignment):
    spec = ExecutionSpec(alignment=alignment, bf16_last_layers=0.5)
    model = learner(tmp_path / "first", spec)
    with engine(tmp_path / "first", spec) as llm:

        def reload(**source):
            worker_of(llm).reload_weights(**source)
            llm.reset_prefix_cache()

        def assert_takes(make_source):
            optimizer_step(model, lr=0.02)
            model.save_pretrained(tmp_path / "new")
            assert gaps(model, sample(llm, prompts())).median() > 0.1
            reload(**make_source())
            found = gaps(model, sample(llm, prompts()))
            assert found.max() == 0 if alignment == "strict" else found.median() < 0.1

        plain = load_file(tmp_path / "first" / "model.safetensors", device=str(DEVICE))
        for tensors, message in (
            (
                {**plain, "model.layers.0.mlp.experts.3.up_prj.weight": torch.ones(2, 2)}.items(),
                "does not know.*up_prj",
            ),
            (
                [item for item in plain.items() if "1.mlp.experts.4.down" not in item[0]],
                "down_proj of expert 4 in layer 1",
            ),
            (
                [item for item in plain.items() if "0.self_attn.k_proj" not in item[0]],
                "lack model.layers.0.self_attn.k_proj",
            ),
            (list(stream(model))[:-1], "lacks nvfp4.checksums"),
        ):
            with pytest.raises(SyncError, match=message):
                reload(weights_iterator=iter(tensors))
            with pytest.raises(SyncError, match="the last weight update failed"):
                sample(llm, [[5, 6]])
        reload(weights_iterator=iter(plain.items()))
        assert_takes(lambda: {"weights_iterator": stream(model)})
        assert_takes(lambda: {"weights_path": str(tmp_path / "new")})


@pytest.mark.skipif(APPLIED or not has_v1_runner(), reason="needs a release that reloads layer by layer, as it is")
@pytest.mark.parametrize("alignment", ["strict", "experts"])
def test_without_the_patch_a_reload_is_refused_and_changes_nothing(tmp_path, alignment):
    spec = ExecutionSpec(alignment=alignment)
    model, asked = learner(tmp_path, spec), [[5, 6, 7]]
    with engine(tmp_path, spec) as llm:
        before = sample(llm, asked)
        with pytest.raises(SyncError, match="nvfp4 patch apply"):
            worker_of(llm).reload_weights(weights_path=str(tmp_path))
        with pytest.raises(SyncError, match="would bypass the checks"):
            worker_of(llm).reload_weights(model.named_parameters(), is_checkpoint_format=False)
        assert sample(llm, asked) == before
