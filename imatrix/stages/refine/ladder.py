"""One pass over the text, in which any number of models are refined side by side.

Each is a stream which follows the original through each window. It stops before the weights that
end a block, so that these make up for its errors. The others are fitted to the original's inputs,
once for all models. While the encoder works for one model, the next one's stream runs. Each has
the same bytes in any company. The first one's checkpoint holds the pass.
"""

import bisect
import collections
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imatrix.encode.jobs import Conversion, Job, Written
from imatrix.encode.tensor_types import at_the_ends
from imatrix.encode.writer import Writer, importances_of
from imatrix.matrix import Entry, Imatrix
from imatrix.pipeline.checkpoint import SaveTimer
from imatrix.pipeline.drivers import Stage, drive
from imatrix.pipeline.messages import Copy, Site, Watch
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


class _Original(NamedTuple):
    """What the original model has left of its way through a window."""

    target: Path
    sites: list[Site]  # Those that some model needs.
    watched: dict[int, Watch]
    stats: ChunkStats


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
        self._saves = SaveTimer()
        self._cuts = [window.stop for window, _ in session.windows()]
        self._sharing = collections.defaultdict[str, list[str]](list)
        for name, owner in session.graph.owners.items():
            self._sharing[owner].append(name)
        self._places = collections.defaultdict[str, list[int]](list)
        for site in session.graph.sites:
            self._places[site.weight].append(site.node)
        by_block = {bisect.bisect(session.graph.joins, s.node): s.node for s in session.graph.sites}
        self._last_of_blocks = set(by_block.values())
        self._device = session.correlating_device()
        #: For each model, the encoding that its stream must wait for.
        self._started: dict[GrowingModel, Future[Written]] = {}
        self._ahead: _Original | None = None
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
            self._wait_for(model)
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
        if state.pending and not self._saves.is_due():
            return
        with self._saves.saving():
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
        if not self._ahead or self._ahead.target != visit.target:
            self._ahead = self._original(visit)
        _, sites, watched, stats = self._ahead
        started = time.monotonic()
        streams = dict(zip(self._models, map(visit.stream, self._streams), strict=True))
        weights = [name for name, nodes in graph.reads.items() if any(n in window for n in nodes)]
        for site in sites:
            original = watched.get(site.node)
            if self._is_shifted(site):
                for model in self._needing(site):
                    copies = self._copies(model, weights, site.node)
                    inputs = self._observe(site, streams[model], copies, original)
                    self._start([model], site, inputs, stats)
            elif original and site.node == self._places[site.weight][-1]:
                self._start(self._needing(site), site, self._all_rows(site, original), stats)
        # Fitting seldom keeps all cores busy, so the next window begins meanwhile.
        if self._started and (following := visit.following()):
            self._ahead = self._original(following)
        for model, stream in streams.items():
            copies = self._copies(model, weights, window.stop)
            if window.stop < graph.nodes:
                visit.run(stream.leave(copies))
        if self._device:
            self._session.heed_device(self._writer.device_failure())
        self.encoding_seconds += time.monotonic() - started
        unfinished = {n: e for n, e in stats.matrix.items() if graph.last_use[n] >= window.stop}
        return ChunkStats(Imatrix(unfinished))

    def _original(self, visit: Visit) -> _Original:
        every = self._session.graph.sites
        sites = [site for site in every if site.node in visit.window and self._needing(site)]
        watched = {s.node: self._watch(visit, s) for s in sites if not self._joins(visit, s)}
        return _Original(visit.target, sites, watched, visit.run_original(watched)[0])

    def _needing(self, site: Site) -> list[GrowingModel]:
        return [model for model in self._models if model.unfinished(self._sharing[site.weight])]

    def _joins(self, visit: Visit, site: Site) -> bool:
        """Whether the site makes up for the residual stream's drift."""
        return self._is_shifted(site) and site.join == visit.window.stop - 1

    def _is_shifted(self, site: Site) -> bool:
        """Otherwise all models take the original's inputs.

        Embeddings that are also the head must stay what the first layer was fitted to.
        """
        names = self._sharing[site.weight]
        if len(self._places[site.weight]) > 1 or (site.join and len(names) > 1):
            return False
        ends_block = site.join or site.node in self._last_of_blocks
        return bool(ends_block) and self._session.graph.tables.isdisjoint(names)

    def _watch(self, visit: Visit, site: Site) -> Watch:
        if len(self._places[site.weight]) > 1:  # Its rows wait for those of later windows.
            path = self._checkpoint.new_file("inputs")
            self._checkpoint.state.files[f"rows at {site.node}"] = path.name
            return Watch(path)
        earlier = range(visit.window.start, site.node)
        order = sum(other.node in earlier for other in self._session.graph.sites)
        turn = bisect.bisect(self._cuts, site.node) % 2  # The window before may still need its own.
        return Watch(visit.file(f"original rows {turn} {order}", site.inputs))

    def _all_rows(self, site: Site, last: Watch) -> Observations:
        places = self._places[site.weight]
        if len(places) == 1:
            return Observations([last.path])
        names = (self._checkpoint.state.files.pop(f"rows at {node}", None) for node in places)
        return Observations([self._checkpoint.folder / name for name in names if name])

    def _copies(self, model: GrowingModel, weights: Iterable[str], node: int) -> dict[str, Copy]:
        """Waits for those that are encoded by the time that a pass reaches `node`."""
        self._wait_for(model)
        graph = self._session.graph
        owners = graph.owners
        return model.copies(
            n for n in weights if n not in owners or graph.last_use[owners[n]] < node
        )

    def _observe(
        self, site: Site, stream: Stream, copies: Mapping[str, Copy], original: Watch | None
    ) -> Observations:
        """The site's inputs in the stream's model. Without the original's, it is the drift's."""
        visit = stream.visit
        rows = visit.file(f"rows of {stream.name}", site.inputs + site.lacking)
        trial = stream.trial(site.node, copies)
        # What takes no multiplication is quicker to do again than to keep.
        if any(other.node in trial.nodes for other in self._session.graph.sites):
            trial = stream.stop_at(site, trial)
        if original:
            trial = trial._replace(watched={site.node: Watch(rows, original.path)})
        else:
            trial = trial._replace(
                nodes=range(trial.nodes.start, visit.window.stop),
                cut=site.node,
                watched={site.node: Watch(rows)},
                original=visit.target,
            )
        visit.run(trial)
        return Observations([rows])

    def _start(
        self, models: Sequence[GrowingModel], site: Site, inputs: Observations, stats: ChunkStats
    ) -> None:
        """Where fitting fails, the sums guide the standard encoding."""
        columns = self._session.model.tensors[site.weight].shape[0]
        importances = importances_of(self._all_sums(site.weight, stats), columns)
        conversions = []
        for model in models:
            self._wait_for(model)
            for name in model.unfinished(self._sharing[site.weight]):
                given = None if at_the_ends(name) else importances
                conversions.append(model.conversions[name]._replace(importances=given))
        fit = Fit(inputs, self._session.options.matmul, self._device)
        started = self._writer.start([Job(self._merged(conversions), fit)])
        self._started |= dict.fromkeys(models, started)

    def _wait_for(self, model: GrowingModel) -> None:
        if model in self._started:
            model.take(self._writer.finish(self._started.pop(model)))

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
        started = time.monotonic()
        written = self._writer.write([Job(self._merged(each)) for each in by_name.values()])
        for model in self._models:
            model.take(written)
        self.encoding_seconds += time.monotonic() - started

    def _merged(self, conversions: Iterable[Conversion]) -> list[Conversion]:
        """What comes out the same in several models is encoded once."""
        merged: dict[tuple[str, int], Conversion] = {}
        for each in conversions:
            first = merged.setdefault((each.source.name, each.type), each._replace(places=[]))
            if first.places:
                self.bar.advance(each.source.nbytes)
            first.places.extend(each.places)
        return list(merged.values())
