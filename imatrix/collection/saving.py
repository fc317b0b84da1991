"""Keeps a run's output and its checkpoint up to date, without slowing the run."""

import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from imatrix.collection import checkpoint
from imatrix.collection.checkpoint import Checkpoint
from imatrix.collection.options import Options
from imatrix.errors import ImatrixError, OutputError
from imatrix.matrix import Imatrix

log = logging.getLogger(__name__)

SHARE_OF_TIME = 0.02


class Saver:
    def __init__(
        self, options: Options, result: Callable[[], Imatrix], state: Callable[[], Checkpoint]
    ) -> None:
        assert options.output is not None
        self._options, self._result, self._state = options, result, state
        self._output = Path(options.output)
        self._folder = checkpoint.folder_for(options.output)
        self._saved_at = self._copied_at = state().tally.taken
        self._not_before = 0.0
        self.carry = ""  # The file of streaming state that the checkpoint on disk relies on.

    def if_due(self) -> None:
        """A failure is only a warning: the sums are still here, and the next save may work."""
        state, options = self._state(), self._options
        taken, started = state.tally.taken, time.monotonic()
        try:
            if _passed(self._copied_at, taken, options.save_frequency):
                self._copied_at = taken
                self._write(self._output.with_name(f"{self._output.name}.at_{taken}"))
            due = state.pending or _passed(self._saved_at, taken, options.output_frequency)
            if due and started >= self._not_before:
                try:
                    self._save(state)
                finally:
                    self._not_before = started + (time.monotonic() - started) / SHARE_OF_TIME
        except ImatrixError as error:
            log.warning("%s The run goes on, and will try again.", error)

    def stopped(self) -> None:
        """Saves an unfinished run."""
        self._or_elsewhere(lambda: self._save(self._state()))

    def finished(self) -> None:
        try:
            self._or_elsewhere(lambda: self._write(self._output))
        except OutputError:
            try:
                checkpoint.save(self._folder, self._state())
            except OutputError as error:
                log.warning("%s", error)
            raise
        checkpoint.remove(self._folder)

    def _save(self, state: Checkpoint) -> None:
        try:
            checkpoint.save(self._folder, state)
            self.carry = state.pending.carry if state.pending else ""
        finally:
            self._write(self._output)
        self._saved_at = state.tally.taken

    def _write(self, path: Path) -> None:
        if self._state().tally.matrix.chunk_count:
            legacy = self._output.suffix.lower() == ".dat"
            self._result().save(path, self._options.output_format or ("dat" if legacy else "gguf"))

    def _or_elsewhere(self, save: Callable[[], None]) -> None:
        """The last chance: another disk may have room."""
        try:
            save()
        except OutputError as error:
            if not self._state().tally.matrix.chunk_count:
                raise
            for parent in (tempfile.gettempdir(), Path.home()):
                try:
                    folder = Path(tempfile.mkdtemp(prefix="imatrix-rescued-", dir=parent))
                    try:
                        self._write(folder / self._output.name)
                    except OutputError:
                        folder.rmdir()
                        continue
                except OSError:
                    continue
                raise OutputError(
                    f"{error} The result is safe in {folder / self._output.name}."
                ) from error
            raise


def _passed(before: int, now: int, every: int) -> bool:
    return bool(every) and now // every > before // every
