"""Translates a spec into Transformer Engine's and FlashInfer's settings, and rejects what they cannot run.

The trainer's driver process uses this module, so it imports neither library.
"""

from collections.abc import Iterable, Mapping
from importlib import metadata
from typing import Any

import torch
from packaging.version import Version

from ..errors import SettingError
from ..patch_points import require_patch_points
from ..spec import ExecutionSpec
from .patch_points import FLASHINFER, TRANSFORMER_ENGINE, Library

OWN_KERNELS = "use alignment=experts, which runs our own kernels"

_EXPRESSIBLE = {
    "weight_scale": ("expert", "both libraries take one outer scale for each expert's matrix"),
    "activation_scale": ("row", "they agree only on activations with a scale for each token"),
    "swiglu_cast": ("before", "Transformer Engine returns FC1 in BF16"),
    "router_weight": ("after_fc2", "FlashInfer applies the router weight last"),
    "tensor_cores": ("auto", "both libraries run on the FP4 tensor cores"),
}
# The variable that Transformer Engine takes each field's default from.
_RECIPE_VARIABLES = {
    "row_scaled_activation": "NVTE_NVFP4_ROW_SCALED_ACTIVATION",
    "disable_2d_quantization": "NVTE_NVFP4_DISABLE_2D_QUANTIZATION",
    "disable_rht": "NVTE_NVFP4_DISABLE_RHT",
    "disable_stochastic_rounding": "NVTE_NVFP4_DISABLE_STOCHASTIC_ROUNDING",
    "nvfp4_4over6": "NVTE_NVFP4_4OVER6",
    "nvfp4_4over6_e4m3_use_256": "NVTE_NVFP4_4OVER6_E4M3_USE_256",
    "nvfp4_4over6_err_mode": "NVTE_NVFP4_4OVER6_ERR_MODE",
    "backward_override": "NVTE_BACKWARD_OVERRIDE",
}


def recipe_arguments(spec: ExecutionSpec) -> dict[str, Any]:
    """Returns the arguments of Transformer Engine's `NVFP4BlockScaling` recipe for a spec."""
    return {
        "row_scaled_activation": True,
        "disable_2d_quantization": True,
        "disable_rht": True,
        "disable_stochastic_rounding": True,
        "nvfp4_4over6": "all" if spec.four_over_six else "none",
        "nvfp4_4over6_e4m3_use_256": "all",
        "nvfp4_4over6_err_mode": "MSE",
        "backward_override": "dequantized" if spec.backward == "dequantized" else "high_precision",
    }


def learner_variables(spec: ExecutionSpec) -> dict[str, str]:
    """Returns the values that Transformer Engine's environment variables must have, if they are set at all."""
    fields = {_RECIPE_VARIABLES[field]: value for field, value in recipe_arguments(spec).items()}
    exact = {"NVTE_USE_FAST_MATH": "0", "NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH": "0"}
    return {name: str(int(value)) if isinstance(value, bool) else value for name, value in fields.items()} | exact


def sampler_variables(spec: ExecutionSpec) -> dict[str, str]:
    """Returns FlashInfer's environment variables for a spec. Only its newest releases take some as arguments."""
    return {
        "FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH": "1",
        "TRTLLM_DISABLE_FP4_QUANT_FAST_MATH": "1",
        "FLASHINFER_NVFP4_4OVER6": "1" if spec.four_over_six else "0",
        "FLASHINFER_NVFP4_4OVER6_E4M3_USE_256": "1",
        "FLASHINFER_NVFP4_4OVER6_ERR_MODE": "MSE",
        "FLASHINFER_NVFP4_4OVER6_ERR_USE_FAST_MATH": "0",
    }


def check_spec(spec: ExecutionSpec) -> None:
    """Raises SettingError for a spec field that the two libraries cannot both run."""
    for name, (value, reason) in _EXPRESSIBLE.items():
        if getattr(spec, name) != value:
            raise SettingError(
                f"alignment=quantizer cannot run {name}={getattr(spec, name)}, as {reason}: "
                f"set {name}={value}, which preset=miles does, or {OWN_KERNELS}"
            )


def check_widths(hidden: int, inner: int) -> None:
    """Raises SettingError for unsupported sizes. Older FlashInfer would silently return wrong values for some."""
    for name, width, step in (("hidden size", hidden, 256), ("experts' intermediate size", inner, 64)):
        if width % step:
            raise SettingError(f"the {name} is {width}, and FlashInfer needs a multiple of {step}: {OWN_KERNELS}")


def check_variables(wanted: Mapping[str, str], environment: Mapping[str, Any]) -> None:
    """Raises SettingError if a variable is set to anything but its wanted value. An unset one passes."""
    for name, value in wanted.items():
        if str(environment.get(name, value)).lower() != value.lower():
            raise SettingError(
                f"{name}={environment[name]} contradicts the spec, which needs {value} under alignment=quantizer: "
                "unset it"
            )


def check_gpu(device: torch.device) -> None:
    """Raises SettingError unless the GPU is sm_10x, the only family with binaries of FlashInfer's per-token MoE."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    if capability is None or capability[0] != 10:
        found = "sm_{}{}".format(*capability) if capability else f"the {device.type.upper()}"
        raise SettingError(
            f"alignment=quantizer needs a data-center Blackwell GPU (sm_100 or sm_103), not {found}: {OWN_KERNELS}"
        )


def check_release(library: Library) -> None:
    """Raises SettingError unless the library is installed in its oldest supported release or a later one."""
    try:
        found = metadata.version(library.distribution)
    except metadata.PackageNotFoundError:
        found = None
    if found is None or Version(found).release < Version(library.oldest).release:
        raise SettingError(
            f"alignment=quantizer needs {library.distribution} {library.oldest} or later, but finds {found or 'none'}: "
            f"install that, or {OWN_KERNELS}"
        )


def check_library(library: Library, device: torch.device) -> None:
    """Checks the GPU, the release and the patch points. It imports the library, so it runs in a worker."""
    check_gpu(device)
    check_release(library)
    require_patch_points(library.distribution, [f"{library.oldest} or later"], library.patch_points)


def check_job(spec: ExecutionSpec, widths: Iterable[tuple[int, int]], environment: Mapping[str, Any]) -> None:
    """Runs the checks that the driver can make, even without a GPU. Each worker checks its own node again."""
    check_variables(learner_variables(spec) | sampler_variables(spec), environment)
    for hidden, inner in widths:
        check_widths(hidden, inner)
    if torch.cuda.is_available():
        check_gpu(torch.device("cuda", 0))
    check_release(TRANSFORMER_ENGINE)
    check_release(FLASHINFER)


def require_passed(name: str, fault: str | None) -> None:
    """Raises SettingError if the self-check of the vendor's kernel `name` has found a fault."""
    if fault:
        raise SettingError(f"{name} failed its check on this GPU: {fault}. Try another release, or {OWN_KERNELS}")
