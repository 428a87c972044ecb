"""What `quantizer` alignment refuses. tests/vendors has what it runs."""

import pytest
import torch
from tiny import tiny_config, tiny_model
from vendor_cases import MILES, sampler_layer

from nvfp4_plugins import convert
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.models.alignment import resolve_alignment
from nvfp4_plugins.vendors import settings
from nvfp4_plugins.vendors.patch_points import FLASHINFER, TRANSFORMER_ENGINE


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weight_scale", "row"),
        ("activation_scale", "tensor"),
        ("activation_scale", "none"),
        ("swiglu_cast", "after"),
        ("router_weight", "before_fc2"),
        ("tensor_cores", "16bit"),
    ],
)
def test_a_spec_that_the_libraries_cannot_express_is_refused(name, value):
    assert resolve_alignment(MILES, tiny_config(), vendors=True)[0] == MILES
    with pytest.raises(SettingError, match=f"{name}={value}.*set {name}={getattr(MILES, name)}"):
        resolve_alignment(MILES.replace(**{name: value}), tiny_config(), vendors=True)


def test_a_transformers_model_is_refused():
    with pytest.raises(SettingError, match=r"needs verl's Megatron learner.*alignment=experts"):
        convert(tiny_model(), MILES)


@pytest.mark.parametrize(("hidden", "inner", "width"), [(2688, 64, 2688), (256, 96, 96)])
def test_a_sampler_refuses_widths_that_flashinfer_cannot_run(hidden, inner, width):
    with pytest.raises(SettingError, match=f"size is {width}"):
        sampler_layer(4, hidden, inner)


def test_a_sampler_refuses_a_variable_of_its_own_node(monkeypatch):
    monkeypatch.setenv("FLASHINFER_NVFP4_4OVER6_ERR_MODE", "MAE")
    with pytest.raises(SettingError, match=r"ERR_MODE=MAE contradicts the spec, which needs MSE.*unset it"):
        sampler_layer(4, 256, 64)


def test_variables_that_agree_are_accepted():
    given = {"NVTE_NVFP4_DISABLE_RHT": 1, "NVTE_NVFP4_4OVER6_ERR_MODE": "mse", "NVTE_DEBUG": "1"}
    settings.check_variables(settings.learner_variables(MILES), given)
    with pytest.raises(SettingError, match="NVTE_USE_FAST_MATH=1"):
        settings.check_variables(settings.learner_variables(MILES), given | {"NVTE_USE_FAST_MATH": 1})


@pytest.mark.parametrize(("capability", "name"), [((9, 0), "sm_90"), ((12, 0), "sm_120")])
def test_other_gpus_are_refused(monkeypatch, capability, name):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 3) if device.index else capability)
    settings.check_gpu(torch.device("cuda:1"))
    for device, found in (("cuda:0", name), ("cpu", "the CPU")):
        with pytest.raises(SettingError, match=f"Blackwell.*not {found}: use alignment=experts"):
            settings.check_gpu(torch.device(device))


@pytest.mark.parametrize(
    ("library", "old", "new"),
    [(TRANSFORMER_ENGINE, "2.9.0", "2.17.0.dev0+abc"), (FLASHINFER, "0.6.12", "0.7.6.post1")],
)
def test_old_releases_are_refused(tmp_path, monkeypatch, library, old, new):
    def install(release):
        (info := tmp_path / release / f"{library.distribution.replace('-', '_')}-0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {library.distribution}\nVersion: {release}\n")
        monkeypatch.syspath_prepend(info.parent)

    install(new)
    settings.check_release(library)
    install(old)
    with pytest.raises(SettingError, match=f"{library.distribution} {library.oldest} or later, but finds {old}"):
        settings.check_release(library)
    with pytest.raises(SettingError, match="finds none"):
        settings.check_release(library._replace(distribution="not-installed"))
