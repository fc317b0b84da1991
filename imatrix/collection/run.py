"""One run over a text, from the first refusal to the last save."""

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from imatrix.analysis.coverage import coverage
from imatrix.collection import checkpoint, convergence, identity, streaming
from imatrix.collection.checkpoint import Checkpoint
from imatrix.collection.crew import Crew
from imatrix.collection.ledger import Ledger, detached
from imatrix.collection.options import FilePath, Options, as_paths
from imatrix.collection.saving import Saver
from imatrix.collection.setup import Subject
from imatrix.collection.streaming import Pending
from imatrix.collection.tally import Chunk, Tally, numbered
from imatrix.corpus.chunks import Corpus
from imatrix.errors import FormatError, ImatrixError, MismatchError, TextError
from imatrix.formats.imatrices import load
from imatrix.formats.merging import merge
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


def select(corpus: Corpus, crew: Crew) -> Iterator[Chunk]:
    """The chunks of a run: --from-chunk applies first, then --chunks, then --shard."""
    options = crew.options
    index, count = options.shard or (1, 1)
    stop = options.chunks and options.from_chunk + options.chunks
    text = corpus.chunks(crew.tokenizer, crew.subject.size, framed=crew.survey.encoder)
    chunks = numbered(
        itertools.islice(enumerate(text), options.from_chunk + index - 1, stop, count)
    )
    if (first := next(chunks, None)) is None:
        culprit = "--shard and --from-chunk leave" if options.shard else "--from-chunk leaves"
        raise TextError(
            f"{culprit} none of the {corpus.estimate_chunks()} chunks of "
            f"{', '.join(corpus.names)}; lower that, or give more text."
        )
    return itertools.chain([first], chunks)


class Run:
    def __init__(
        self, model: FilePath, files: list[FilePath], texts: Iterable[Any] | None, options: Options
    ) -> None:
        self._options = options
        if options.output is not None:
            check_writable(options.output)
        self._corpus = Corpus(files, texts, options.text)
        self._subject = Subject(model, options)
        self._folder = None if options.output is None else checkpoint.folder_for(options.output)
        if options.output is not None:
            check_writable(options.output, [*self._subject.paths, *self._corpus.paths])
        self._earlier = self._load_in_files()
        self._identity = identity.identify(self._subject, self._corpus, options)
        self._resumed = self._find_checkpoint()
        self._ledger = Ledger(self._subject, self._resumed and self._resumed.tally)
        self._pending = self._resumed and self._resumed.pending
        self.stopped: str | None = None
        self.result: Imatrix | None = None  # Of the finished chunks, even after an interruption.

    def execute(self) -> Imatrix:
        with contextlib.ExitStack() as stack:
            stack.callback(self._ledger.close)
            self._crew = Crew(
                self._subject, self._options, self._resumed and self._resumed.settings
            )
            stack.callback(self._crew.close)
            chunks = select(self._corpus, self._crew)
            if not self._resumed and (chunks := self._unless_finished(chunks)) is None:
                assert self.result is not None
                return self.result
            self._skip_finished(chunks)
            self._crew.load()
            folder = self._folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            saver = self._folder and Saver(self._options, self._snapshot, self._state)
            try:
                self.stopped = self._consume(chunks, folder, saver)
            except BaseException as error:
                self._crew.close()
                self.stopped = "signal" if isinstance(error, KeyboardInterrupt) else "error"
                self._ledger.whole(self._wind_up, saver)
                raise
            self._crew.close()
            self._ledger.whole(self._wind_up, saver)
        assert self.result is not None
        self._advise(self.result)
        return self.result

    def _load_in_files(self) -> Imatrix | None:
        if not self._options.in_file:
            return None
        earlier = merge(self._options.in_file, union=True)
        for name, entry in earlier.items():
            columns, _, ne2, ne3 = self._subject.setup.shapes.get(name, (0, 0, 0, 0))
            if columns and entry.squares.size != columns * ne2 * ne3:
                raise MismatchError(f"--in-file is of another model: {name} has another size.")
        # Whatever else merging would refuse at the end, it refuses now.
        merge([earlier, Imatrix(earlier, metadata={"model": self._subject.header.identity()})])
        return earlier

    def _find_checkpoint(self) -> Checkpoint | None:
        if not self._folder or not checkpoint.exists(self._folder):
            return None
        if not self._options.resume:
            log.warning(
                "%s holds an unfinished run, which this one will replace; to go on with it, "
                "press Ctrl-C and add --resume.",
                self._folder,
            )
            return None
        found = checkpoint.load(self._folder)
        identity.require_same(found.identity, self._identity, self._folder)
        log.info("Resuming after %d chunks.", found.tally.taken)
        return found

    def _unless_finished(self, chunks: Iterator[Chunk]) -> Iterator[Chunk] | None:
        """None if resuming finds this very run complete in the output."""
        if not self._options.resume or self._options.output is None:
            return chunks
        try:
            found = load(self._options.output)
        except FormatError:
            return chunks
        run = found.metadata.get("run", {})
        same = run.get("identity") == identity.digest(self._identity)
        if not same or run.get("stopped") not in ("end", "limit", "converged"):
            return chunks
        taken = list(itertools.islice(chunks, run["taken"] + 1))
        more = len(taken) > run["taken"] and run["stopped"] != "converged"
        if more or taken[: run["taken"]][-1].digest != run["digest"]:
            return itertools.chain(taken, chunks)
        log.info("%s is finished already.", self._options.output)
        self.result, self.stopped = found, run["stopped"]
        return None

    def _skip_finished(self, chunks: Iterator[Chunk]) -> None:
        digest = ""
        for chunk in itertools.islice(chunks, self._ledger.tally.taken):
            digest = chunk.digest
        if self._folder and digest != self._ledger.tally.digest:
            raise identity.refusal(self._folder, "another text")

    def _consume(self, chunks: Iterator[Chunk], folder: Path, saver: Saver | None) -> str:
        tally, size = self._ledger.tally, self._subject.size
        if self._converged():
            return "converged"
        done_before = tally.taken
        with Progress(self._options.progress, "Collecting") as progress:

            def advance(chunks: float) -> None:
                total = self._expected_chunks()
                progress.total = total and max(total - done_before, 0) * size
                progress.advance(round(chunks * size))

            advance(0)
            flow = streaming.flow(self._crew, chunks, folder, advance, self._limit, self._pending)
            for step in flow:
                self._ledger.whole(self._note, step)
                if isinstance(step, Tally):
                    self._ledger.report(step)
                    if self._options.progress:
                        progress.show(self._status())
                    if self._converged():
                        return "converged"
                if saver:
                    self._ledger.whole(saver.if_due)
                needed = {
                    self._pending.carry if self._pending else "",
                    saver.carry if saver else "",
                }
                streaming.discard_carries(folder, needed)
        if not tally.matrix.chunk_count:
            raise self._ledger.non_finite("every chunk")
        limited = self._options.chunks and tally.taken == self._expected_chunks(text=False)
        return "limit" if limited else "end"

    def _note(self, step: Pending | Tally) -> None:
        self._pending = step if isinstance(step, Pending) else None
        if isinstance(step, Tally):
            self._ledger.tally.add(step)

    def _limit(self, position: int) -> int | None:
        ends = []
        if self._options.until_converged:
            ends.append(convergence.next_check(position, self._crew.setup.streaming))
        if every := self._options.save_frequency:
            ends.append((position // every + 1) * every)
        return min(ends, default=None)

    def _converged(self) -> bool:
        tally, tolerance = self._ledger.tally, self._options.until_converged
        due = convergence.next_check(max(tally.taken - 1, 0), self._crew.setup.streaming)
        if not tolerance or tally.taken != due:
            return False
        error, experts = convergence.error(tally), coverage(tally.matrix)
        return error is not None and error <= tolerance and (not experts or experts.covered)

    def _expected_chunks(self, text: bool = True) -> int | None:
        options = self._options
        available = self._corpus.estimate_chunks() if text else None
        bounds = [options.chunks, available and max(available - options.from_chunk, 1)]
        index, count = options.shard or (1, 1)
        total = min(filter(None, bounds), default=None)
        return total and len(range(index - 1, total, count))

    def _status(self) -> str:
        error, experts = convergence.error(self._ledger.tally), coverage(self._ledger.tally.matrix)
        parts = [error is not None and f"error {error:.1%}", experts and experts.summary()]
        return ", ".join(part for part in parts if part)

    def _state(self) -> Checkpoint:
        return Checkpoint(self._identity, self._crew.settings, self._ledger.tally, self._pending)

    def _snapshot(self) -> Imatrix:
        tally, options = self._ledger.tally, self._options
        notes: dict[str, Any] = {
            "settings": {**self._identity["options"], "chosen": self._crew.settings},
            "run": {
                "stopped": self.stopped,
                "identity": identity.digest(self._identity),
                "taken": tally.taken,
                "digest": tally.digest,
            },
        }
        if options.shard:
            run = identity.digest(self._identity, "shard", "matmul", "ppl")
            notes["shard"] = {"index": options.shard[0], "count": options.shard[1], "run": run}
        result = self._ledger.result(self._crew.graph.owners, self._corpus.names, notes)
        if self._earlier:
            run_notes = result.metadata["run"]
            result = merge([self._earlier, result], union=True)
            result.metadata["run"] = run_notes
        return result

    def _wind_up(self, saver: Saver | None) -> None:
        chunks = self._ledger.tally.matrix.chunk_count
        if chunks:
            self.result = detached(self._snapshot())
        if saver and self.stopped not in ("signal", "error"):
            saver.finished()
        elif saver and (chunks or self._pending):
            try:
                saver.stopped()
            except ImatrixError as error:  # What stopped the run is the news.
                log.warning("%s", error)
            else:
                where = f"{chunks} chunks are saved in {self._options.output}; " if chunks else ""
                log.warning("%s--resume goes on from here.", where)
        elif self._folder and not checkpoint.exists(self._folder):
            checkpoint.remove(self._folder)

    def _advise(self, result: Imatrix) -> None:
        blind = [name for name, e in result.items() if e.counts.any() and not e.squares.any()]
        if blind:
            log.warning(
                "Every activation was zero at %d weights, such as %s; the model or the engine's "
                "backend is faulty.",
                *(len(blind), blind[0]),
            )
        experts = coverage(result)
        if experts and not experts.covered:
            log.warning("Only %s; add more text, or more varied text.", experts.summary())
        error, tolerance = result.metadata["run"]["error"], self._options.until_converged
        if tolerance and self.stopped != "converged" and error and error > tolerance:
            done = self._ledger.tally.matrix.chunk_count
            more = convergence.chunks_needed(done, error, tolerance) - done
            log.warning(
                "The text ended at an error of %.1f%%; reaching %.2g%% takes about %d more chunks "
                "(%s tokens).",
                *(100 * error, 100 * tolerance, more, f"{more * self._subject.size:,}"),
            )
