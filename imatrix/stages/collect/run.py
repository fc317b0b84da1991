"""One run over a text, from the first refusal to the last save."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

from imatrix import interrupts
from imatrix.errors import OptionError
from imatrix.formats import file_kinds
from imatrix.formats.imatrices import load
from imatrix.formats.model import read_model
from imatrix.formats.shards import COMPLETE
from imatrix.matrix import Imatrix
from imatrix.options.catalog import accepted, documented
from imatrix.options.keywords import CollectKeywords
from imatrix.options.run import RunOptions
from imatrix.options.values import FilePath, as_paths
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.drivers import Consumer, Loop, non_finite
from imatrix.pipeline.identity import choices, run_key
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.selection import how_many, select, sources_used
from imatrix.pipeline.session import ModelRunner
from imatrix.pipeline.stats import Chunk
from imatrix.progress import Progress
from imatrix.stages.collect import advice, convergence, earlier
from imatrix.stages.collect.result import added_to, assemble, detached
from imatrix.stages.collect.saver import Saver
from imatrix.store.keys import Key
from imatrix.store.outputs import claiming, spare_inputs
from imatrix.text.chunks import Corpus
from imatrix.text.rendering import SourceReport

log = logging.getLogger(__name__)

METHOD = "collect 1"


@documented("collect")
def collect(
    model: FilePath,
    *paths: FilePath | Sequence[FilePath],
    files: FilePath | Sequence[FilePath] | None = None,
    texts: Iterable[Any] | None = None,
    **options: Unpack[CollectKeywords],
) -> Imatrix:
    """Runs `model` over text, and returns its importance matrix.

    The text is that of the files in `paths` and `files`, and of `texts`, which holds strings,
    conversations or records. With none of them it is the built-in corpus. With `output`, the result
    is saved there as it grows, and a run that was cut short can go on with `resume=True`.
    """
    run = Collecting(RunOptions.of(accepted(options, "collect")))
    return run.execute(model, as_paths(*paths, files or ()), texts)


def collecting_key(model: ModelSpec, corpus: Corpus, options: RunOptions) -> Key:
    key = run_key(METHOD, model, corpus, options)
    return key.extended({"imatrix to add to": earlier.digests_of(options)})


class Collecting(Consumer):
    def __init__(self, options: RunOptions, corpus: Corpus | None = None) -> None:
        """A `corpus` takes the place of the text that `execute` is given."""
        self._options, self._given = options, corpus
        self._earlier: Imatrix | None = None
        self._saver: Saver | None = None
        self.stopped: str | None = None
        self.result: Imatrix | None = None  # Of the finished chunks, even after an interruption.

    def execute(
        self, model: FilePath, files: Sequence[FilePath], texts: Iterable[Any] | None = None
    ) -> Imatrix:
        options = self._options
        with contextlib.ExitStack() as stack:
            self._open(stack, model, files, texts)
            stack.enter_context(interrupts.deferred())
            self._runner = ModelRunner(self._model, options, self._state.settings)
            stack.callback(self._runner.close)
            chunks = self._remaining(select(self._corpus, self._runner))
            if self.result:
                log.info("%s is finished already.", options.output)
                return self.result
            self._runner.load()
            summed = self._state.total.matrix.keys()
            if summed and summed != set(self._runner.graph.owners.values()):
                difference = "an engine that multiplies by other weights"
                raise self._checkpoint.refusal(difference)
            self._state.settings = self._runner.settings
            if options.output is not None:
                names = [*self._runner.graph.owners, *self._runner.neutral]
                self._saver = Saver(options, self._checkpoint, self._earlier, self._snapshot, names)
            try:
                self.stopped = self._consume(chunks)
            except KeyboardInterrupt:
                self.stopped = "signal"
                raise
            finally:
                interrupts.uninterrupted(self._wind_up)  # Before anything else can go wrong.
        assert self.result is not None
        self._corpus.tell_losses()
        advice.warn(self.result, self._state.total, options)
        return self.result

    @property
    def reports(self) -> list[SourceReport]:
        """What has been read of each source."""
        return self._corpus.reports if hasattr(self, "_corpus") else []

    def _open(
        self,
        stack: contextlib.ExitStack,
        model: FilePath,
        files: Sequence[FilePath],
        texts: Iterable[Any] | None,
    ) -> None:
        """All that can be done, or refused, without the engine."""
        options, output = self._options, self._options.output
        if output is None and options.resume:
            raise OptionError("resume needs an output to work with.")
        if output is not None:
            stack.enter_context(claiming(output, file_kinds.IMATRIX))  # Before a download.
        self._corpus = self._given or Corpus(files, texts, options.text)
        self._model = ModelSpec(read_model(model, options.progress), options)
        if output is not None:
            spare_inputs(output, [*self._model.paths, *self._corpus.paths])
        key = collecting_key(self._model, self._corpus, options)
        opening = Checkpoint.of(output, key, self._model.headers, options.resume)
        self._checkpoint = stack.enter_context(opening)
        self._state = self._checkpoint.state
        if not self._checkpoint.saved:
            earlier.refuse_counting_twice(options, self._corpus.names)
        if options.shard:
            self._state.notes.setdefault("shards", _shared_by_shards(key, self._corpus))
        if name := self._state.files.get("earlier"):
            self._earlier = load(self._checkpoint.folder / name)
        elif options.in_file:
            self._earlier = earlier.in_files(options, self._model)

    def _remaining(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Those after the ones that a checkpoint or the output holds. Sets `result` if none."""
        options, state = self._options, self._state
        if self._checkpoint.saved:
            if not earlier.skip(chunks, state.total):
                raise self._checkpoint.refusal()
            log.info("Resuming after %d chunks.", state.total.taken)
            return chunks
        # An output that is its own --in-file must not get the same chunks twice unasked.
        keeps = earlier.adds_to_own_output(options) if options.resume is None else options.resume
        found = None
        if keeps and options.output:
            found = earlier.own_output(options.output, self._checkpoint.key, self._model)
        if not found:
            return chunks
        done, run = earlier.progress_of(found, self._model.size), found.metadata["run"]
        chunks, ahead = itertools.tee(chunks)
        if not earlier.skip(ahead, done):
            return chunks
        converged = run["stopped"] == "converged" and run["error"] <= (
            options.until_converged or -1
        )
        following = [] if converged else list(itertools.islice(ahead, 1))
        if not following and run["stopped"] in COMPLETE:
            self.result, self.stopped = found, run["stopped"]
        else:
            log.info("Resuming after the %d chunks of %s.", done.taken, options.output)
            self._earlier, state.total = found, done
            self._runner.builds += found.metadata["settings"]["chosen"].get("builds", ())
        return itertools.chain(following, ahead)

    def _consume(self, chunks: Iterator[Chunk]) -> str:
        options, total = self._options, self._state.total
        self._taken_before = total.taken
        with Progress(options.progress, "Collecting") as self._progress:
            self.advance(0)
            Loop(self._runner, self._checkpoint, self).run(chunks)
        if not total.good:
            raise non_finite(self._model, total.left_out)
        if self.has_enough():
            return "converged"
        return "limit" if total.taken == how_many(options) else "end"

    def advance(self, chunks: float) -> None:
        expected, size = how_many(self._options, self._corpus.estimate_chunks()), self._model.size
        self._progress.total = expected and max(expected - self._taken_before, 0) * size
        self._progress.advance(round(chunks * size))

    def next_stop(self, position: int) -> int | None:
        stops = []
        if self._options.until_converged:
            stops.append(convergence.next_check(position, self._in_strides()))
        if every := self._options.save_frequency:
            stops.append((position // every + 1) * every)
        return min(stops, default=None)

    def state_changed(self) -> None:
        if self._options.progress and not self._state.pending:
            self._progress.show(advice.status(self._state.total))
        if self._saver:
            self._saver.if_due()

    def has_enough(self) -> bool:
        tolerance, total = self._options.until_converged, self._state.total
        return bool(tolerance and convergence.reached(total, tolerance, self._in_strides()))

    def _in_strides(self) -> bool:
        """Whether many chunks are finished together, in a pass or in a device's task."""
        return self._runner.setup.streaming or bool(self._runner.graph.task_chunks)

    def _snapshot(self) -> Imatrix:
        state, total = self._state, self._state.total
        mark = self._checkpoint.key.without_text().digest()
        run = {"identity": mark, "taken": total.taken, "digest": total.digest}
        notes: dict[str, Any] = {
            "settings": {**choices(self._model, self._options), "chosen": state.settings},
            "run": {"stopped": self.stopped, "device_bytes": self._runner.device_bytes, **run},
        }
        if shard := self._options.shard:
            notes["shard"] = {"index": shard[0], "count": shard[1], "run": state.notes["shards"]}
        notes["sources"] = sources_used(self._corpus, self._options, total.taken, total.left_out)
        names = list(dict.fromkeys(source["name"] for source in notes["sources"]))
        result = assemble(self._model, total, self._runner.graph.owners, names, notes)
        return result if self._earlier is None else added_to(self._earlier, result)

    def _wind_up(self) -> None:
        if self._state.total.good:
            self.result = detached(self._snapshot())
        if self._saver and self.stopped in COMPLETE:
            self._saver.finished()
        elif self._saver:
            self._saver.cut_short()


def _shared_by_shards(key: Key, corpus: Corpus) -> str:
    """Shards never compare their tokens, so piped text is read ahead for this digest."""
    free = "--shard", "--matmul", "--ppl", "--max-faulty", "edition"
    options = {name: value for name, value in key.options.items() if name not in free}
    text = {name: value for name, value in key.text.items() if name not in free}
    text["piped text"] = corpus.content_digest()
    return dataclasses.replace(key, options=options, text=text).digest()
