"""Breaks the sync of one version, in any trainer. PLANTED_FAULTS says how."""

import json
import os

from nvfp4_plugins.patch_points import wraps
from nvfp4_plugins.sync.sender import Sender

FAULTS = json.loads(os.environ.get("PLANTED_FAULTS", "{}"))


class Negated(dict):
    """Other weights than the learner's, which the sync's checks cannot notice."""

    def __missing__(self, name):
        return -self.state[name] if name.endswith("down_proj") else self.state[name]


@wraps(Sender, "__call__")
def _(send, sender, state, device, max_bytes, version):
    if version == FAULTS.get("wrong_weights"):
        wrong = Negated()
        wrong.state, state = state, wrong
    for name, tensor in send(sender, state, device, max_bytes, version):
        yield name, tensor ^ 1 if version == FAULTS.get("flipped_bits") and ".codes." in name else tensor
