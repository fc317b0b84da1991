"""How far a run has got. A checkpoint holds exactly this."""

import dataclasses
from typing import Any

from imatrix.pipeline.stats import ChunkStats
from imatrix.store.digests import Span


@dataclasses.dataclass
class Pass:
    """Some chunks on their way through the windows, which have all got as far as the node `cut`."""

    chunks: int  # 0 for all that are left.
    digest: str  # Of its last chunk. Empty if any will do.
    graph: str
    cut: int = 0
    carry: str = ""  # The file of what its chunks carry there, in their order.
    stats: ChunkStats = dataclasses.field(default_factory=ChunkStats)


@dataclasses.dataclass
class RunState:
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Chosen once, and kept.
    total: ChunkStats = dataclasses.field(default_factory=ChunkStats)  # Of the finished chunks.
    pending: Pass | None = None
    # The consumer's own: its files in the checkpoint's folder by their roles, and any JSON.
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    # Of the files that are still growing, the spans that are finished.
    spans: dict[str, list[Span]] = dataclasses.field(default_factory=dict)

    def restart_pass(self) -> None:
        """Forgets how far the pending pass has got, and all that its chunks carry."""
        self.files = {role: name for role, name in self.files.items() if not is_carried(name)}
        if pending := self.pending:
            stats = ChunkStats(left_out=pending.stats.left_out)
            self.pending = dataclasses.replace(pending, cut=0, carry="", stats=stats)

    def all_files(self) -> set[str]:
        return {*self.files.values(), self.pending.carry if self.pending else ""} - {""}


def is_carried(name: str) -> bool:
    """Whether a file belongs to the pending pass, which can make it again."""
    return name.startswith(("carry-", "inputs-"))
