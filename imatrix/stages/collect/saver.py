"""Keeps a run's output and its checkpoint up to date, without slowing the run."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from imatrix.errors import ImatrixError, OutputError
from imatrix.formats.gguf_file import MAX_NAME_BYTES
from imatrix.formats.imatrices import format_of
from imatrix.matrix import Imatrix
from imatrix.options.collect import CollectOptions
from imatrix.pipeline.checkpoint import Checkpoint, SaveTimer
from imatrix.stages.collect.earlier import adds_to_own_output
from imatrix.store.outputs import beside, scratch_folder

log = logging.getLogger(__name__)


class Saver:
    def __init__(
        self,
        options: CollectOptions,
        checkpoint: Checkpoint,
        earlier: Imatrix | None,
        result: Callable[[], Imatrix],
        names: Iterable[str],
    ) -> None:
        """The result's entries will have these `names`."""
        assert options.output is not None
        self._options = options
        self._state = checkpoint.state
        self._result = result
        self._output = Path(options.output)
        self._format = format_of(options.output, options.output_format)
        self._checkpoint = checkpoint
        self._earlier = earlier
        # Started afresh, it would add its chunks to themselves.
        self._only_when_finished = adds_to_own_output(options)
        name = max(names, key=len)
        if self._format == "gguf" and len(name.encode()) > MAX_NAME_BYTES:
            raise OutputError(f"{name} is too long a name for a GGUF imatrix; write a .dat file.")
        self._saved_at = self._copied_at = self._state.total.taken
        self._saves = SaveTimer()

    def if_due(self) -> None:
        """A failure is only a warning: the sums are still here, and the next save may work."""
        options = self._options
        taken = self._state.total.taken
        try:
            if _passed(self._copied_at, taken, options.save_frequency):
                self._copied_at = taken
                self._write(beside(self._output, f".at_{taken}"))
            due = self._state.pending or _passed(self._saved_at, taken, options.output_frequency)
            if due and self._saves.is_due():
                with self._saves.saving():
                    self._save()
        except ImatrixError as error:
            log.warning("%s The run goes on, and will try again.", error)

    def cut_short(self) -> None:
        """Saves an unfinished run. What stopped it is the news, so a failure here only warns."""
        chunks = self._state.total.good
        if not (chunks or self._state.pending):
            return
        try:
            with self._rescuing():
                self._save()
        except ImatrixError as error:
            log.warning("%s", error)
        else:
            where = f"{self._output} holds the {chunks} finished chunks"
            if self._only_when_finished:
                where = f"{self._output} is as it was"
            elif not chunks:
                where = "The run is saved"
            log.warning("%s; the same command goes on from here.", where)

    def finished(self) -> None:
        with self._rescuing():
            try:
                self._write(self._output)
            except OutputError:
                with contextlib.suppress(OutputError):
                    self._save_state()
                raise
        self._checkpoint.remove()

    def _save(self) -> None:
        self._saved_at = self._state.total.taken
        try:
            self._save_state()
        finally:
            if not self._only_when_finished:
                self._write(self._output)

    def _save_state(self) -> None:
        if self._earlier is not None and "earlier" not in self._state.files:
            path = self._checkpoint.new_file("earlier")
            self._earlier.save(path)
            self._state.files["earlier"] = path.name
        self._checkpoint.save()

    def _write(self, path: Path) -> None:
        if self._state.total.good:
            self._result().save(path, self._format)

    @contextlib.contextmanager
    def _rescuing(self) -> Iterator[None]:
        """For the last save: if it fails, another disk may have room."""
        try:
            yield
        except OutputError as error:
            if not self._state.total.good:
                raise
            for parent in (scratch_folder(), Path.home()):
                with contextlib.suppress(OSError):
                    folder = Path(tempfile.mkdtemp(prefix="imatrix-rescued-", dir=parent))
                    try:
                        self._write(path := folder / self._output.name)
                    except OutputError:
                        folder.rmdir()
                    else:
                        raise OutputError(f"{error} The result is safe in {path}.") from error
            raise


def _passed(before: int, now: int, every: int) -> bool:
    return bool(every) and now // every > before // every
