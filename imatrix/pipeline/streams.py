"""The activations of several versions of a model, which go through its windows side by side."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.messages import Copy, Effect, Site, Trial, Watch
from imatrix.pipeline.scratch import Scratch
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import Chunk, ChunkStats


class NotFinite(Exception):
    """The original model fails on these chunks, so the pass must start again without them."""

    def __init__(self, left_out: dict[int, str]) -> None:
        self.left_out = left_out


@dataclasses.dataclass
class Visit:
    """A pass's turn at a window."""

    session: Session
    checkpoint: Checkpoint
    scratch: Scratch
    window: range
    chunks: Sequence[Chunk]
    source: Path | None  # What the chunks carry in, in the original model.
    target: Path  # And out.
    #: Gives the next turn, for the original to go ahead. None at the end, and on a device.
    following: "Callable[[], Visit | None]"

    def run_original(
        self, watched: Mapping[int, Watch], *others: Trial
    ) -> tuple[ChunkStats, list[list[Effect]]]:
        """It comes first. Gives the window's sums, and each other trial's effect on each chunk."""
        target = self.target if self.window.stop < self.session.graph.nodes else None
        original = Trial(self.window, self.source, target=target, watched=watched, summed=True)
        stats = ChunkStats()
        effects = []
        for replayed in self.session.replay(self.chunks, self.window, [original, *others]):
            stats.add(replayed.stats)
            effects += replayed.effects
        if stats.left_out:
            raise NotFinite(stats.left_out)
        return stats, [list(each) for each in zip(*effects, strict=True)][1:]

    def run(self, trial: Trial) -> None:
        for _ in self.session.replay(self.chunks, self.window, [trial]):
            pass

    def stream(self, name: str) -> "Stream":
        """At the window's start. One that has not been advanced yet is still the original."""
        saved = self.checkpoint.state.files.get(name)
        file = self.checkpoint.folder / saved if saved else self.source
        return Stream(self, name, self.window.start, file)

    def file(self, role: str, nbytes: int) -> Path:
        """For so many bytes of each chunk, until the role is asked for again."""
        return self.scratch.file(role, nbytes * len(self.chunks))


@dataclasses.dataclass
class Stream:
    """What all the chunks of a pass carry to one node, in one version of the model."""

    visit: Visit
    name: str
    node: int
    file: Path | None  # None before the first node.
    stops: int = 0

    def trial(self, stop: int, copies: Mapping[str, Copy]) -> Trial:
        """Runs up to `stop` with these weights, and leaves the stream where it is."""
        return Trial(range(self.node, stop), self.file, copies)

    def stop_at(self, site: Site, trial: Trial) -> Trial:
        """The stream is at the site once the trial has run."""
        self.stops += 1
        self.node = site.node
        self.file = self.visit.file(f"{self.name} {self.stops % 2}", site.carried)
        return trial._replace(target=self.file, cut=site.node)

    def leave(self, copies: Mapping[str, Copy]) -> Trial:
        """Takes it to the next window."""
        checkpoint = self.visit.checkpoint
        target = checkpoint.new_file("carry")
        checkpoint.state.files[self.name] = target.name
        return self.trial(self.visit.window.stop, copies)._replace(target=target)

    def end(self) -> None:
        self.visit.checkpoint.state.files.pop(self.name, None)
