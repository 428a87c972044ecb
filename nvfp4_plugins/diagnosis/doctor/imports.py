"""The checks that import torch, transformers, a trainer or an engine. They import lazily, as any import may fail."""

import importlib
import traceback
from collections.abc import Iterator

from ...errors import SettingError
from ...learners.megatron import patch_points as megatron_patch_points
from ...learners.verl import patch_points as verl_patch_points
from ...patch_points import missing_patch_points
from ...patching import installed_release
from ...versions import SEE_COMMANDS
from .packages import PATCH_POINTS
from .result import Result, in_one_line

MEGATRON = "verl's Megatron engine"
_NO_DRIVER = "libcuda.so.1: cannot open shared object file"


def installed_frameworks() -> list[str]:
    """Lists the installed trainers and engines, including verl's Megatron engine if Megatron-Bridge is installed."""
    megatron = installed_release("verl") and installed_release("megatron-bridge")
    return [*filter(installed_release, PATCH_POINTS), *([MEGATRON] if megatron else [])]


def _failed_import(name: str, module: str, error: BaseException) -> Result:
    """SGLang's kernels link to the GPU's driver, so a correct installation cannot be imported on a node without one."""
    if _NO_DRIVER in "".join(traceback.format_exception(error)):
        reason = "it needs NVIDIA's driver (libcuda.so.1), which is missing here"
        return Result("note", f"{name} import", f"not checked, as {reason}. Run `nvfp4 doctor` on a GPU node")
    return Result("FAILED", f"{name} import", f"importing {module} raises {in_one_line(error)}. {SEE_COMMANDS}")


def framework(name: str) -> Iterator[Result]:
    """Imports the modules of a trainer or engine that we attach to, and checks that all patch points exist."""
    if name == MEGATRON:
        patch_points = megatron_patch_points.CORE + megatron_patch_points.BRIDGE + verl_patch_points.MEGATRON
    else:
        patch_points = PATCH_POINTS[name].every()
    for module in dict.fromkeys(point.partition(":")[0] for point in patch_points):
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            yield _failed_import(name, module, error)
            return
    missing = missing_patch_points(patch_points)
    for point in missing:
        yield Result("FAILED", f"{name} patch point", f"this release lacks {point}. {SEE_COMMANDS}")
    if not missing:
        yield Result("ok", f"{name} patch points", f"it imports, and all {len(patch_points)} are there")


def models() -> Iterator[Result]:
    """Builds each family on the meta device, and asks for its experts as a launch would."""
    import transformers

    from ...decoder.families import FAMILIES
    from ...models.layout import find_experts, skeleton
    from ...spec import ExecutionSpec

    def loads(family: str) -> bool:
        if family not in transformers.CONFIG_MAPPING:
            return False
        # DeepSeek-V3's first three layers are dense.
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=4)
        try:
            return bool(find_experts(skeleton(config), ExecutionSpec()))
        except SettingError:
            return False

    if usable := list(filter(loads, FAMILIES)):
        yield Result("ok", "models up to alignment=strict", ", ".join(usable))
    if rest := [family for family in FAMILIES if family not in usable]:
        reason = f"transformers {transformers.__version__} does not give them its experts interface"
        yield Result("note", "models that cannot be loaded", f"{', '.join(rest)}: {reason}. See docs/install.md")


def kernels() -> Iterator[Result]:
    """Reports the device, and runs the kernels' self-checks on it."""
    import torch

    from ...models.loading import default_device
    from ...ops.backend import FP4_CORES, describe, kernel_path
    from ...selfcheck.kernels import CHECKS
    from ...spec import ExecutionSpec

    device = default_device()
    try:
        path = kernel_path(device)
    except SettingError as error:
        yield Result("FAILED", "device", str(error))
        return
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        yield Result("ok", "device", f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}: the {path} kernels")
        try:
            yield Result("ok", FP4_CORES, describe(device, ExecutionSpec())[FP4_CORES])
        except SettingError as error:
            yield Result("FAILED", FP4_CORES, str(error))
    else:
        yield Result("ok", "device", f"no GPU that torch can use: the {path} path, on the CPU")
    for subject, check in CHECKS.items():
        try:
            problem = check(device)
        except Exception as error:  # Triton fails in many ways, for instance without a C compiler
            problem = in_one_line(error)
        remedy = "do not train here before this passes. Install the supported torch and Triton, and a C compiler"
        yield (
            Result("FAILED", subject, f"{problem}; {remedy}") if problem else Result("ok", subject, "self-check passed")
        )
