"""One run over a text, from the first refusal to the last save."""

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from imatrix.collection import advice, checkpoint, convergence, identity, resuming, streaming
from imatrix.collection.crew import Crew
from imatrix.collection.ledger import Ledger, detached
from imatrix.collection.options import FilePath, Options, as_paths
from imatrix.collection.saving import Saver
from imatrix.collection.selection import how_many, select
from imatrix.collection.setup import Subject
from imatrix.collection.streaming import Pending
from imatrix.collection.tally import Chunk, Tally
from imatrix.corpus.chunks import Corpus
from imatrix.errors import MismatchError
from imatrix.formats.merging import merge, model_difference
from imatrix.formats.writing import check_writable
from imatrix.matrix import Imatrix
from imatrix.progress import Progress

log = logging.getLogger(__name__)


def collect(
    model: FilePath,
    *files: FilePath | list[FilePath],
    texts: Iterable[Any] | None = None,
    **options: Any,
) -> Imatrix:
    """Runs `model` over `files` and `texts`, or with neither over the built-in corpus.

    Options are those of `imatrix collect`, as keywords. With `output`, the result is saved there
    as it grows, and a run that was cut short can go on with `resume=True`.
    """
    return Run(model, as_paths(files), texts, Options.of(options)).execute()


class Run:
    def __init__(
        self, model: FilePath, files: list[FilePath], texts: Iterable[Any] | None, options: Options
    ) -> None:
        self._options, self._folder = options, None
        if options.output is not None:
            check_writable(options.output)  # Before a download.
            self._folder = checkpoint.folder_for(options.output)
        self._corpus = Corpus(files, texts, options.text)
        self._subject = Subject(model, options)
        if options.output is not None:
            check_writable(options.output, [*self._subject.paths, *self._corpus.paths])
        run = identity.identify(self._subject, self._corpus, options)
        self._state = resuming.starting_point(self._folder, run, options.resume)
        if options.in_file and self._state.earlier is None:
            self._state.earlier = _in_files(options, self._subject)
        self._ledger = Ledger(self._subject, self._state.tally)
        self.stopped: str | None = None
        self.result: Imatrix | None = None  # Of the finished chunks, even after an interruption.

    def execute(self) -> Imatrix:
        options, state = self._options, self._state
        with contextlib.ExitStack() as stack:
            stack.callback(self._ledger.close)
            self._crew = Crew(self._subject, options, state.settings)
            stack.callback(self._crew.close)
            chunks = select(self._corpus, self._crew)
            if self._folder and state.settings:
                resuming.skip_finished(chunks, state.tally, self._folder)
            elif options.resume and options.output is not None:
                chunks, ahead = itertools.tee(chunks)
                self.result = resuming.finished_output(options.output, state.identity, ahead)
                del ahead  # Else it would keep every later chunk.
                if self.result:
                    log.info("%s is finished already.", options.output)
                    self.stopped = self.result.metadata["run"]["stopped"]
                    return self.result
            self._crew.load()
            state.settings = self._crew.settings
            folder = self._folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            names = [*self._crew.graph.owners, *self._crew.neutral]
            saver = Saver(options, state, self._snapshot, names) if self._folder else None
            try:
                self.stopped = self._consume(chunks, folder, saver)
            except KeyboardInterrupt:
                self.stopped = "signal"
                raise
            finally:
                self._crew.close()
                self._ledger.whole(self._wind_up, saver)
        advice.warn(state.tally, options.until_converged, self._subject.size)
        assert self.result is not None
        return self.result

    def _consume(self, chunks: Iterator[Chunk], folder: Path, saver: Saver | None) -> str:
        options, state, size = self._options, self._state, self._subject.size
        tally, done_before = state.tally, state.tally.taken
        with Progress(options.progress, "Collecting") as progress:

            def advance(done: float) -> None:
                total = how_many(options, self._corpus.estimate_chunks())
                progress.total = total and max(total - done_before, 0) * size
                progress.advance(round(done * size))

            advance(0)
            flow = streaming.flow(self._crew, chunks, folder, advance, self._limit, state.pending)
            while not self._converged():
                if (step := next(flow, None)) is None:
                    if not tally.matrix.chunk_count:
                        raise self._ledger.non_finite("every chunk")
                    return "limit" if tally.taken == how_many(options) else "end"
                self._ledger.whole(self._note, step)
                if isinstance(step, Tally):
                    self._ledger.report(step, options.shard[1] if options.shard else 1)
                    if options.progress:
                        progress.show(advice.status(tally))
                if saver:
                    self._ledger.whole(saver.if_due)
                needed = state.pending, saver.pending if saver else None
                streaming.discard_carries(folder, {each.carry for each in needed if each})
        return "converged"

    def _note(self, step: Pending | Tally) -> None:
        self._state.pending = step if isinstance(step, Pending) else None
        if isinstance(step, Tally):
            self._state.tally.add(step)
            step.matrix = Imatrix()  # Now, since generators hold on to a step until the next.

    def _limit(self, position: int) -> int | None:
        """The next position at which the total must be looked at."""
        ends = []
        if self._options.until_converged:
            ends.append(convergence.next_check(position, self._crew.setup.streaming))
        if every := self._options.save_frequency:
            ends.append((position // every + 1) * every)
        return min(ends, default=None)

    def _converged(self) -> bool:
        tolerance, streams = self._options.until_converged, self._crew.setup.streaming
        return bool(tolerance and convergence.reached(self._state.tally, tolerance, streams))

    def _snapshot(self) -> Imatrix:
        state, shard = self._state, self._options.shard
        notes: dict[str, Any] = {
            "settings": {**state.identity["options"], "chosen": state.settings},
            "run": {
                "stopped": self.stopped,
                "identity": identity.digest(state.identity),
                "taken": state.tally.taken,
                "digest": state.tally.digest,
            },
        }
        if shard:
            run = identity.digest(state.identity, "shard", "matmul", "ppl")
            notes["shard"] = {"index": shard[0], "count": shard[1], "run": run}
        result = self._ledger.result(self._crew.graph.owners, self._corpus.names, notes)
        if state.earlier is None:
            return result
        merged = merge([state.earlier, result], union=True)
        merged.metadata["run"] = result.metadata["run"]
        return merged

    def _wind_up(self, saver: Saver | None) -> None:
        if self._state.tally.matrix.chunk_count:
            self.result = detached(self._snapshot())
        if saver and self.stopped in resuming.COMPLETE:
            saver.finished()
        elif saver:
            saver.cut_short()


def _in_files(options: Options, subject: Subject) -> Imatrix:
    """Their sum. Whatever merging it with the result would refuse at the end is refused now."""
    earlier = merge(options.in_file, union=True)
    for name, entry in earlier.items():
        columns, _, ne2, ne3 = subject.setup.shapes.get(name, (0, 0, 0, 0))
        if columns and entry.squares.size != columns * ne2 * ne3:
            raise MismatchError(
                f"--in-file does not match {subject.paths[0]}: {name} has another size."
            )
    ours, theirs = subject.header.identity(), earlier.metadata.get("model", {})
    if difference := model_difference(theirs, ours, ["architecture"]):
        raise MismatchError(f"--in-file does not match {subject.paths[0]}: {difference}.")
    return earlier
