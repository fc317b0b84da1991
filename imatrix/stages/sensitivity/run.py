"""Measures how much each tensor's error moves the model's output.

In each window, every weight gets a probe: a copy of it in one fixed type. Each probe is first run
alone as far as the residual stream, which ranks a tensor among its neighbours. Then the probes go
on in groups, by kind of block and band of layers, each group in a stream of its own to the logits.
The number of groups is fixed, so the cost grows only with the model's size.
"""

import collections
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from imatrix import families
from imatrix.encode.jobs import Conversion, Job, fitting_bytes
from imatrix.encode.writer import Writer, importances_of
from imatrix.errors import ModelError, OptionError, doing
from imatrix.formats.model import ModelHeader
from imatrix.formats.sensitivities import Sensitivities
from imatrix.ggml_types import TENSOR_TYPES
from imatrix.matrix import Place
from imatrix.options.run import Launch, RunOptions
from imatrix.pipeline import memory
from imatrix.pipeline.checkpoint import Checkpoint, SaveTimer
from imatrix.pipeline.drivers import Stage, drive
from imatrix.pipeline.messages import Copy, Purpose, Watch
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.observations import Observations
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import ChunkStats
from imatrix.pipeline.streams import Visit
from imatrix.progress import Progress
from imatrix.stages.sensitivity import errors
from imatrix.stages.sensitivity.errors import EVERYTHING, Errors, Subject, Use
from imatrix.store.keys import Key
from imatrix.text.chunks import Corpus
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.stages.sensitivity.sampler import Sampler

log = logging.getLogger(__name__)

METHOD = "measure 1"
CHUNKS = 16
_BANDS = 4  # Beside the first and the last layer, which are unlike the others.
SAMPLED_LAYERS = 6  # In the others, only a tensor that is unlike the one before tries every type.


def measuring_key(header: ModelHeader, corpus: Corpus, options: RunOptions) -> Key:
    key = _model_for(header, options).key(METHOD, corpus)
    text = {**key.text, "piped text": corpus.content_digest() or None}
    return dataclasses.replace(key, text=text).extended({"list of types": families.ALL})


def require_predictions(session: Session) -> None:
    if not session.survey.predicts:
        raise OptionError(
            f"{session.model.paths[0]} does not predict the next token, which is what a plan is "
            "measured by; quantize it with --type."
        )


def _sampler(launch: Launch) -> "Remote[Sampler]":
    return Remote("imatrix.stages.sensitivity.sampler:Sampler", launch)


def _model_for(header: ModelHeader, options: RunOptions) -> ModelSpec:
    options = dataclasses.replace(options, chunks=min(options.chunks or CHUNKS, CHUNKS))
    return ModelSpec(header, options, Purpose.REPLAY, head=True, logits=True)


@dataclasses.dataclass
class _Notes:
    uses: list[Use] = dataclasses.field(default_factory=list)
    divergences: dict[str, float] = dataclasses.field(default_factory=dict)  # By stream.


class Measuring(Stage):
    def __init__(
        self,
        header: ModelHeader,
        names: Sequence[str],
        corpus: Corpus,
        options: RunOptions,
        checkpoint: Checkpoint,
    ) -> None:
        """Measures the tensors with these `names`."""
        super().__init__(Progress(options.progress, "Measuring tensors"))
        self._model = _model_for(header, options)
        self._names = names
        self._corpus = corpus
        self._checkpoint = checkpoint
        self._notes = checkpoint.notes(_Notes)
        self._saves = SaveTimer()
        #: Once it has run: the sums of its chunks, with which collecting can begin.
        self.sums: ChunkStats | None = None
        self._layers = max((Place.of(name).layer or 0 for name in names), default=0) + 1

    def execute(self) -> Sensitivities:
        model = self._model
        checkpoint = self._checkpoint
        state = checkpoint.state
        launch = model.options.launch
        with (
            Session(model.options, state.settings) as session,
            Writer(model.header, session.cores, launch, lambda _: None) as writer,
            _sampler(launch) as sampler,
        ):
            self._session = session
            self._writer = writer
            self._sampler = sampler
            model.advise()
            session.open(model)
            require_predictions(session)
            chunks = list(session.select(self._corpus))
            largest = max(fitting_bytes(model.tensors[name]) for name in self._names)
            session.load(2 * (memory.PROCESS + largest))
            place = session.cores, session.setup.offloading, session.correlating_device()
            sampler.call(lambda it: it.start(*place))
            checkpoint.require_same_pass(chunks[-1].digest, session.graph.digest)
            if state.total.taken or (state.pending and state.pending.cut):
                log.info("Resuming after %d measurements.", len(self._notes.uses))
            else:
                self.forget_pass({})
            if not state.total.taken:
                self.bar.total = len(chunks) * model.size
                with self.bar:
                    drive(session, checkpoint, self, chunks)
        # An earlier release's checkpoint lacks those of the windows that it had finished.
        if state.total.matrix.keys() == set(session.graph.owners.values()):
            state.total.matrix.chunk_count = state.total.good
            self.sums = state.total
        standard, refined = errors.costs(self._notes.uses, self._notes.divergences)
        return Sensitivities(
            key=checkpoint.key,
            model=model.header.identity(),
            datasets=list(self._corpus.names),
            chunks=state.total.good,
            chunk_size=model.size,
            build=session.builds[0],
            standard=standard,
            refined=refined,
        )

    def forget_pass(self, left_out: Mapping[int, str]) -> None:
        self._checkpoint.state.pending = None
        self._checkpoint.state.files = {}
        self._notes.uses = []

    def state_changed(self) -> None:
        if self._saves.is_due() or not self._checkpoint.state.pending:
            with self._saves.saving():
                self._checkpoint.save()

    def take_window(self, visit: Visit) -> ChunkStats:
        """The sums are kept, for an imatrix to begin with."""
        graph = self._session.graph
        # A NextN layer cannot move the model's own logits, so its tensors stay unmeasured.
        window = range(visit.window.start, min(visit.window.stop, graph.logits + 1))
        if not window:
            return visit.run_original({})[0]
        here = [name for name in self._names if any(n in window for n in graph.reads.get(name, ()))]
        owners = {graph.owners.get(name) for name in here}
        sites = [site for site in graph.sites if site.node in window and site.weight in owners]
        watched = {
            site.node: Watch(visit.file(f"original rows {order}", site.inputs))
            for order, site in enumerate(sites)
        }
        files = collections.defaultdict(list)
        for site in sites:
            files[site.weight].append(watched[site.node].path)
        uses = []
        for name in here:
            is_table = graph.owners.get(name) not in files
            if name in graph.tables or not is_table:
                uses.append(Use(name=name, group="", table=is_table, drift=None, errors={}))
                uses[-1]["group"] = self._group(uses[-1])
        stats = self._run_streams(visit, uses, watched)
        self._sample(uses, files, stats)
        self._session.heed_device(self._sampler.call(lambda it: it.device_failure()))
        return stats

    def _run_streams(
        self, visit: Visit, uses: Sequence[Use], watched: Mapping[int, Watch]
    ) -> ChunkStats:
        """Takes the original through the window, and each stream with its probes."""
        graph = self._session.graph
        end = visit.window.stop
        probes = self._probes(visit, [use["name"] for use in uses])
        first = len(self._notes.uses)
        self._notes.uses += uses

        # A stream is named by its group, or by the index of the use that it carries alone.
        streams: dict[str, dict[str, Copy]] = {name: {} for name in self._checkpoint.state.files}
        will_join = any(end - 1 <= join < graph.logits for join in graph.joins)
        for index, use in enumerate(uses, first):
            names = [EVERYTHING, use["group"]]
            if will_join and use["group"] != _own_group(use):
                names.append(str(index))
            for name in names:
                streams.setdefault(name, {})[use["name"]] = probes[use["name"]]

        is_last = graph.logits in visit.window
        is_joined = end - 1 in graph.joins and not is_last
        joining = {name for name in streams if name.isdecimal() and is_joined}
        trials = []
        for name, copies in streams.items():
            stream = visit.stream(name)
            if name in joining or is_last:
                original = visit.target if name in joining else None
                trials.append(stream.trial(end, copies)._replace(original=original))
                stream.end()
            else:
                trials.append(stream.leave(copies))
        stats, by_stream = visit.run_original(watched, *trials)
        for name, effects in zip(streams, by_stream, strict=True):
            if name in joining:
                self._notes.uses[int(name)]["drift"] = self._mean([e.drift for e in effects])
            elif is_last:
                divergence = self._mean([effect.divergence for effect in effects])
                assert divergence is not None
                self._notes.divergences[name] = divergence
        return stats

    def _mean(self, values: Sequence[float | None]) -> float | None:
        """Over the chunks that tell. One that is not finite would pass for a harmless probe."""
        known = [value for value in values if value is not None]
        if not all(map(math.isfinite, known)):
            raise ModelError(
                f"{self._model.paths[0]} gives NaN or infinity once some of its weights are "
                "quantized, so no plan can be trusted; use the model in BF16, since F16 overflows "
                "sooner, or quantize it with --type and evaluate the result."
            )
        return float(np.mean(known)) if known else None

    def _probes(self, visit: Visit, names: Sequence[str]) -> dict[str, Copy]:
        kind = TENSOR_TYPES[families.PROBE]
        tensors = self._model.tensors
        probes = {}
        for order, name in enumerate(names):
            nbytes = families.nbytes(families.PROBE, math.prod(tensors[name].shape))
            probes[name] = Copy(visit.scratch.file(f"probe {order}", nbytes), 0, kind)
        self._writer.write(
            [Job([Conversion(tensors[n], kind, [c[:2]])]) for n, c in probes.items()]
        )
        return probes

    def _sample(
        self, uses: Sequence[Use], files: Mapping[str, Sequence[Path]], stats: ChunkStats
    ) -> None:
        """Gives the uses their errors. `files` has the rows of each weight that owns its sums."""
        tensors = self._model.tensors
        owners = self._session.graph.owners
        sharing = collections.defaultdict(list)
        for use in uses:
            sharing[use["name"] if use["table"] else owners[use["name"]]].append(use)
        for owner, alike in sharing.items():
            subjects = [Subject(tensors[use["name"]], like=self._like(use)) for use in alike]
            if owner in files:
                inputs = Observations(files[owner])
                importances = importances_of(stats.matrix[owner], tensors[owner].shape[0])
                subjects = [s._replace(inputs=inputs, importances=importances) for s in subjects]
            for use, found in zip(alike, self._errors(subjects), strict=True):
                use["errors"] = found

    def _like(self, use: Use) -> Errors | None:
        """The errors of the last tensor of its kind and shape."""
        place = Place.of(use["name"])
        if not (place.layer or 0) % -(-self._layers // SAMPLED_LAYERS):
            return None
        tensors = self._model.tensors
        for other in reversed(self._notes.uses):
            is_alike = tensors[other["name"]].shape == tensors[use["name"]].shape
            if other["errors"] and is_alike and Place.of(other["name"]).kind == place.kind:
                return other["errors"] if other["table"] == use["table"] else None
        return None

    def _errors(self, subjects: Sequence[Subject]) -> list[Errors]:
        with doing(f"sampling {subjects[0].tensor.name}"):
            return self._sampler.call(lambda it: it.errors(subjects))

    def _group(self, use: Use) -> str:
        place = Place.of(use["name"])
        if place.layer is None:
            return _own_group(use)
        inner = (place.layer - 1) * _BANDS // max(1, self._layers - 2)  # The ends give -1 and 4.
        band = max(inner, -1) if place.layer < self._layers - 1 else _BANDS
        return f"{'feed-forward' if place.kind.startswith('ffn') else 'mixing'} {band}"


def _own_group(use: Use) -> str:
    return f"rows of {use['name']}" if use["table"] else use["name"]
