"""A PyTorch version of vLLM's compiled router kernel."""

from torch import Tensor


def topk_softmax(
    weights: Tensor, ids: Tensor, unused: Tensor, logits: Tensor, renormalize: bool = False, bias: Tensor | None = None,
    padding: Tensor | None = None,
) -> None:  # fmt: skip
    """Writes the top-k of the softmax of `logits` [tokens, experts] into `weights` and `ids`, both [tokens, k]."""
    if bias is not None:
        raise NotImplementedError("the stand-in for vLLM's router takes no score bias")
    best = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)
