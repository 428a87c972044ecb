"""One layer's experts in a sampler, at addresses that never change, as CUDA graphs require."""

import torch
from torch import Tensor, nn

from ..errors import SettingError
from ..format import PackedWeight, Weight, named_parts, weight_from_parts
from ..models.experts import BIASES
from ..models.layout import PROJECTIONS
from ..operands import Clamp, ExpertExtras
from ..ops.experts import PackedExperts, check_shapes, is_finite, pack_weight
from ..ranks import ALONE, Ranks
from ..spec import ExecutionSpec
from .manifest import Experts

# The engines look for these names.
_STEMS = {"gate_up_proj": "w13_weight", "down_proj": "w2_weight"}
_SUFFIXES = {"codes": "", "bf16": "", "block_scales": "_scale", "outer_scale": "_outer"}


class ExpertStore:
    """Holds one layer's experts as parameters of an engine's module, so that its sleep and offload manage them.

    Each rank holds a range of whole experts, because a slice of FC2's input would get a different outer scale.
    """

    def __init__(
        self, module: nn.Module, layer: int, experts: int, hidden: int, inner: int, spec: ExecutionSpec,
        ranks: Ranks = ALONE, clamp: Clamp | None = None,
    ) -> None:  # fmt: skip
        if experts < ranks.size:
            raise SettingError(f"{ranks.size} ranks cannot share {experts} experts: give the sampler fewer ranks")
        self._module, self.layer, self.spec, self._clamp = module, layer, spec, clamp
        self.experts, self.hidden, self.inner = experts, hidden, inner
        self.ranks, self.held = ranks, ranks.share(experts)
        own = Experts("", len(self.held), hidden, inner, spec)
        check_shapes(*(torch.Size((own.experts, *own.matrix_shape(projection))) for projection in PROJECTIONS))
        self._names: dict[tuple[str, str], str] = {}
        for projection in PROJECTIONS:
            for part, tensor in own.empty_parts(projection).items():
                name = self._names[projection, part] = _STEMS[projection] + _SUFFIXES[part]
                module.register_parameter(name, nn.Parameter(tensor.zero_(), requires_grad=False))

    def parts(self) -> dict[tuple[str, str], Tensor]:
        """Returns the parameters by (projection, part), with the part names of `named_parts`."""
        return {key: getattr(self._module, name) for key, name in self._names.items()}

    def packed(self) -> PackedExperts:
        """Returns this rank's experts, ready to run. Their biases, if any, are the module's own parameters."""
        gate_up_bias, down_bias = map(self._module._parameters.get, BIASES)
        extras = ExpertExtras(gate_up_bias, down_bias, self._clamp)
        return PackedExperts(self._weight("gate_up_proj"), self._weight("down_proj"), self.spec, extras)

    def _weight(self, projection: str) -> Weight:
        return weight_from_parts([tensor for (name, _), tensor in self.parts().items() if name == projection])

    def write(self, projection: str, part: str, first: int, tensor: Tensor) -> Tensor:
        """Copies one part of whole experts in, starting at this rank's local expert `first`.

        Returns the same values for checksumming, from the store's own memory where the layout allows.
        """
        return self.parts()[projection, part][first : first + len(tensor)].copy_(tensor)

    @torch.no_grad()
    def load(self, expert: int, projection: str, matrix: Tensor) -> None:
        """Quantizes one expert's `gate_up_proj` or `down_proj` and keeps it, if the expert is this rank's."""
        if expert in self.held:
            device = next(iter(self.parts().values())).device
            for part, tensor in named_parts(pack_weight(matrix.to(device)[None], self.spec)).items():
                self.write(projection, part, expert - self.held.start, tensor)

    def is_finite(self, projection: str) -> Tensor:
        """Returns whether a projection holds no NaN or infinity, as a boolean tensor on the store's device."""
        weight = self._weight(projection)
        if not isinstance(weight, PackedWeight):
            return is_finite(weight)
        # E4M3 has no infinity, and its NaN has every bit set but perhaps the sign.
        return is_finite(weight) & ((weight.block_scales | 0x80).max() != 0xFF)
