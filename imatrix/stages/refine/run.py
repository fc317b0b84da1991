"""Refining: each weight is encoded from its inputs in the model as quantized so far."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence

from imatrix.encode.jobs import fitted_at_once, fitting_bytes, slab_rows
from imatrix.encode.targets import Target
from imatrix.encode.writer import Writer
from imatrix.errors import ModelError, OptionError
from imatrix.formats import provenance
from imatrix.formats.model import ModelHeader, read_model
from imatrix.matrix import Imatrix
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.pipeline import memory
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.messages import Purpose
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import Chunk
from imatrix.progress import Progress
from imatrix.stages.refine.ladder import Ladder
from imatrix.stages.refine.output import GrowingModel
from imatrix.stages.refine.room import Room
from imatrix.store import migrations
from imatrix.store.keys import Key, as_flags
from imatrix.text.chunks import Corpus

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
    """The time of fitting and encoding, in this run, which models refined together share."""


def refining_key(header: ModelHeader, corpus: Corpus, options: RunOptions, recipe: Recipe) -> Key:
    facts = as_flags(recipe.affecting_results())
    facts["text's name"] = corpus.names  # It is in the output's header.
    return ModelSpec(header, options).key(METHOD, corpus).extended(facts)


def refines_head(header: ModelHeader, target: Target) -> bool:
    """Only models that agree in this can be refined together, since it changes the graph."""
    return any(choice.converted and choice.name in header.head_names for choice in target.tensors)


class Refining:
    """Of any number of models, which share a pass over the text as far as the disk allows."""

    def __init__(
        self,
        header: ModelHeader,
        wanted: Sequence[tuple[Recipe, Target]],
        corpus: Corpus,
        options: RunOptions,
    ) -> None:
        for recipe, target in wanted:
            if not any(choice.converted and choice.block_size > 1 for choice in target.tensors):
                raise OptionError(
                    f"{recipe.type} quantizes no tensor of {header.paths[0]}, so there is nothing "
                    "to refine; leave out --refine."
                )
        first, target = wanted[0]
        title = (
            f"Refining to {len(wanted)} types" if len(wanted) > 1 else f"Refining to {first.type}"
        )
        self._bar = Progress(options.progress, title, unit="B")
        # The head is never multiplied by, since only its input is needed.
        self._model = ModelSpec(header, options, Purpose.REPLAY, head=refines_head(header, target))
        self._wanted = wanted
        self._corpus = corpus
        self._options = options
        self._results: dict[GrowingModel, Refinement] = {}

    def execute(self) -> list[Refinement]:
        options = self._options
        header = self._model.header
        with contextlib.ExitStack() as stack:
            models = []
            for recipe, target in self._wanted:
                key = refining_key(header, self._corpus, options, recipe)
                opening = Checkpoint.of(target.paths[0], key, [header], options.resume)
                models.append(GrowingModel(header, target, stack.enter_context(opening)))
            states = [model.checkpoint.state for model in models]
            settings = next((state.settings for state in states if state.settings), {})
            for state in states:
                state.settings = settings
            session = self._session = stack.enter_context(Session(options, settings))
            writer = Writer(header, session.cores, options.launch, self._bar.advance)
            stack.enter_context(writer)
            self._model.advise()
            session.open(self._model)
            text = session.select(self._corpus)
            for model in models:
                if options.resume and not model.checkpoint.saved:
                    text, ahead = itertools.tee(text)
                    self._keep_if_finished(model, ahead)
            if left := [model for model in models if model not in self._results]:
                session.load(_encoder_bytes(self._model, session.cores))
                self._refine(left, text, writer)
        return [self._results[model] for model in models]

    def _keep_if_finished(self, model: GrowingModel, text: Iterator[Chunk]) -> None:
        """If the output is what this very run would write."""
        try:
            found = read_model(model.target.paths[0])
        except ModelError:
            return
        count, _, rest = str(found.metadata.get(provenance.REFINED)).partition(" ")
        tokens, _, run = rest.partition(" ")
        types = {name: tensor.type for name, tensor in found.tensors.items()}
        if not count.isdecimal() or types != {c.name: c.number for c in model.target.tensors}:
            return
        *_, last = itertools.islice(text, int(count) + 1)
        key = model.checkpoint.key
        if last.digest == tokens and migrations.is_run(run, key, self._model.headers):
            log.info("%s is finished already.", model.target.paths[0])
            chunks = found.metadata[provenance.CHUNKS]
            self._results[model] = Refinement(chunks, list(self._corpus.names), [], {}, {}, 0)

    def _refine(self, models: list[GrowingModel], text: Iterator[Chunk], writer: Writer) -> None:
        session = self._session
        room = Room(session, models)
        self._chunks = room.chunks(text)
        for model in models:
            model.checkpoint.require_same_pass(self._chunks[-1].digest, session.graph.digest)
        self._bar.total = sum(self._model.nbytes - model.encoded_bytes for model in models)
        with self._bar:
            while models:
                together = _begun_together(models)
                together = together or models[: room.models(models, len(self._chunks))]
                ladder = Ladder(session, writer, together, self._keys, self._bar)
                try:
                    ladder.run(self._chunks)
                except BaseException:
                    for checkpoint in (model.checkpoint for model in together):
                        if checkpoint.saved:
                            saved = checkpoint.folder
                            log.warning(
                                "The same command goes on from the layers saved in %s.", saved
                            )
                    raise
                for model in together:
                    self._results[model] = self._summary(model, ladder.encoding_seconds)
                    models.remove(model)

    def _keys(self, model: GrowingModel, left_out: Mapping[int, str]) -> dict[str, bytes | int]:
        good = [chunk.number for chunk in self._chunks if chunk.number not in left_out]
        sources = self._corpus.records(good)
        names = [source["name"] for source in sources]
        summary = Imatrix(chunk_count=len(good), datasets=names, metadata={"sources": sources})
        run = model.checkpoint.key.without_text().digest()
        keys = provenance.keys(summary, None)
        keys[provenance.ENTRIES] = len(self._session.graph.owners)
        keys[provenance.REFINED] = f"{len(self._chunks)} {self._chunks[-1].digest} {run}".encode()
        keys[provenance.BUILD] = self._session.builds[0].encode()
        return keys

    def _summary(self, model: GrowingModel, seconds: float) -> Refinement:
        tensors = self._model.tensors
        kept = model.outcomes
        total = model.checkpoint.state.total
        names = [choice.name for choice in model.target.tensors if choice.name in kept]
        return Refinement(
            chunks=total.good,
            datasets=list(self._corpus.names),
            refined=[name for name in names if sum(kept[name].values()) < tensors[name].matrices],
            standard={name: kept[name] for name in names if kept[name]},
            left_out=total.left_out,
            encoding_seconds=seconds,
        )


def _begun_together(models: Sequence[GrowingModel]) -> list[GrowingModel]:
    """The saved one that has got furthest, and after it those that can go on beside it."""

    def progress(model: GrowingModel) -> tuple[int, int]:
        state = model.checkpoint.state
        return state.total.taken, state.pending.cut if state.pending else 0

    def kind(model: GrowingModel) -> object:
        return model.checkpoint.state.total.taken, model.left_out

    saved = sorted((m for m in models if m.checkpoint.saved), key=progress, reverse=True)
    return [model for model in saved if kind(model) == kind(saved[0])]


def _encoder_bytes(model: ModelSpec, cores: int) -> int:
    tensors = [model.tensors[name] for name in model.matrices]
    slabs = 16 * cores * max(t.shape[0] * slab_rows(t.shape[0]) for t in tensors)
    fitting = max(fitting_bytes(t) * fitted_at_once(t, cores) for t in tensors)
    return memory.PROCESS + slabs + fitting
