"""The sampler's fused kernels give the bits of the separate ones, which the learner runs."""

import pytest
import torch
from helpers import DEVICE, GPU, dirty_allocator, layer_weights, randn, same_bits
from paged import Paged, sampler_of
from tiny import (
    GLM_45_AIR_WIDTHS,
    GLM_47_FLASH_WIDTHS,
    GPT_OSS_20B_WIDTHS,
    QWEN3_30B_WIDTHS,
    STRICT_FAMILIES,
    tiny_model,
)

from nvfp4_plugins import ExecutionSpec, convert, pack_experts
from nvfp4_plugins.operands import SigmoidScores
from nvfp4_plugins.ops import fused, strict

SPECS = {"default": ExecutionSpec(), "miles": ExecutionSpec.preset("miles"), "w4a16": ExecutionSpec.preset("w4a16")}


@pytest.mark.parametrize("name", [*SPECS, "bf16"])
def test_from_one_residual_to_the_next(name):
    spec, (experts, width, inner, k) = SPECS.get(name) or ExecutionSpec().unquantized(), (6, 80, 32, 2)
    if name == "w4a16":
        inner = 192  # whole tiles, so that FC1's kernel applies SwiGLU
    if GPU:
        experts, width, inner, k = 32, 2048 if name == "default" else 576, 256, 4
    packed, norm, scale = pack_experts(*layer_weights(experts, width, inner), spec), randn(width), 0.22
    sigmoid = SigmoidScores(randn(experts).float() / 10, 2, 1, 2.5) if name == "miles" else None
    for count in [1, 7, 17, 300, 2500] if GPU and name == "default" else [3, 40 if GPU else 20]:
        residual, branch, shared = (randn(count, width, spread=1.0) for _ in range(3))
        logits = randn(count, experts).to(torch.float32 if sigmoid else torch.bfloat16)
        real = torch.arange(count, device=DEVICE) % 3 != 2
        want_sum = residual + branch * scale
        want_x = strict.rms_norm(want_sum, norm, 1e-6)
        weights, index = strict.top_k(logits, k, True, sigmoid)
        want = want_sum + (packed(want_x, index, weights) * real[:, None] + shared) * scale

        dirty_allocator()
        total, x, operand = fused.add_and_norm(residual, branch, scale, norm, 1e-6, spec)
        assert same_bits(total, want_sum) and same_bits(x, want_x)
        rows = fused.run_experts(logits, k, True, sigmoid, real.long() - 1, x, operand, packed)
        got, normed, _ = fused.add_and_norm(total, fused.add_shared(rows, shared), scale, norm, 1e-6)
        assert same_bits(got, want) and same_bits(normed, strict.rms_norm(want, norm, 1e-6))
        assert not same_bits(fused.add_and_norm(total, rows, scale, norm, 1e-6)[0], want)


MODELS = [(family, {}) for family in STRICT_FAMILIES if GPU or family in ("qwen3_moe", "olmoe", "glm4_moe")]
MODELS += [pytest.param(name, {}, marks=() if GPU else pytest.mark.extended) for name in ("deepseek_v3", "gpt_oss")]
if GPU:
    MODELS += [("glm4_moe_lite", GLM_47_FLASH_WIDTHS | {"n_routed_experts": 8})]
    MODELS += [("gpt_oss", GPT_OSS_20B_WIDTHS | {"num_local_experts": 8})]
    MODELS += [("qwen3_moe", QWEN3_30B_WIDTHS), ("glm4_moe", GLM_45_AIR_WIDTHS | {"n_routed_experts": 16})]


@pytest.mark.parametrize(
    ("family", "widths"), MODELS, ids=lambda x: x if isinstance(x, str) else "wide" if x else "tiny"
)
@torch.no_grad()
def test_the_fused_forward_pass_has_the_learners_bits(family, widths):
    """Through prefill, mixed batches and decoding, with padding."""
    count, length = (300, 160) if widths else (3, 70) if GPU else (2, 5)
    learner = convert(tiny_model(family, device=DEVICE, **widths), ExecutionSpec(alignment="strict"))
    ids = torch.randint(331, (count, length), device=DEVICE)
    want, paged = learner(ids, use_cache=False).logits, Paged(sampler_of(learner), ids)

    def check(spans, padding=0):
        assert same_bits(paged.logits(spans, padding), torch.cat([want[s, first:end] for s, first, end in spans]))

    check([(s, 0, length - 3) for s in range(count)])
    check([(s, length - 3, length - 2 * (s % 2)) for s in range(count)], padding=2)
    for size in [1, 5, 14, 60, 120, 254] if widths else [2]:
        check([(s, length - 3, length - 2) for s in range(size)], padding=2 * (size > 1))
    paged.model.model.model.norm.weight[0] += 1
    assert not same_bits(paged.logits([(0, 0, 2)]), want[0, :2])
