"""Files that processes share while a pass lasts: in memory while they fit, else on disk."""

import contextlib
import os
import sys
from pathlib import Path

from imatrix.pipeline.checkpoint import Checkpoint


class Scratch(contextlib.ExitStack):
    """A role keeps its file, since writing over old pages is quicker than getting new ones."""

    def __init__(self, checkpoint: Checkpoint, room: int) -> None:
        """`room` is the memory that they may take together."""
        super().__init__()
        self._checkpoint = checkpoint
        self._room = room
        self._in_memory: dict[str, tuple[Path, int]] = {}
        self._on_disk: dict[str, Path] = {}
        self.callback(checkpoint.tidy)
        self.callback(checkpoint.in_use.clear)

    def file(self, role: str, nbytes: int) -> Path:
        path, held = self._in_memory.get(role, (None, 0))
        growth = max(0, nbytes - held)
        if growth <= self._room and (path := path or self._nameless()):
            self._room -= growth
            self._in_memory[role] = path, held + growth
            return path
        if role not in self._on_disk:
            self._on_disk[role] = self._checkpoint.new_file("inputs")
            self._checkpoint.in_use.add(self._on_disk[role].name)
        return self._on_disk[role]

    def _nameless(self) -> Path | None:
        """It goes with this process, however that ends. Other systems rely on their cache."""
        if sys.platform != "linux":
            return None
        with contextlib.suppress(OSError, AttributeError):
            descriptor = os.memfd_create("imatrix")
            self.callback(os.close, descriptor)
            path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
            # A process that has changed its user keeps its files from its own workers.
            is_open = path.parent.stat().st_uid == os.geteuid()
            if is_open and os.path.samestat(path.stat(), os.fstat(descriptor)):
                return path
        self._room = -1  # Each further try would only keep another descriptor open.
        return None
