"""Runs the strict decoder on a sampler's parameters and its engine's paged cache, with adjacent operations fused."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..decoder.blocks import Attention, Body, DeltaNet, Experts, LatentAttention, Layer, Linear, Moe, Norm, Router
from ..decoder.forward import Decoder, Stream, Waves, router_logits, sigmoid_scores
from ..operands import DeltaWeights, LatentRotation, Rotation
from ..ops import fused
from ..ops import strict as ops
from ..ranks import Ranks
from .parameters import Parameters, own_heads

PagedAttention = Callable[..., Tensor]
"""Calls `ops.paged_attention` on a layer's cache. It takes (block, q, k, v, rotation) and returns this rank's heads.

For latent attention it calls `paged_latent_attention`, and takes (block, q, latent, up, rotation). A block with
attention sinks passes this rank's sinks as a last argument.
"""
Recurrence = Callable[[DeltaNet, Tensor, Tensor, Tensor, DeltaWeights], Tensor]
"""Calls `ops.delta_net` on a layer's cache. It takes (block, x, a, b, weights) and returns this rank's heads."""


class FusedDecoder(Decoder):
    """One forward pass over a flat batch of tokens."""

    def __init__(
        self,
        parameters: Parameters,
        ranks: Ranks,
        waves: Waves,
        attention: PagedAttention,
        slots: Tensor | None,
        recurrence: Recurrence,
    ) -> None:
        """`slots` has each token's place in the cache, with -1 for padding, or is None if that is not known."""
        self._modules, self._parameters, self._ranks = parameters.modules, parameters, ranks
        self.waves, self._attention, self._slots, self._recurrence = waves, attention, slots, recurrence

    def __call__(self, body: Body, embeddings: Tensor) -> Tensor:
        """Maps embeddings [tokens, width] to the last hidden states of the same shape, after the final norm."""
        stream = Stream(embeddings)
        for layer in body.layers:
            stream = self.layer(layer, stream)
        return self.add_and_norm(body.norm, stream)[1]

    def project(self, blocks: Sequence[Linear], x: Tensor) -> Sequence[Tensor]:
        return project(self._parameters, self._ranks, blocks[0], x)

    def linear(self, block: Linear, x: Tensor) -> Tensor:
        return self.project([block], x)[0]

    def norm(self, block: Norm, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self._modules[block].weight, block.eps, block.centred)

    def router(self, block: Router, x: Tensor) -> tuple[Tensor, Tensor | None]:
        module = self._modules[block]
        logits = router_logits(block, x, module.weight, module.bias if block.biased else None)
        return logits, getattr(module, block.bias) if block.bias else None

    def experts(self, block: Experts, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        if self._parameters.exchange and self._slots is not None:
            index = index.masked_fill(self._slots[:, None] < 0, -1)  # so that padding loads no rank
        return self._modules[block](x, index, weights)

    def attend(self, block: Attention, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None = None) -> Tensor:
        if block.q.heads is None:  # every rank has computed all heads
            q, k, v = (x[:, own_heads(x.shape[1], self._ranks)] for x in (q, k, v))
        sinks = [self._modules[block].sinks] if block.sinks else []
        return self._ranks.all_gather(self._attention(block, q, k, v, rotation, *sinks).view(len(q), -1))

    def recur(self, block: DeltaNet, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        module, taps = self._modules[block], self._modules[block.convolution].weight[:, 0]
        return self._recurrence(block, x, a, b, DeltaWeights(taps, module.A_log, module.dt_bias))

    def all_heads(self, x: Tensor) -> Tensor:
        return self._ranks.all_gather(x)

    def rotate_and_attend(self, block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q_norm, k_norm = block.q_norm, block.k_norm
        if q_norm and k_norm and q_norm.width == block.head_size and block.clip is None:
            weights = self._modules[q_norm].weight, self._modules[k_norm].weight
            return self.attend(block, q, k, v, Rotation(*self.waves, *weights, q_norm.eps))
        q, k, v = self.limit_heads(block, q, k, v)
        return self.attend(block, q, k, v, Rotation(*self.waves))

    def rotate_and_attend_latent(self, block: LatentAttention, q: Tensor, compressed: Tensor) -> Tensor:
        norm, up = self._modules[block.kv_norm].weight, self._modules[block.kv_up].weight
        rotation = LatentRotation(*self.waves, block.interleaved, norm, block.kv_norm.eps)
        return self._ranks.all_gather(self._attention(block, q, compressed, up, rotation).view(len(q), -1))

    def add_and_norm(self, block: Norm, stream: Stream) -> tuple[Tensor, Tensor]:
        if stream.branch is None:
            return super().add_and_norm(block, stream)
        return fused.add_and_norm(*stream, self._modules[block].weight, block.eps)[:2]

    def feed_forward(self, block: Layer, stream: Stream) -> Stream:
        if not isinstance(moe := block.mlp, Moe) or not self._may_fuse(moe.experts):
            return super().feed_forward(block, stream)
        experts, norm, router = self._modules[moe.experts].nvfp4_store.packed(), block.mlp_norm, moe.router
        residual, x, operand = fused.add_and_norm(*stream, self._modules[norm].weight, norm.eps, experts.spec)
        with _beside(x.device if moe.shared else None) as aside:
            with aside:
                shared = self.shared_expert(moe, x)
            logits, bias = self.router(router, x)
            rule = router.top_k, router.renormalize, sigmoid_scores(router, bias)
            branch = fused.run_experts(logits, *rule, self._slots, x, operand, experts)
        return Stream(residual, branch if shared is None else fused.add_shared(branch, shared), block.branch_scale)

    def _may_fuse(self, block: Experts) -> bool:
        """Returns False if ranks exchange the experts' outputs, a hook watches them, or the spec has no kernels."""
        module = self._modules[block]
        watched = "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks
        return module.nvfp4_store.ranks.size == 1 and not watched and not module.nvfp4_store.spec.reference_only


def project(parameters: Parameters, ranks: Ranks, first: Linear, x: Tensor) -> Sequence[Tensor]:
    """Runs `first` and the linears stacked with it as one matmul on x [tokens, inputs], and returns their outputs."""
    matmul = parameters.matmuls[first]
    y = ops.linear(x, matmul.weight, matmul.bias)
    if not matmul.gathered:
        return y.split(matmul.widths, -1)
    return [part.flatten(-2) for part in ranks.all_gather(y).unflatten(-1, (ranks.size, -1)).split(matmul.widths, -1)]


_second_stream = functools.cache(torch.cuda.Stream)


@contextlib.contextmanager
def _beside(device: torch.device | None) -> Iterator[contextlib.AbstractContextManager[object]]:
    """Yields a context whose kernels run on a second stream, concurrently with the rest of the `with` block.

    It does so only during CUDA graph capture. Outside a graph, small kernels wait for the CPU and large ones fill the
    GPU, so nothing would be gained.
    """
    if device is None or device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        yield contextlib.nullcontext()
        return
    main, second = torch.cuda.current_stream(device), _second_stream(device)
    second.wait_stream(main)
    yield torch.cuda.stream(second)
    main.wait_stream(second)
