"""The reference's latent attention, against transformers' own module and against itself over a paged cache."""

import pytest
import torch
from attending import packed, page_table, paged_batch
from helpers import DEVICE, randn, relative_error, same_bits
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.operands import LatentRotation
from nvfp4_plugins.ops import strict
from nvfp4_plugins.ops.latent import latent_attention, paged_latent_attention, rotate_latent

HEADS, RANK, PLAIN, ROPE, VALUE = 3, 40, 24, 8, 16


@pytest.mark.parametrize("interleaved", [True, False])
def test_output_and_gradients_follow_transformers(interleaved):
    config = DeepseekV3Config(
        hidden_size=48, num_attention_heads=HEADS, num_key_value_heads=HEADS, q_lora_rank=None, kv_lora_rank=RANK,
        qk_nope_head_dim=PLAIN, qk_rope_head_dim=ROPE, v_head_dim=VALUE, rope_interleave=interleaved,
        attn_implementation="eager",
    )  # fmt: skip
    module, x, angles = DeepseekV3Attention(config, 0).to(DEVICE), 4 * randn(70, 48).float(), 3 * randn(70, ROPE // 2)
    module.kv_a_layernorm.weight.data.normal_(1, 0.3)
    mask = torch.full((70, 70), -torch.inf, device=DEVICE).triu(1)
    want = module(x[None], [wave.float().repeat(1, 2)[None] for wave in (angles.cos(), angles.sin())], mask)[0][0]

    def ours(interleaved):
        q, (values, key) = module.q_proj(x).view(70, HEADS, -1), module.kv_a_proj_with_mqa(x).split([RANK, ROPE], 1)
        heads = rotate_latent(q, module.kv_a_layernorm(values), key, angles.cos(), angles.sin(), interleaved)
        out = latent_attention(*heads, module.kv_b_proj.weight, packed([70]), module.scaling)
        return module.o_proj(out.flatten(1).float())

    got, grad = ours(interleaved), torch.randn_like(want)
    assert relative_error(got, want) < 0.01 < 0.05 < relative_error(ours(not interleaved), want)
    grads = (torch.autograd.grad(y, list(module.parameters()), grad) for y in (got, want))
    assert max(map(relative_error, *grads)) < 0.02


@pytest.mark.parametrize("interleaved", [True, False])
def test_a_paged_cache_gives_the_bits_of_the_whole_pass(interleaved):
    lengths, table = [70, 1, 9], page_table([70, 1, 9])
    q, raw, up = randn(80, HEADS, PLAIN + ROPE), randn(80, RANK + ROPE), randn(HEADS * (PLAIN + VALUE), RANK) / 6
    cos, sin, norm = randn(80, ROPE // 2), randn(80, ROPE // 2), randn(RANK)
    heads = rotate_latent(q, strict.rms_norm(raw[:, :RANK], norm, 1e-6), raw[:, RANK:], cos, sin, interleaved)
    whole, cache = latent_attention(*heads, up, packed(lengths), 0.2), q.new_full((6, 64, RANK + ROPE), torch.nan)
    for spans in ([(0, 0, 30), (2, 0, 8)], [(1, 0, 1), (0, 30, 69), (2, 8, 9)], [(0, 69, 70)]):
        rows, slots, batch = paged_batch(spans, lengths, table)
        out, rotation = whole[rows] * torch.nan, LatentRotation(cos[rows], sin[rows], interleaved, norm, 1e-6)
        paged_latent_attention(q[rows], raw[rows], up, cache, slots, batch, 0.2, out, rotation)
        assert same_bits(out, whole[rows])
    cache[table[0, 0], :9] = 0
    paged_latent_attention(q[rows], raw[rows], up, cache, slots, batch, 0.2, out, rotation)
    assert not same_bits(out, whole[rows])


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(SettingError, match="q, latent and up are"):
        latent_attention(randn(2, 3, 32), randn(2, 48), randn(3 * 24, 40), packed([2]), 0.2)
