"""Refining: each weight is encoded from its inputs in the model as quantized so far.

That model is a stream which follows the original through each window. It stops before each weight,
so that this is encoded before it is used.
"""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping

from imatrix.encode.jobs import fitted_at_once, fitting_bytes, slab_rows
from imatrix.encode.targets import Target
from imatrix.encode.writer import Writer
from imatrix.errors import EngineError, ModelError, OptionError, OutputError
from imatrix.formats import provenance
from imatrix.formats.model import ModelHeader, read_model
from imatrix.matrix import Entry, Imatrix
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.pipeline import memory
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.drivers import Stage, drive
from imatrix.pipeline.messages import Copy, Purpose, Site
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.observations import Observations
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import Chunk, ChunkStats
from imatrix.pipeline.streams import Stream, Visit
from imatrix.progress import Progress
from imatrix.stages.refine.fit import Fit
from imatrix.stages.refine.output import GrowingModel
from imatrix.store import migrations
from imatrix.store.keys import Key, as_flags
from imatrix.store.outputs import free_bytes
from imatrix.text.chunks import Corpus
from imatrix.units import byte_size

log = logging.getLogger(__name__)

METHOD = "refine 1"
#: The options of a recipe that refining cannot go with, and why.
NOT_WHEN_REFINING = {
    "include_weights": "it has no imatrix to choose from",
    "exclude_weights": "it has no imatrix to choose from",
    "prune_layers": "prune with --type COPY first, and refine the result",
    "max_buffer_size": "limit its memory with --max-memory",
}


@dataclasses.dataclass(frozen=True)
class Refinement:
    """What refining did. Of an output that was finished already, it lists no tensors."""

    chunks: int
    datasets: list[str]
    refined: list[str]
    """The tensors in which at least one matrix was refined."""
    standard: Mapping[str, Mapping[str, int]]
    """By tensor, how many of its matrices kept their standard encoding, and why."""
    left_out: Mapping[int, str]
    """The chunks that were not finite, and the first weight that showed it."""
    encoding_seconds: float
    """The time beyond collecting, in this run."""


def refining_key(header: ModelHeader, corpus: Corpus, options: RunOptions, recipe: Recipe) -> Key:
    facts = as_flags(recipe.affecting_results())
    facts["text's name"] = corpus.names  # It is in the output's header.
    return ModelSpec(header, options).key(METHOD, corpus).extended(facts)


class Refining(Stage):
    def __init__(
        self,
        header: ModelHeader,
        recipe: Recipe,
        target: Target,
        corpus: Corpus,
        options: RunOptions,
    ) -> None:
        super().__init__(Progress(options.progress, f"Refining to {recipe.type}", unit="B"))
        self._converted = {choice.name for choice in target.tensors if choice.converted}
        self._in_blocks = [c.name for c in target.tensors if c.converted and c.block_size > 1]
        if not self._in_blocks:
            raise OptionError(
                f"{recipe.type} quantizes no tensor of {header.paths[0]}, so there is nothing to "
                "refine; leave out --refine."
            )
        # The head is refined too. It is never multiplied by, since only its input is needed.
        head = not self._converted.isdisjoint(header.head_names)
        self._model = ModelSpec(header, options, Purpose.REPLAY, head=head)
        self._target = target
        self._corpus = corpus
        self._options = options
        self._key = refining_key(header, corpus, options, recipe)

    def execute(self) -> Refinement:
        options = self._options
        header = self._model.header
        path = self._target.paths[0]
        with (
            Checkpoint.of(path, self._key, [header], options.resume) as checkpoint,
            Session(options, checkpoint.state.settings) as session,
            Writer(header, session.cores, options.launch, self.bar.advance) as writer,
        ):
            self._checkpoint = checkpoint
            self._session = session
            self._writer = writer
            self._model.advise()
            session.open(self._model)
            text, ahead = itertools.tee(session.select(self._corpus))
            if options.resume and not checkpoint.saved and (done := self._finished(ahead)):
                log.info("%s is finished already.", path)
                return done
            session.load(_encoder_bytes(self._model, session.cores))
            on_device = session.setup.offloading and options.sums != "host"
            self._device = session.setup.engine.device[0] if on_device else None
            self._chunks = self._as_disk_allows(text)
            checkpoint.require_same_pass(self._chunks[-1].digest, session.graph.digest)
            self._output = GrowingModel(header, self._target, writer, checkpoint)
            try:
                self._work()
            except BaseException:
                if checkpoint.saved:
                    folder = checkpoint.folder
                    log.warning("The same command goes on from the layers saved in %s.", folder)
                raise
        return self._summary()

    def _finished(self, text: Iterator[Chunk]) -> Refinement | None:
        """If the output is what this very run would write."""
        try:
            found = read_model(self._target.paths[0])
        except ModelError:
            return None
        count, _, rest = str(found.metadata.get(provenance.REFINED)).partition(" ")
        tokens, _, run = rest.partition(" ")
        types = {name: tensor.type for name, tensor in found.tensors.items()}
        if not count.isdecimal() or types != {c.name: c.number for c in self._target.tensors}:
            return None
        *_, last = itertools.islice(text, int(count) + 1)
        if last.digest != tokens or not migrations.is_run(run, self._key, self._model.headers):
            return None
        chunks = found.metadata[provenance.CHUNKS]
        return Refinement(chunks, list(self._corpus.names), [], {}, {}, 0)

    def _as_disk_allows(self, text: Iterator[Chunk]) -> list[Chunk]:
        """All chunks go through a window before any goes on, so all wait on disk together."""
        windows, sizes = zip(*self._session.windows(), strict=True)
        self._cuts = [window.stop for window in windows]
        self._session.allow_for(max(sizes))
        if self._checkpoint.saved:
            return list(text)
        # Both models' carry at both ends of a window, and at each site the inputs and a carry.
        sites = self._session.graph.sites
        watched = (sum(site.nbytes for site in sites if site.node in window) for window in windows)
        uses = collections.Counter(site.weight for site in sites)
        shared = sum(site.nbytes for site in sites if uses[site.weight] > 1)
        carried = 4 * max(sizes) + 3 * max(watched) + shared
        output = sum(choice.nbytes for choice in self._target.tensors)
        free = free_bytes(self._checkpoint.folder)
        most = max(0, free - output) // (carried + 1)
        chunks = list(itertools.islice(text, most + 1))
        if len(chunks) > most:
            remedy = f"add --chunks {most}" if most else "choose another output"
            raise OutputError(
                f"{self._target.paths[0]} needs {byte_size(output)} and, while it is refined, "
                f"{byte_size(carried)} for each chunk; its disk has "
                f"{byte_size(free)} free, so make room or {remedy}."
            )
        return chunks

    def _work(self) -> None:
        state = self._checkpoint.state
        output = self._output
        self.bar.total = self._model.nbytes - output.encoded_bytes
        with self.bar:
            if state.pending or state.total.taken:
                log.info("Resuming after %d tensors.", len(output.outcomes))
                self._lay_out((state.pending.stats if state.pending else state.total).left_out)
            else:
                self.forget_pass({})
            if not state.total.taken:
                drive(self._session, self._checkpoint, self, self._chunks)
            self.bar.show("")
            names = (choice.name for choice in self._target.tensors)
            output.write_standard([name for name in names if name not in output.outcomes])
        output.publish()

    def forget_pass(self, left_out: Mapping[int, str]) -> None:
        graph = self._session.graph
        self.bar.advance(-self._output.encoded_bytes)
        self._checkpoint.state.pending = None
        self._output.start_afresh()
        self._lay_out(left_out)
        # First, so that the layers can make up for their error.
        self._output.write_standard(sorted(self._converted & (graph.tables - graph.owners.keys())))

    def _lay_out(self, left_out: Mapping[int, str]) -> None:
        good = [chunk.number for chunk in self._chunks if chunk.number not in left_out]
        sources = self._corpus.records(good)
        names = [source["name"] for source in sources]
        summary = Imatrix(chunk_count=len(good), datasets=names, metadata={"sources": sources})
        mark = f"{len(self._chunks)} {self._chunks[-1].digest} {self._key.without_text().digest()}"
        keys = provenance.keys(summary, None)
        keys[provenance.ENTRIES] = len(self._session.graph.owners)
        keys[provenance.REFINED] = mark.encode()
        keys[provenance.BUILD] = self._session.builds[0].encode()
        self._output.lay_out(keys)

    def advance(self, tokens: int) -> None:
        """The bar counts the bytes that are encoded."""
        pending = self._checkpoint.state.pending
        passed = sum(stop <= pending.cut for stop in self._cuts) if pending else 0
        self.bar.show(f"part {passed + 1} of {len(self._cuts)}")
        self.bar.advance(0)

    def state_changed(self) -> None:
        self._output.save()

    def take_window(self, visit: Visit, stats: ChunkStats) -> None:
        graph = self._session.graph
        end = visit.window.stop
        stream = visit.stream("quantized carry")
        for site in (site for site in graph.sites if site.node in visit.window):
            sharing = [name for name, owner in graph.owners.items() if owner == site.weight]
            names = [name for name in sharing if name in self._converted]
            if not names:
                continue
            # Embeddings that are also the head must stay what the first layer was fitted to.
            shifted = graph.tables.isdisjoint(names) and not (site.join and len(sharing) > 1)
            inputs = self._observe(visit, stream, site, shifted)
            # A pass that is done again keeps the tensors that were finished.
            if inputs and not self._output.outcomes.keys() >= set(names):
                fit = Fit(inputs, self._options.matmul, self._device)
                self._output.write(names, self._all_sums(site.weight, stats), fit)
                self._heed_device()
        if end < graph.nodes:
            visit.run(stream.advance(stream.trial(end, self._copies(end))))
        unfinished = {name: e for name, e in stats.matrix.items() if graph.last_use[name] >= end}
        stats.drop_sums()
        stats.matrix = Imatrix(unfinished)

    def _observe(
        self, visit: Visit, stream: Stream, site: Site, shifted: bool
    ) -> Observations | None:
        """Goes up to a site. Gives its weight's inputs, unless the model multiplies by it again.

        Only for a weight that may be `shifted` do they include the original model's side.
        """
        checkpoint = self._checkpoint
        sites = self._session.graph.sites
        places = [other.node for other in sites if other.weight == site.weight]
        rows = checkpoint.new_file("inputs")
        checkpoint.state.files[f"rows at {site.node}"] = rows.name
        trial = stream.trial(site.node, self._copies(site.node))._replace(watched={site.node: rows})
        # What takes no multiplication is quicker to do again than to keep.
        if any(other.node in trial.nodes for other in sites):
            trial = stream.advance(trial, site.node)
        original = None
        if not shifted or len(places) > 1:
            visit.run(trial)
        elif site.join == visit.window.stop - 1:
            further = range(trial.nodes.start, visit.window.stop)
            visit.run(trial._replace(nodes=further, original=visit.target))
        else:
            original = checkpoint.new_file("inputs")
            beside = visit.stream().trial(site.node)._replace(watched={site.node: original})
            visit.run(trial, beside)
        if site.node != places[-1]:
            return None
        names = [checkpoint.state.files.pop(f"rows at {node}", None) for node in places]
        return Observations([checkpoint.folder / name for name in names if name], original)

    def _all_sums(self, name: str, stats: ChunkStats) -> Entry:
        """With those of earlier windows, for a weight that is multiplied by more than once."""
        total = Imatrix()
        pending = self._checkpoint.state.pending
        for matrix in (stats.matrix, pending.stats.matrix if pending else {}):
            if name in matrix:
                total.add(Imatrix({name: matrix[name]}))
        return total[name]

    def _copies(self, node: int) -> dict[str, Copy]:
        """The weights that are encoded by the time that a pass reaches `node`."""
        graph = self._session.graph
        copies = {}
        for name in self._in_blocks:
            passed = name not in graph.owners or graph.last_use[graph.owners[name]] < node
            if passed and name in self._output.outcomes:
                copies[name] = self._output.places[name]
        return copies

    def _heed_device(self) -> None:
        if self._device and (reason := self._writer.device_failure()):
            if self._options.sums == "device":
                raise EngineError(f"--sums device cannot work: {reason}; leave it out.")
            log.warning("Summing correlations on the host, which is slower, since %s.", reason)
            self._device = None

    def _summary(self) -> Refinement:
        tensors = self._model.tensors
        kept = self._output.outcomes
        names = [choice.name for choice in self._target.tensors if choice.name in kept]
        return Refinement(
            chunks=self._checkpoint.state.total.good,
            datasets=list(self._corpus.names),
            refined=[name for name in names if sum(kept[name].values()) < tensors[name].matrices],
            standard={name: kept[name] for name in names if kept[name]},
            left_out=self._checkpoint.state.total.left_out,
            encoding_seconds=self._output.encoding_seconds,
        )


def _encoder_bytes(model: ModelSpec, cores: int) -> int:
    tensors = [model.tensors[name] for name in model.matrices]
    slabs = 16 * cores * max(t.shape[0] * slab_rows(t.shape[0]) for t in tensors)
    fitting = max(fitting_bytes(t) * fitted_at_once(t, cores) for t in tensors)
    return memory.PROCESS + slabs + fitting
