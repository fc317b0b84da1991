"""One pass over the text, in which any number of models are refined side by side.

Each is a stream which follows the original through each window. It stops before each weight, so
that this is encoded before it is used. The models share the original's pass and its correlations,
so each has the same bytes in any company. The first one's checkpoint holds the pass.
"""

import collections
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from imatrix.encode.jobs import Conversion, Job
from imatrix.encode.tensor_types import at_the_ends
from imatrix.encode.writer import Writer, importances_of
from imatrix.errors import EngineError
from imatrix.matrix import Entry, Imatrix
from imatrix.pipeline.checkpoint import Pace
from imatrix.pipeline.drivers import Stage, drive
from imatrix.pipeline.messages import Copy, Site, Trial, Watch
from imatrix.pipeline.observations import Observations
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import Chunk, ChunkStats
from imatrix.pipeline.streams import Stream, Visit
from imatrix.progress import Progress
from imatrix.stages.refine.fit import Fit
from imatrix.stages.refine.output import GrowingModel

log = logging.getLogger(__name__)

_CARRY = "quantized carry"

#: For a model's header, given the chunks that are left out.
Keys = Callable[[GrowingModel, Mapping[int, str]], Mapping[str, bytes | int]]


class Ladder(Stage):
    def __init__(
        self,
        session: Session,
        writer: Writer,
        models: Sequence[GrowingModel],
        keys: Keys,
        bar: Progress,
    ) -> None:
        """The models are all new, or all saved with the same chunks left out."""
        super().__init__(bar)
        self._session = session
        self._writer = writer
        self._models = models
        self._keys = keys
        self._checkpoint = models[0].checkpoint
        self._streams = [_CARRY]
        self._streams += [f"{_CARRY} {model.checkpoint.key.digest()}" for model in models[1:]]
        self._pace = Pace()
        self._cuts = [window.stop for window, _ in session.windows()]
        self._sharing = collections.defaultdict[str, list[str]](list)
        for name, owner in session.graph.owners.items():
            self._sharing[owner].append(name)
        self._places = collections.defaultdict[str, list[int]](list)
        for site in session.graph.sites:
            self._places[site.weight].append(site.node)
        on_device = session.setup.offloading and session.options.sums != "host"
        self._device = session.setup.engine.device[0] if on_device else None
        self.encoding_seconds = 0.0

    def run(self, chunks: Sequence[Chunk]) -> None:
        """Publishes the models."""
        state = self._checkpoint.state
        if state.pending or state.total.taken:
            self._take_up()
        else:
            self.forget_pass({})
        if not state.total.taken:
            drive(self._session, self._checkpoint, self, chunks)
        self.bar.show("")
        self._write_standard(lambda model: model.conversions.keys() - model.outcomes.keys())
        for model in reversed(self._models):
            model.publish()

    def _take_up(self) -> None:
        state = self._checkpoint.state
        graph = self._session.graph
        log.info("Resuming after %d tensors.", len(self._models[0].outcomes))
        for role in [role for role in state.files if role.startswith(_CARRY)]:
            if role not in self._streams:  # It would fall behind.
                del state.files[role]
        cut = state.pending.cut if state.pending else 0
        passed = [name for name, owner in graph.owners.items() if graph.last_use[owner] < cut]
        for model, stream in zip(self._models[1:], self._streams[1:], strict=True):
            model.checkpoint.state.restart_pass()
            if stream not in state.files or model.unfinished(passed):
                state.restart_pass()  # The tensors that are finished stay.
        for model in self._models:
            model.lay_out(self._writer, self._keys(model, model.left_out))

    def forget_pass(self, left_out: Mapping[int, str]) -> None:
        for model in self._models:
            self.bar.advance(-model.encoded_bytes)
            model.start_afresh()
            model.lay_out(self._writer, self._keys(model, left_out))
        # First, so that the layers can make up for their error.
        graph = self._session.graph
        self._write_standard(lambda model: model.unfinished(graph.tables - graph.owners.keys()))

    def advance(self, tokens: int) -> None:
        """The bar counts the bytes that are encoded."""
        pending = self._checkpoint.state.pending
        passed = sum(stop <= pending.cut for stop in self._cuts) if pending else 0
        self.bar.show(f"part {passed + 1} of {len(self._cuts)}")
        self.bar.advance(0)

    def state_changed(self) -> None:
        state = self._checkpoint.state
        if state.pending and not self._pace.is_due():
            return
        with self._pace.saving():
            # The first is last, so that no model is behind the pass.
            for model in self._models[1:]:
                own = model.checkpoint.state
                own.total = state.total
                own.pending = None
                if state.pending:
                    own.pending = state.pending.restarted(state.pending.stats.left_out)
                model.save()
            self._models[0].save()

    def take_window(self, visit: Visit) -> ChunkStats:
        graph = self._session.graph
        window = visit.window
        sites = [site for site in graph.sites if site.node in window and self._takers(site)]
        watched = {site.node: self._watch(visit, site) for site in sites}
        stats, _ = visit.run_original(watched)
        streams = [visit.stream(name) for name in self._streams]
        weights = [name for name, nodes in graph.reads.items() if any(n in window for n in nodes)]
        for site in sites:
            if site.node == self._places[site.weight][-1]:
                self._fit(visit, site, watched[site.node], streams, weights, stats)
        if window.stop < graph.nodes:
            passed = self._passed(weights, window.stop)
            pairs = zip(self._models, streams, strict=True)
            visit.run([stream.leave(model.copies(passed)) for model, stream in pairs])
        unfinished = {n: e for n, e in stats.matrix.items() if graph.last_use[n] >= window.stop}
        return ChunkStats(Imatrix(unfinished))

    def _takers(self, site: Site) -> dict[int, list[str]]:
        """By each model's place, the tensors with the site's input that it still needs."""
        names = self._sharing[site.weight]
        needed = (model.unfinished(names) for model in self._models)
        return {place: some for place, some in enumerate(needed) if some}

    def _is_shifted(self, site: Site) -> bool:
        """Embeddings that are also the head must stay what the first layer was fitted to."""
        names = self._sharing[site.weight]
        if len(self._places[site.weight]) > 1 or (site.join and len(names) > 1):
            return False
        return self._session.graph.tables.isdisjoint(names)

    def _watch(self, visit: Visit, site: Site) -> Watch:
        if len(self._places[site.weight]) > 1:  # Its rows wait for those of later windows.
            path = self._checkpoint.new_file("inputs")
            self._checkpoint.state.files[f"rows at {site.node}"] = path.name
            return Watch(path)
        earlier = range(visit.window.start, site.node)
        order = sum(other.node in earlier for other in self._session.graph.sites)
        path = visit.file(f"original rows {order}", site.inputs)
        return Watch(path, joins=self._is_shifted(site) and site.join == visit.window.stop - 1)

    def _passed(self, weights: Iterable[str], node: int) -> list[str]:
        """Those that are encoded by the time that a pass reaches `node`."""
        graph = self._session.graph
        owners = graph.owners
        return [n for n in weights if n not in owners or graph.last_use[owners[n]] < node]

    def _fit(
        self,
        visit: Visit,
        site: Site,
        watch: Watch,
        streams: Sequence[Stream],
        weights: Sequence[str],
        stats: ChunkStats,
    ) -> None:
        files = [watch.path]
        if len(places := self._places[site.weight]) > 1:
            names = (self._checkpoint.state.files.pop(f"rows at {node}", None) for node in places)
            files = [self._checkpoint.folder / name for name in names if name]
        importances = importances_of(self._all_sums(site.weight, stats), self._columns(site))
        passed = self._passed(weights, site.node)
        trials: list[Trial] = []
        conversions = []
        for place, names_of_model in self._takers(site).items():
            model = self._models[place]
            variant = None
            if self._is_shifted(site):
                variant = len(trials)
                trials.append(self._up_to(site, watch, streams[place], model.copies(passed)))
            for name in names_of_model:
                given = None if at_the_ends(name) else importances
                conversions.append(
                    model.conversions[name]._replace(importances=given, variant=variant)
                )
        variants = [Observations([trial.watched[site.node].path]) for trial in trials]
        fit = Fit(Observations(files), variants, self._session.options.matmul, self._device)
        import os

        if os.environ.get("OWN") and trials:
            visit.run(trials)
            for v, own in enumerate(variants):
                self._write(
                    [Job([c for c in conversions if c.variant == v], fit._replace(original=own))]
                )
            return
        self._write([Job(conversions, fit)], lambda: visit.run(trials))
        self._heed_device()

    def _up_to(self, site: Site, watch: Watch, stream: Stream, copies: Mapping[str, Copy]) -> Trial:
        """Writes the site's inputs in the stream's model, and what they lack there."""
        visit = stream.visit
        rows = visit.file(f"rows of {stream.name}", site.inputs + site.lacking)
        trial = stream.trial(site.node, copies)
        # What takes no multiplication is quicker to do again than to keep.
        if any(other.node in trial.nodes for other in self._session.graph.sites):
            trial = stream.stop_at(site, trial)
        if not watch.joins:
            return trial._replace(watched={site.node: Watch(rows, original=watch.path)})
        return trial._replace(
            nodes=range(trial.nodes.start, visit.window.stop),
            cut=site.node,
            watched={site.node: Watch(rows, joins=True)},
            original=visit.target,
        )

    def _columns(self, site: Site) -> int:
        return self._session.model.tensors[site.weight].shape[0]

    def _all_sums(self, name: str, stats: ChunkStats) -> Entry:
        """With those of earlier windows, for a weight that is multiplied by more than once."""
        total = Imatrix()
        pending = self._checkpoint.state.pending
        for matrix in (stats.matrix, pending.stats.matrix if pending else {}):
            if name in matrix:
                total.add(Imatrix({name: matrix[name]}))
        return total[name]

    def _write_standard(self, chosen: Callable[[GrowingModel], Iterable[str]]) -> None:
        by_name = collections.defaultdict[str, list[Conversion]](list)
        for model in self._models:
            for name in sorted(chosen(model)):
                conversion = model.conversions[name]
                shape = conversion.source.matrices, conversion.source.shape[0]
                even = None if at_the_ends(name) else np.ones(shape, np.float32)
                by_name[name].append(conversion._replace(importances=even))
        self._write([Job(conversions) for conversions in by_name.values()])

    def _write(self, jobs: Sequence[Job], meanwhile: Callable[[], None] = lambda: None) -> None:
        started = time.monotonic()
        jobs = [job._replace(conversions=self._merged(job.conversions)) for job in jobs]
        written = self._writer.write(jobs, meanwhile)
        for model in self._models:
            model.take(written)
        self.encoding_seconds += time.monotonic() - started

    def _merged(self, conversions: Iterable[Conversion]) -> list[Conversion]:
        """What comes out the same in several models is encoded once."""
        merged: dict[tuple[str, int, int | None], Conversion] = {}
        for each in conversions:
            same = each.source.name, each.type, each.variant
            if same in merged:
                each = each._replace(places=merged[same].places + each.places)
                self.bar.advance(each.source.nbytes)
            merged[same] = each
        return list(merged.values())

    def _heed_device(self) -> None:
        if self._device and (reason := self._writer.device_failure()):
            if self._session.options.sums == "device":
                raise EngineError(f"--sums device cannot work: {reason}; leave it out.")
            log.warning("Summing correlations on the host, which is slower, since %s.", reason)
            self._device = None
