"""What a trainer asks its actor after each sync."""

import dataclasses

from ..errors import SyncError
from ..plugins.hookspecs import Step


@dataclasses.dataclass
class Status:
    exports: int = 0
    sync_bytes: int = 0
    export_statistics: dict[str, float] = dataclasses.field(default_factory=dict)
    clipped_shares: list[float] = dataclasses.field(default_factory=list)

    def since(self, exports: int, step: int, seconds: float) -> Step:
        """Raises unless the actor has exported again since it had done so `exports` times."""
        if self.exports == exports:
            raise SyncError(f"a sync was skipped: the learner sent no weights after step {step}")
        if not exports and (checksum := self.export_statistics.get("checksum")) is not None:
            print(f"nvfp4: first sync: {self.sync_bytes / 2**20:,.1f} MiB, checksum {checksum}", flush=True)
        return Step(self.sync_bytes, seconds, self.export_statistics, self.clipped_shares)
