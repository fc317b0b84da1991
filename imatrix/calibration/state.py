"""How far a run has got. A checkpoint holds exactly this."""

import dataclasses
from typing import Any

from imatrix.calibration.stats import ChunkStats


@dataclasses.dataclass
class Pass:
    """Some chunks on their way through the windows, which have all got as far as the node `cut`."""

    chunks: int  # 0 for all that are left.
    digest: str  # Of its last chunk.
    graph: str
    cut: int = 0
    carry: str = ""  # The file of what its chunks carry there, in their order.
    stats: ChunkStats = dataclasses.field(default_factory=ChunkStats)


@dataclasses.dataclass
class RunState:
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)  # See identity.py.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Chosen once, and kept.
    total: ChunkStats = dataclasses.field(default_factory=ChunkStats)  # Of the finished chunks.
    pending: Pass | None = None
    # The consumer's own: its files in the checkpoint's folder by their roles, and any JSON.
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def all_files(self) -> set[str]:
        return {*self.files.values(), self.pending.carry if self.pending else ""} - {""}
