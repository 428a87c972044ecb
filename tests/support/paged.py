"""The sampler's model without an engine: its weights from a learner, and a paged cache of its own."""

from itertools import accumulate

import torch
from delta_nets import dirty_pages

from nvfp4_plugins import record
from nvfp4_plugins.decoder.blocks import LatentAttention
from nvfp4_plugins.operands import DeltaCache, KvCache
from nvfp4_plugins.ops import strict
from nvfp4_plugins.ops.delta_net import delta_net
from nvfp4_plugins.ops.latent import paged_latent_attention
from nvfp4_plugins.ranks import ALONE
from nvfp4_plugins.samplers.strict import StrictModel
from nvfp4_plugins.samplers.weights import connect
from nvfp4_plugins.sequences import Sequences
from nvfp4_plugins.sync.sender import Sender


def sampler_of(learner, ranks=ALONE):
    spec = record.recorded_spec(learner.config)
    with learner.device:
        model = StrictModel(learner.config, spec, ranks)
    updates = connect(model, ranks, model.load_dense)
    updates.load(Sender(learner, spec)(learner.state_dict(), learner.device, 1 << 30, 1))
    updates.finish()
    return model


def dirty_cache(pages, heads, size, kind, device, heads_first=True):
    """Every value in it is NaN. vLLM keeps a head's keys of a page together, and SGLang a token's heads."""
    shape = (2, pages, heads, 64) if heads_first else (2, pages, 64, heads)
    parts = [torch.full((*shape, size), torch.nan, dtype=torch.bfloat16, device=device)]
    if kind == "int8":
        parts = [torch.full_like(parts[0], -1, dtype=torch.int8), parts[0][..., 0].clone()]
    return KvCache(*(half.transpose(1, 2) if heads_first else half for part in parts for half in part))


class Paged:
    """Runs parts of the sequences `ids` of [sequences, length] through a sampler's model."""

    def __init__(self, model, ids):
        self.model, self.ids, self.caches = model, ids, {}
        self.table = torch.randperm(len(ids) * -(-ids.shape[1] // 64), device=ids.device).int().view(len(ids), -1)

    @torch.no_grad()
    def logits(self, spans, padding=0):
        """Each span is (sequence, first token, end). `padding` tokens follow, as in a CUDA graph."""
        owner = torch.cat([torch.full((end - first,), s) for s, first, end in spans]).to(self.ids.device)
        position = torch.cat([torch.arange(first, end) for _, first, end in spans]).to(self.ids.device)
        slots = self.table[owner, position // 64].long() * 64 + position % 64
        ids, position, slots = (
            torch.nn.functional.pad(x, (0, padding), value=fill)
            for x, fill in ((self.ids[owner, position], 0), (position, 0), (slots, -1))
        )
        sizes, ends = [end - first for _, first, end in spans], [end for _, _, end in spans]
        starts, counts = (self.table.new_tensor(values) for values in ([0, *accumulate(sizes)], ends))
        sequences = Sequences(starts, counts, self.table[[s for s, _, _ in spans]], max(sizes))

        def latent_attention(block, q, latent, up, rotation):
            if block.layer not in self.caches:
                self.caches[block.layer] = q.new_full((self.table.numel(), 64, block.cached_size), torch.nan)
            out = q.new_full((*q.shape[:2], block.value_size), torch.nan)
            paged_latent_attention(
                q, latent, up, self.caches[block.layer], slots, sequences, block.scale, out, rotation
            )
            return out

        def attention(block, q, k, v, rotation, sinks=None):
            if isinstance(block, LatentAttention):
                return latent_attention(block, q, k, v, rotation)
            if block.layer not in self.caches:
                kind = self.model.manifest.spec.kv_cache
                self.caches[block.layer] = dirty_cache(self.table.numel(), *k.shape[1:], kind, k.device)
            out = q.new_full(q.shape, torch.nan)
            cache, extras = self.caches[block.layer], {"window": block.window, "sinks": sinks}
            strict.paged_attention(q, k, v, cache, slots, sequences, block.scale, out, rotation, **extras)
            return out

        def recur(block, x, a, b, weights):
            if block.layer not in self.caches:
                self.caches[block.layer] = dirty_pages(len(self.ids), block.page_size(self.model._ranks.size), x.device)
            cache = DeltaCache(self.caches[block.layer], self.table.new_tensor([s for s, _, _ in spans]))
            return delta_net(x, a, b, weights, block.head_size, sequences, cache)

        self.model.recur = recur
        hidden = self.model.decode(self.model.embed_input_ids(ids), position, attention, slots)
        return self.model.compute_logits(hidden[: len(owner)])

    def whole(self):
        count, length = self.ids.shape
        return self.logits([(s, 0, length) for s in range(count)]).view(count, length, -1)
