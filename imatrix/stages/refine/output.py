"""The refined model as it grows, in the checkpoint's folder, as its files "part N"."""

import dataclasses
import shutil
import time
from collections.abc import Mapping, Sequence

import numpy as np

from imatrix.encode.jobs import Job, Outcomes, Rounding
from imatrix.encode.targets import Target
from imatrix.encode.tensor_types import at_the_ends
from imatrix.encode.writer import Writer, importances_of
from imatrix.formats.model import ModelHeader
from imatrix.matrix import Entry
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.messages import Copy
from imatrix.store.outputs import on_disk, replacing_together


@dataclasses.dataclass
class _Notes:
    outcomes: Outcomes = dataclasses.field(default_factory=dict)


class GrowingModel:
    def __init__(
        self, source: ModelHeader, target: Target, writer: Writer, checkpoint: Checkpoint
    ) -> None:
        self._source = source
        self._target = target
        self._writer = writer
        self._checkpoint = checkpoint
        #: Of the tensors that are encoded.
        self.outcomes = checkpoint.notes(_Notes).outcomes
        self.encoding_seconds = 0.0

    @property
    def encoded_bytes(self) -> int:
        """Of the source."""
        return sum(self._source.tensors[name].nbytes for name in self.outcomes)

    def start_afresh(self) -> None:
        self.outcomes.clear()
        roles = (f"part {index}" for index in range(len(self._target.paths)))
        self._checkpoint.state.files = {r: self._checkpoint.new_file("part").name for r in roles}

    def lay_out(self, keys: Mapping[str, bytes | int]) -> None:
        folder = self._checkpoint.folder
        files = self._checkpoint.state.files
        self._parts = [folder / files[f"part {index}"] for index in range(len(self._target.paths))]
        with on_disk(folder):
            self._writer.lay_out([dataclasses.replace(self._target, paths=self._parts, keys=keys)])
        conversions = self._writer.job([c.name for c in self._target.tensors], {}).conversions
        #: Where each tensor is, or will be.
        self.places = {c.source.name: Copy(*c.places[0], c.type) for c in conversions}

    def write(self, names: Sequence[str], entry: Entry, rounding: Rounding) -> None:
        """Tensors with one input. Where rounding fails, the entry guides the standard encoding."""
        self._write([self._job(names, entry, rounding)])

    def write_standard(self, names: Sequence[str]) -> None:
        self._write([self._job([name]) for name in names])

    def save(self) -> None:
        """With checksums of each part's header, and of the tensors that are encoded."""
        for part in self._parts:
            tensors = [c for c in self._target.tensors if self.places[c.name].path == part]
            header = 0, min((self.places[c.name].offset for c in tensors), default=0)
            done = [
                (self.places[c.name].offset, c.nbytes) for c in tensors if c.name in self.outcomes
            ]
            self._checkpoint.state.spans[part.name] = [header, *done]
        self._checkpoint.save()

    def publish(self) -> None:
        """The checkpoint stays whole until the output is safe."""
        self._source.require_unchanged()
        with replacing_together([self._target.paths]) as [files]:
            for part, file in zip(self._parts, files, strict=True):
                file.unlink()
                try:
                    file.hardlink_to(part)
                except OSError:  # Not every file system has links.
                    shutil.copyfile(part, file)
        self._checkpoint.remove()

    def _job(
        self, names: Sequence[str], entry: Entry | None = None, rounding: Rounding | None = None
    ) -> Job:
        first = self._source.tensors[names[0]]
        shape = first.matrices, first.shape[0]
        values = importances_of(entry, shape[1]) if entry else np.ones(shape, np.float32)
        return self._writer.job(names, {n: values for n in names if not at_the_ends(n)}, rounding)

    def _write(self, jobs: Sequence[Job]) -> None:
        started = time.monotonic()
        self.outcomes.update(self._writer.write(jobs))
        self.encoding_seconds += time.monotonic() - started
