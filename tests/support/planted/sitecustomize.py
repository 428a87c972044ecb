"""OpenRLHF imports no module of the user's, so its faults are planted when a process loads our plugin."""

import sys


class Planter:
    def find_spec(self, name, path, target=None):
        if name == "nvfp4_plugins.plugins.nvfp4":
            import broken_sync  # noqa: F401


sys.meta_path.insert(0, Planter())
