"""Wrote the files beside it. See ../README.md."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.ops.strict import through_int8_cache

torch.manual_seed(0)
spec, given = ExecutionSpec.preset("fast"), torch.randn(3, 2, 2, 128).bfloat16()
Path("spec.yaml").write_text(spec.to_yaml())
Path("fingerprint").write_text(spec.fingerprint)
save_file({"given": given, "seen": torch.stack(through_int8_cache(*given))}, "heads.safetensors")
