"""One run over a text, from the first refusal to the last save."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

from imatrix import interrupts
from imatrix.errors import OptionError
from imatrix.formats import file_kinds
from imatrix.formats.imatrices import load
from imatrix.formats.model import ModelHeader, read_model
from imatrix.formats.shards import COMPLETE
from imatrix.matrix import Imatrix
from imatrix.options.catalog import accepted, documented
from imatrix.options.collect import CollectOptions
from imatrix.options.keywords import CollectKeywords
from imatrix.options.run import ENDLESS
from imatrix.options.values import FilePath, as_paths
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.drivers import Stage, drive, non_finite
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import Chunk, ChunkStats
from imatrix.progress import Progress
from imatrix.stages.collect import advice, convergence, earlier
from imatrix.stages.collect.result import added_to, assemble, detached
from imatrix.stages.collect.saver import Saver
from imatrix.store.keys import Key
from imatrix.store.outputs import claiming, spare_inputs
from imatrix.text.chunks import Corpus
from imatrix.workers.cluster import Cluster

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
    is saved there as it grows, and the same call goes on with a run that was cut short.
    """
    asked = CollectOptions.of(accepted(options, "collect"))
    with claiming_output(asked):
        corpus = Corpus(as_paths(*paths, files or ()), texts, asked.text)
        return Collecting(read_model(model, asked.progress), corpus, asked).execute()


def claiming_output(options: CollectOptions) -> contextlib.AbstractContextManager[None]:
    """It comes before any download."""
    if options.output is not None:
        return claiming(options.output, file_kinds.IMATRIX)
    if options.resume:
        raise OptionError("resume needs an output to work with.")
    return contextlib.nullcontext()


def model_for(header: ModelHeader, options: CollectOptions) -> ModelSpec:
    head = options.process_output
    logits = options.ppl
    return ModelSpec(header, options, head=head, logits=logits, draft=options.model_draft)


def open_model(session: Session, model: ModelSpec) -> None:
    model.advise()
    session.open(model)
    if model.setup.logits and not session.survey.predicts:
        raise OptionError(
            f"{model.paths[0]} does not predict the next token, so it has no perplexity; "
            "leave out --ppl."
        )


def launcher_for(model: ModelSpec, options: CollectOptions) -> Cluster | None:
    return None if options.ray is None else Cluster(model.headers, options)


@dataclasses.dataclass
class _Notes:
    shards: str = ""  # What all shards of a run have in common.


class Collecting(Stage):
    def __init__(
        self,
        header: ModelHeader,
        corpus: Corpus,
        options: CollectOptions,
        begun: ChunkStats | None = None,
    ) -> None:
        """`begun` has the sums of the first chunks, the head's included, from another stage."""
        super().__init__(Progress(options.progress, "Collecting"))
        needs_each_chunk = options.ppl or options.until_converged or options.shard
        self._begun = begun if options.process_output and not needs_each_chunk else None
        self._options = options
        self._corpus = corpus
        self._model = model_for(header, options)
        self._earlier: Imatrix | None = None
        self._saver: Saver | None = None
        self.stopped: str | None = None
        self.result: Imatrix | None = None  # Of the finished chunks, even after an interruption.

    @functools.cached_property
    def key(self) -> Key:
        key = self._model.key(METHOD, self._corpus)
        return key.extended({"imatrix to add to": earlier.digests_of(self._options)})

    def execute(self) -> Imatrix:
        options = self._options
        model = self._model
        if options.output is not None:
            spare_inputs(options.output, [*model.paths, *self._corpus.paths])
        with Checkpoint.of(options.output, self.key, model.headers, options.resume) as checkpoint:
            self._take_up(checkpoint)
            with Session(options, self._state.settings, launcher_for(model, options)) as session:
                self._session = session
                open_model(session, model)
                chunks = self._remaining(session.select(self._corpus))
                if self.result:
                    log.info("%s is finished already.", options.output)
                    return self.result
                session.load()
                self._run(chunks)
        assert self.result is not None
        self._corpus.tell_losses()
        advice.warn(self.result, self._state.total, options)
        return self.result

    def _take_up(self, checkpoint: Checkpoint) -> None:
        """All that can be done, or refused, without the engine."""
        options = self._options
        self._checkpoint = checkpoint
        self._state = checkpoint.state
        self._notes = checkpoint.notes(_Notes)
        if not checkpoint.saved:
            earlier.refuse_counting_twice(options, self._corpus.names)
        if options.shard and not self._notes.shards:
            self._notes.shards = _shared_by_shards(self.key, self._corpus)
        if name := self._state.files.get("earlier"):
            self._earlier = load(checkpoint.folder / name)
        elif options.in_file:
            self._earlier = earlier.in_files(options, self._model)

    def _remaining(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Those after the ones that a checkpoint or the output holds. Sets `result` if none."""
        options = self._options
        state = self._state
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
            return self._after_those_begun(chunks)
        done = earlier.progress_of(found, self._model.size)
        run = found.metadata["run"]
        chunks, ahead = itertools.tee(chunks)
        if not earlier.skip(ahead, done):
            return chunks
        tolerance = options.until_converged
        converged = run["stopped"] == "converged" and tolerance and run["error"] <= tolerance
        following = [] if converged else list(itertools.islice(ahead, 1))
        if not following and run["stopped"] in COMPLETE:
            self.result = found
            self.stopped = run["stopped"]
        else:
            log.info("Resuming after the %d chunks of %s.", done.taken, options.output)
            self._earlier = found
            state.total = done
            self._session.builds += found.metadata["settings"]["chosen"].get("builds", ())
        return itertools.chain(following, ahead)

    def _after_those_begun(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        if not self._begun:
            return chunks
        chunks, ahead = itertools.tee(chunks)
        if not earlier.skip(ahead, self._begun):
            return chunks
        self._state.total = copy.deepcopy(self._begun)
        return ahead

    def _run(self, chunks: Iterator[Chunk]) -> None:
        options = self._options
        session = self._session
        total = self._state.total
        if total.matrix and total.matrix.keys() != set(session.graph.owners.values()):
            raise self._checkpoint.refusal("an engine that multiplies by other weights")
        if options.output is not None:
            names = [*session.graph.owners, *session.neutral]
            self._saver = Saver(options, self._checkpoint, self._earlier, self._snapshot, names)
        self._taken_before = total.taken
        try:
            with self.bar:
                self.advance(0)
                drive(session, self._checkpoint, self, chunks)
            if not total.good:
                raise non_finite(self._model, total.left_out)
            self.stopped = "limit" if total.taken == len(options.chunk_numbers()) else "end"
            if self.has_enough():
                self.stopped = "converged"
        except KeyboardInterrupt:
            self.stopped = "signal"
            raise
        finally:
            interrupts.uninterrupted(self._wind_up)  # Before anything else can go wrong.

    def advance(self, tokens: int) -> None:
        available = self._corpus.estimate_chunks()
        if available or self._options.chunks:
            expected = len(self._options.chunk_numbers(available or ENDLESS))
            self.bar.total = max(expected - self._taken_before, 0) * self._model.size
        self.bar.advance(tokens)

    def next_stop(self, position: int) -> int | None:
        stops = []
        if self._options.until_converged:
            stops.append(convergence.next_check(position, self._in_strides()))
        if every := self._options.save_frequency:
            stops.append((position // every + 1) * every)
        return min(stops, default=None)

    def state_changed(self) -> None:
        if self._options.progress and not self._state.pending:
            self.bar.show(advice.status(self._state.total))
        if self._saver:
            self._saver.if_due()

    def has_enough(self) -> bool:
        tolerance = self._options.until_converged
        total = self._state.total
        return bool(tolerance and convergence.reached(total, tolerance, self._in_strides()))

    def _in_strides(self) -> bool:
        """Whether many chunks are finished together, in a pass or in a device's task."""
        return self._session.setup.streaming or bool(self._session.graph.task_chunks)

    def _snapshot(self) -> Imatrix:
        total = self._state.total
        mark = self._checkpoint.key.without_text().digest()
        run = {"identity": mark, "taken": total.taken, "digest": total.digest}
        notes: dict[str, Any] = {
            "settings": {**self._model.choices(), "chosen": self._state.settings},
            "run": {"stopped": self.stopped, "device_bytes": self._session.device_bytes, **run},
        }
        if shard := self._options.shard:
            notes["shard"] = {"index": shard[0], "count": shard[1], "run": self._notes.shards}
        taken = self._options.chunk_numbers()[: total.taken]
        notes["sources"] = self._corpus.records(n for n in taken if n not in total.left_out)
        names = list(dict.fromkeys(source["name"] for source in notes["sources"]))
        result = assemble(self._model, total, self._session.graph.owners, names, notes)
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
