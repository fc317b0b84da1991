"""A refined model as it grows, in its checkpoint's folder, as the files "part N"."""

import dataclasses
import shutil
from collections.abc import Iterable, Mapping

from imatrix.encode.jobs import Conversion, Reasons, Written
from imatrix.encode.targets import Target
from imatrix.encode.writer import Writer
from imatrix.formats.model import ModelHeader
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.messages import Copy
from imatrix.store.outputs import on_disk, replacing_together


@dataclasses.dataclass
class _Notes:
    outcomes: dict[str, Reasons] = dataclasses.field(default_factory=dict)


class GrowingModel:
    def __init__(self, source: ModelHeader, target: Target, checkpoint: Checkpoint) -> None:
        self._source = source
        self.target = target
        self.checkpoint = checkpoint
        self.converted = {choice.name for choice in target.tensors if choice.converted}
        self._in_blocks = {c.name for c in target.tensors if c.converted and c.block_size > 1}
        #: Of the tensors that are encoded.
        self.outcomes = checkpoint.notes(_Notes).outcomes
        self.conversions: dict[str, Conversion] = {}

    @property
    def encoded_bytes(self) -> int:
        """Of the source."""
        return sum(self._source.tensors[name].nbytes for name in self.outcomes)

    @property
    def left_out(self) -> dict[int, str]:
        state = self.checkpoint.state
        return (state.pending.stats if state.pending else state.total).left_out

    def start_afresh(self) -> None:
        self.outcomes.clear()
        roles = (f"part {index}" for index in range(len(self.target.paths)))
        self.checkpoint.state.files = {r: self.checkpoint.new_file("part").name for r in roles}
        self.checkpoint.state.pending = None

    def lay_out(self, writer: Writer, keys: Mapping[str, bytes | int]) -> None:
        folder = self.checkpoint.folder
        files = self.checkpoint.state.files
        self._parts = [folder / files[f"part {index}"] for index in range(len(self.target.paths))]
        with on_disk(folder):
            writer.lay_out([dataclasses.replace(self.target, paths=self._parts, keys=keys)])
        job = writer.job([choice.name for choice in self.target.tensors], {})
        self.conversions = {each.source.name: each for each in job.conversions}
        self._names = {each.places[0]: name for name, each in self.conversions.items()}

    def unfinished(self, names: Iterable[str]) -> list[str]:
        """Those of them that are to be converted, and are not yet."""
        return [name for name in names if name in self.converted and name not in self.outcomes]

    def copies(self, names: Iterable[str]) -> dict[str, Copy]:
        """Those of them that are quantized by now."""
        done = (name for name in names if name in self._in_blocks and name in self.outcomes)
        conversions = {name: self.conversions[name] for name in done}
        return {name: Copy(*each.places[0], each.type) for name, each in conversions.items()}

    def take(self, written: Written) -> None:
        """Notes those that are its own."""
        for spot, reasons in written.items():
            if spot in self._names:
                self.outcomes[self._names[spot]] = reasons

    def save(self) -> None:
        """With checksums of each part's header, and of the tensors that are encoded."""
        spots = {name: each.places[0] for name, each in self.conversions.items()}
        for part in self._parts:
            tensors = [c for c in self.target.tensors if spots[c.name][0] == part]
            header = 0, min((spots[c.name][1] for c in tensors), default=0)
            done = [(spots[c.name][1], c.nbytes) for c in tensors if c.name in self.outcomes]
            self.checkpoint.state.spans[part.name] = [header, *done]
        self.checkpoint.save()

    def publish(self) -> None:
        """The checkpoint stays whole until the output is safe."""
        self._source.require_unchanged()
        with replacing_together([self.target.paths]) as [files]:
            for part, file in zip(self._parts, files, strict=True):
                file.unlink()
                try:
                    file.hardlink_to(part)
                except OSError:  # Not every file system has links.
                    shutil.copyfile(part, file)
        self.checkpoint.remove()
