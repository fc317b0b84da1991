"""The activations of several versions of a model, which go through its windows side by side."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.messages import Copy, Effect, Trial
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import Chunk


@dataclasses.dataclass
class Stream:
    """What all the chunks of a pass carry to one node, in one version of the model."""

    checkpoint: Checkpoint
    name: str
    node: int
    file: Path | None  # None before the first node.

    def trial(self, stop: int, copies: Mapping[str, Copy] | None = None) -> Trial:
        """Runs up to `stop` with these weights, and leaves the stream where it is."""
        return Trial(range(self.node, stop), self.file, copies or {})

    def advance(self, trial: Trial, cut: int | None = None) -> Trial:
        """The stream is at `cut`, by default the trial's end, once the trial has run."""
        self.node = trial.nodes.stop if cut is None else cut
        self.file = self.checkpoint.new_file("carry")
        self.checkpoint.state.files[self.name] = self.file.name
        return trial._replace(target=self.file, cut=cut)

    def end(self) -> None:
        self.checkpoint.state.files.pop(self.name, None)


@dataclasses.dataclass(frozen=True)
class Visit:
    """A pass's turn at a window, through which the original model has just taken it."""

    session: Session
    checkpoint: Checkpoint
    window: range
    chunks: Sequence[Chunk]
    source: Path | None  # What the chunks carried in, in the original model.
    target: Path  # And out.

    def stream(self, name: str = "original") -> Stream:
        """At the window's start. One that has not been advanced yet is still the original."""
        saved = self.checkpoint.state.files.get(name)
        file = self.checkpoint.folder / saved if saved else self.source
        return Stream(self.checkpoint, name, self.window.start, file)

    def run(self, *trials: Trial) -> list[list[Effect]]:
        """For each chunk, each trial's effect."""
        return self.session.replay(self.chunks, self.window, trials)
