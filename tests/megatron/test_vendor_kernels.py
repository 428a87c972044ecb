"""`alignment=quantizer` on verl's real config. tests/vendors runs the layers."""

import json
from importlib.util import find_spec

import megatron_setup  # noqa: F401
import pytest
from megatron_engines import configured
from runs import ACTOR, MODEL
from tiny import tiny_config
from vendor_cases import MILES

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.learners.verl import job
from nvfp4_plugins.vendors import settings

VARIABLES = "+ray_kwargs.ray_init.runtime_env.env_vars"


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "check_gpu", lambda device: None)

    def run(*arguments, preset="miles", hidden=256):
        tiny_config(hidden_size=hidden, moe_intermediate_size=64).save_pretrained(tmp_path)
        options = f"--nvfp4=preset={preset}", "--nvfp4=alignment=quantizer"
        return configured(f"{MODEL}.path={tmp_path}", f"trainer.default_local_dir={tmp_path}", *options, *arguments)

    return run


def test_one_spec_reaches_learners_and_samplers_with_tis(launch, monkeypatch):
    monkeypatch.setattr(settings, "check_release", lambda library: None)
    config = launch()
    learners = json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["plugins"]["nvfp4"]
    samplers = config.actor_rollout_ref.rollout.engine_kwargs.vllm.hf_overrides[record.KEY]
    assert ExecutionSpec.from_dict(learners["spec"]) == record.read_record(samplers) == MILES
    assert learners["widths"] == [[256, 64]] and config.algorithm.rollout_correction.rollout_is == "token"


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([], {"preset": "default"}, "cannot run weight_scale=row.*preset=miles"),
        ([], {"hidden": 128}, "hidden size is 128"),
        ([f"{ACTOR}.strategy=fsdp2"], {}, "needs verl's Megatron learner"),
        ([f"{VARIABLES}.NVTE_BACKWARD_OVERRIDE=high_precision"], {}, "OVERRIDE=high_precision contradicts the spec"),
        ([f"{VARIABLES}.FLASHINFER_NVFP4_4OVER6=0"], {}, "4OVER6=0 contradicts the spec"),
    ],
)
def test_the_driver_refuses(launch, arguments, keywords, message):
    with pytest.raises(SettingError, match=message):
        launch(*arguments, **keywords)


def test_the_driver_refuses_a_variable_of_its_shell(launch, monkeypatch):
    monkeypatch.setenv("NVTE_USE_FAST_MATH", "1")
    with pytest.raises(SettingError, match="NVTE_USE_FAST_MATH=1 contradicts the spec"):
        launch()


@pytest.mark.skipif(find_spec("transformer_engine") is not None, reason="Transformer Engine is installed")
def test_the_driver_refuses_a_missing_library(launch):
    with pytest.raises(SettingError, match=r"transformer-engine 2\.17 or later, but finds none"):
        launch()
