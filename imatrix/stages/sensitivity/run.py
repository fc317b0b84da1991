"""The loop's consumer that measures how much each tensor's error moves the model's output.

In each window, every weight gets a probe: a copy of it in one fixed type. Each probe is first run
alone as far as the residual stream, which ranks a tensor among its neighbours. Then the probes go
on in groups, by kind of block and band of layers, each group in a stream of its own to the logits.
The number of groups is fixed, so the cost grows only with the model's size.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from imatrix import interrupts
from imatrix.encode import families
from imatrix.encode.jobs import Conversion, Job, fitting_bytes
from imatrix.encode.writer import Writer, importances_of
from imatrix.errors import ModelError, doing
from imatrix.formats.model import ModelHeader
from imatrix.formats.sensitivities import Sensitivities
from imatrix.ggml_types import TENSOR_TYPES
from imatrix.matrix import Place
from imatrix.options.run import RunOptions
from imatrix.pipeline import memory
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.drivers import Consumer, Loop, Passage
from imatrix.pipeline.identity import run_key
from imatrix.pipeline.messages import Copy, Trial
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.observations import Observations
from imatrix.pipeline.selection import select
from imatrix.pipeline.session import ModelRunner
from imatrix.pipeline.stats import ChunkStats
from imatrix.progress import Progress
from imatrix.stages.sensitivity import errors
from imatrix.stages.sensitivity.errors import EVERYTHING, Subject, Use
from imatrix.store.keys import Key
from imatrix.text.chunks import Corpus
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.stages.sensitivity.sampler import Sampler

log = logging.getLogger(__name__)

METHOD = "measure 1"
CHUNKS = 16
_BANDS = 4  # Beside the first and the last layer, which are unlike the others.


def measuring_options(options: RunOptions) -> RunOptions:
    chunks = min(options.chunks or CHUNKS, CHUNKS)
    return dataclasses.replace(options, chunks=chunks, process_output=True, ppl=True)


def measuring_key(header: ModelHeader, corpus: Corpus, options: RunOptions) -> Key:
    options = measuring_options(options)
    key = run_key(METHOD, ModelSpec(header, options), corpus, options)
    text = {**key.text, "piped text": corpus.content_digest() or None}
    return dataclasses.replace(key, text=text).extended({"list of types": families.ALL})


class Measuring(Consumer):
    """Its notes hold the `uses` so far, and its files what each stream carries."""

    def __init__(
        self,
        header: ModelHeader,
        names: Sequence[str],
        types: Sequence[str],
        corpus: Corpus,
        options: RunOptions,
        checkpoint: Checkpoint,
    ) -> None:
        """Measures the tensors with these `names`, in these `types`."""
        options = measuring_options(options)
        self._names, self._types, self._corpus, self._options = names, types, corpus, options
        self._checkpoint, self._model = checkpoint, ModelSpec(header, options)
        self._state = checkpoint.state
        self._layers = max((Place.of(name).layer or 0 for name in names), default=0) + 1
        self._bar = Progress(options.progress, "Measuring tensors")
        self._tokens = 0.0

    def execute(self) -> Sensitivities:
        options, state = self._options, self._state
        with contextlib.ExitStack() as stack:
            stack.enter_context(interrupts.deferred())
            self._runner = runner = ModelRunner(
                self._model, options, state.settings, consumer_bytes=self._own_bytes
            )
            stack.callback(runner.close)
            self._writer = stack.enter_context(
                Writer(self._model.header, runner.cores, options.launch, lambda _: None)
            )
            self._sampler: Remote[Sampler] = stack.enter_context(
                Remote("imatrix.stages.sensitivity.sampler:Sampler", options.launch)
            )
            chunks = list(select(self._corpus, runner))
            runner.load()
            state.settings = runner.settings
            del state.settings["threads"]
            if done := state.pending or (state.total if state.total.taken else None):
                if done.digest != chunks[-1].digest:
                    raise self._checkpoint.refusal()
                log.info("Resuming after %d measurements.", len(state.notes["uses"]))
            if not state.total.taken:
                pending = state.pending
                if not pending or not pending.cut or pending.graph != runner.graph.digest:
                    self.forget_pass({})
                self._bar.total = len(chunks) * self._model.size
                with self._bar:
                    Loop(runner, self._checkpoint, self).run(iter(chunks))
        return Sensitivities(
            self._checkpoint.key,
            self._model.header.identity(),
            list(self._corpus.names),
            *(state.total.good, self._model.size, runner.builds[0]),
            *errors.costs(state.notes["uses"], state.notes["divergences"]),
        )

    def _own_bytes(self, cores: int) -> int:
        largest = max(fitting_bytes(self._model.tensors[name]) for name in self._names)
        return 2 * (memory.PROCESS + largest)

    def advance(self, chunks: float) -> None:
        before, self._tokens = self._tokens, self._tokens + chunks * self._model.size
        self._bar.advance(round(self._tokens) - round(before))

    def forget_pass(self, left_out: Mapping[int, str]) -> None:
        self._state.pending, self._state.files, self._state.notes = None, {}, {"uses": []}

    def state_changed(self) -> None:
        self._checkpoint.save()

    def take_window(self, passage: Passage, stats: ChunkStats) -> None:
        graph, window = self._runner.graph, passage.window
        uses: list[Use] = self._state.notes["uses"]
        here = [name for name in self._names if any(n in window for n in graph.reads.get(name, ()))]
        probes, first = self._probes(here), len(uses)
        uses += self._sampled(passage, stats, here)
        stats.drop_sums()

        # A stream is named by its group, or by the index of the use that it carries alone.
        streams: dict[str, dict[str, Copy]] = {role: {} for role in self._state.files}
        for index, use in enumerate(uses[first:], first):
            alone = use["group"] != _own_group(use) and graph.joins[-1:] >= [window.stop - 1]
            for role in (EVERYTHING, use["group"], *[str(index)] * alone):
                streams.setdefault(role, {})[use["name"]] = probes[use["name"]]
        self._advance(passage, streams)

    def _advance(self, passage: Passage, streams: Mapping[str, Mapping[str, Copy]]) -> None:
        """Takes each stream through the window, with these probes in it."""
        graph, window, files = self._runner.graph, passage.window, self._state.files
        last, joined = window.stop == graph.nodes, window.stop - 1 in graph.joins
        trials = [Trial(window, passage.source)] * last
        for role, probes in streams.items():
            source = self._checkpoint.folder / files.pop(role) if role in files else passage.source
            if role.isdecimal() and joined:
                trials.append(Trial(window, source, probes, original=passage.target))
            elif last:
                trials.append(Trial(window, source, probes))
            else:
                trials.append(
                    Trial(window, source, probes, target := self._checkpoint.new_file("carry"))
                )
                files[role] = target.name
        effects = self._runner.replay(passage.chunks, window, trials)
        for role, *found in zip(streams, *(each[last:] for each in effects), strict=True):
            if role.isdecimal() and joined:
                self._state.notes["uses"][int(role)]["drift"] = self._mean([e.drift for e in found])
            elif last:
                divergences = self._state.notes.setdefault("divergences", {})
                divergences[role] = self._mean([effect.divergence for effect in found])
                assert divergences[role] is not None  # The last window ends in the logits.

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

    def _probes(self, names: Sequence[str]) -> dict[str, Copy]:
        kind, tensors = TENSOR_TYPES[families.PROBE], self._model.tensors
        probes = {name: Copy(self._checkpoint.new_file("part"), 0, kind) for name in names}
        self._writer.write(
            [Job([Conversion(tensors[n], kind, [c[:2]])]) for n, c in probes.items()]
        )
        return probes

    def _sampled(self, passage: Passage, stats: ChunkStats, names: Sequence[str]) -> list[Use]:
        """A use for each weight that the window multiplies by, and for each table that it reads."""
        graph, tensors = self._runner.graph, self._model.tensors
        multiplied = {n for n in names if graph.owners.get(n) in stats.matrix}
        sharing: dict[str, list[str]] = {}
        for name in sorted(multiplied):
            sharing.setdefault(graph.owners[name], []).append(name)
        sites = [s for s in graph.sites if s.node in passage.window and s.weight in sharing]
        rows: dict[int, Path] = {site.node: self._checkpoint.new_file("inputs") for site in sites}
        if rows:
            trial = Trial(range(passage.window.start, max(rows)), passage.source, watched=rows)
            self._runner.replay(passage.chunks, passage.window, [trial])
        batches = [
            [Subject(tensors[n])] for n in names if n in graph.tables and n not in multiplied
        ]
        for owner, alike in sharing.items():
            inputs = Observations([rows[site.node] for site in sites if site.weight == owner])
            importances = importances_of(stats.matrix[owner], tensors[owner].shape[0])
            batches.append([Subject(tensors[name], inputs, importances) for name in alike])
        return [use for subjects in batches for use in self._uses(subjects)]

    def _uses(self, subjects: Sequence[Subject]) -> list[Use]:
        how = self._types, self._runner.setup.offloading, self._runner.cores
        with doing(f"sampling {subjects[0].tensor.name}"):
            found = self._sampler.call(lambda it: it.errors(subjects, *how))
        uses = []
        for subject, each in zip(subjects, found, strict=True):
            name, table = subject.tensor.name, subject.inputs is None
            use = Use(name=name, group="", table=table, drift=None, errors=each)
            use["group"] = self._group(use)
            uses.append(use)
        return uses

    def _group(self, use: Use) -> str:
        place = Place.of(use["name"])
        if place.layer is None:
            return _own_group(use)
        inner = (place.layer - 1) * _BANDS // max(1, self._layers - 2)  # The ends give -1 and 4.
        band = max(inner, -1) if place.layer < self._layers - 1 else _BANDS
        return f"{'feed-forward' if place.kind.startswith('ffn') else 'mixing'} {band}"


def _own_group(use: Use) -> str:
    return f"{'rows of ' * use['table']}{use['name']}"
