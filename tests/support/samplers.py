"""The receiving end of a sync without an engine: real stores, and a dictionary for the dense weights."""

from types import SimpleNamespace

import torch
from helpers import DEVICE, same_bits

from nvfp4_plugins import convert, pack_experts, record
from nvfp4_plugins.format import named_parts
from nvfp4_plugins.models.experts import operands
from nvfp4_plugins.models.layout import checkpoint_names, find_experts
from nvfp4_plugins.ranks import Ranks
from nvfp4_plugins.sync.manifest import Manifest
from nvfp4_plugins.sync.receiver import Receiver
from nvfp4_plugins.sync.sender import Sender
from nvfp4_plugins.sync.store import ExpertStore
from nvfp4_plugins.sync.writer import Writer


def sync_checksum(model):
    """What a run logs when it sends these weights."""
    sender = Sender(convert(model), record.recorded_spec(model.config))
    list(sender(model.state_dict(), DEVICE, 1 << 29, 1))
    return sender.statistics["checksum"]


class Holder:
    def __init__(self, model, spec, rank=0, size=1):
        self.spec, self.names, self.dense, self.calls = spec, checkpoint_names(model, spec), {}, 0
        manifest, ranks = Manifest(model, spec), Ranks(SimpleNamespace(rank_in_group=rank, world_size=size))
        with DEVICE:
            self.stores = {
                i: ExpertStore(torch.nn.Module(), i, *layer[1:], ranks) for i, layer in manifest.layers.items()
            }
        self.receiver = Receiver(Writer(manifest, self.stores.values(), self._load, set(manifest.dense), DEVICE))

    def _load(self, tensors):
        self.calls += 1
        self.dense |= {name: tensor.clone() for name, tensor in tensors}
        return {name for name, _ in tensors}

    def take(self, stream):
        self.receiver.receive(stream)
        self.receiver.finish()

    def holds(self, model):
        state = model.state_dict()
        pairs = [(self.dense[saved], state[name].to(self.dense[saved].dtype)) for name, saved in self.names.items()]
        for index, (_, module) in find_experts(model, self.spec).items():
            store = self.stores[index]
            fresh = pack_experts(*operands(module, store.spec))
            own = slice(store.held.start, store.held.stop)
            pairs += [(x, named_parts(getattr(fresh, name))[part][own]) for (name, part), x in store.parts().items()]
        return all(same_bits(*pair) for pair in pairs)
