"""Refining: the loop's consumer that encodes each window's weights from their inputs."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from imatrix import interrupts
from imatrix.encode.jobs import (
    Job,
    Outcomes,
    Rounding,
    fitted_at_once,
    fitting_bytes,
    slab_rows,
)
from imatrix.encode.targets import Target
from imatrix.encode.tensor_types import at_the_ends
from imatrix.encode.writer import Writer, importances_of
from imatrix.errors import EngineError, ModelError, OptionError, OutputError
from imatrix.formats import provenance
from imatrix.formats.model import ModelHeader, read_model
from imatrix.matrix import Entry, Imatrix
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.pipeline import memory
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.drivers import Consumer, Loop, Passage
from imatrix.pipeline.identity import run_key
from imatrix.pipeline.messages import Copy
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.selection import select, sources_used
from imatrix.pipeline.session import ModelRunner
from imatrix.pipeline.stats import Chunk, ChunkStats
from imatrix.progress import Progress
from imatrix.stages.refine.fit import Fit
from imatrix.stages.refine.following import Follower
from imatrix.store import migrations
from imatrix.store.keys import Key, as_flags
from imatrix.store.outputs import free_bytes, on_disk, replacing_together
from imatrix.text.chunks import Corpus
from imatrix.units import byte_size

log = logging.getLogger(__name__)

METHOD = "refine 1"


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


def refining_options(keywords: Mapping[str, Any]) -> RunOptions:
    # Not "auto", which would let the clock decide the output's bytes.
    return RunOptions.of({"matmul": "narrow", **keywords})


def refining_key(model: ModelSpec, corpus: Corpus, options: RunOptions, recipe: Recipe) -> Key:
    facts = as_flags(recipe.affecting_results())
    facts["text's name"] = corpus.names  # It is in the output's header.
    facts["--process-output"] = None  # It follows from the recipe.
    return run_key(METHOD, model, corpus, options).extended(facts)


class Refining(Consumer):
    """The output grows in the checkpoint's folder, as its files "part N"."""

    def __init__(
        self,
        header: ModelHeader,
        recipe: Recipe,
        target: Target,
        corpus: Corpus,
        options: RunOptions,
    ) -> None:
        if not any(choice.converted and choice.block_size > 1 for choice in target.tensors):
            raise OptionError(
                f"{recipe.type} quantizes no tensor of {header.paths[0]}, so there is nothing to "
                "refine; leave out --refine."
            )
        self._converted = {choice.name for choice in target.tensors if choice.converted}
        # The head is refined too. It is never multiplied by, since only its input is needed.
        head = any(name in self._converted for name in header.head_names)
        options = dataclasses.replace(options, process_output=head)
        self._target, self._corpus, self._options = target, corpus, options
        self._model = ModelSpec(header, options)
        self._key = refining_key(self._model, corpus, options, recipe)
        self._bar = Progress(options.progress, f"Refining to {recipe.type}", unit="B")
        self._encoding_seconds = 0.0

    def execute(self) -> Refinement:
        options = self._options
        with contextlib.ExitStack() as stack:
            self._checkpoint = stack.enter_context(
                Checkpoint.of(self._target.paths[0], self._key, self._model.headers, options.resume)
            )
            self._state = state = self._checkpoint.state
            stack.enter_context(interrupts.deferred())
            self._runner = runner = ModelRunner(
                self._model, options, state.settings, consumer_bytes=self._encoder_bytes
            )
            stack.callback(runner.close)
            self._writer = stack.enter_context(
                Writer(self._model.header, runner.cores, options.launch, self._bar.advance)
            )
            text, ahead = itertools.tee(select(self._corpus, runner))
            if options.resume and not self._checkpoint.saved and (done := self._finished(ahead)):
                log.info("%s is finished already.", self._target.paths[0])
                return done
            runner.load()
            on_device = runner.setup.offloading and options.sums != "host"
            self._device = runner.setup.engine.device[0] if on_device else None
            state.settings = runner.settings
            del state.settings["threads"]  # The bytes do not depend on them.
            self._chunks = self._as_disk_allows(text)
            if self._checkpoint.saved:
                self._require_same_pass()
            try:
                self._work()
                self._publish()
            except BaseException:
                if self._checkpoint.saved:
                    folder = self._checkpoint.folder
                    log.warning("The same command goes on from the layers saved in %s.", folder)
                raise
        return self._summary()

    def _encoder_bytes(self, cores: int) -> int:
        tensors = [self._model.tensors[name] for name in self._model.matrices]
        slabs = 16 * cores * max(t.shape[0] * slab_rows(t.shape[0]) for t in tensors)
        return (
            memory.PROCESS
            + slabs
            + max(fitting_bytes(t) * fitted_at_once(t, cores) for t in tensors)
        )

    def _mark(self, chunks: Sequence[Chunk]) -> str:
        return f"{len(chunks)} {chunks[-1].digest} {self._key.without_text().digest()}"

    def _finished(self, text: Iterator[Chunk]) -> Refinement | None:
        """If the output is what this very run would write."""
        try:
            found = read_model(self._target.paths[0])
        except ModelError:
            return None
        mark = str(found.metadata.get(provenance.REFINED))
        count, _, rest = mark.partition(" ")
        tokens, _, run = rest.partition(" ")
        types = {name: tensor.type for name, tensor in found.tensors.items()}
        if not count.isdecimal() or types != {c.name: c.number for c in self._target.tensors}:
            return None
        chunks = list(itertools.islice(text, int(count) + 1))
        if chunks[-1].digest != tokens or not migrations.is_run(
            run, self._key, self._model.headers
        ):
            return None
        return Refinement(
            found.metadata[provenance.CHUNKS], list(self._corpus.names), [], {}, {}, 0
        )

    def _as_disk_allows(self, text: Iterator[Chunk]) -> list[Chunk]:
        """All chunks go through a window before any goes on, so all wait on disk together."""
        windows, sizes = zip(*self._runner.windows(), strict=True)
        self._cuts = [window.stop for window in windows]
        self._runner.allow_for(max(sizes))
        # Both models' carry at both ends of a window, and at each site the inputs and a carry.
        sites = self._runner.graph.sites
        carried = 4 * max(sizes) + max(
            sum(3 * site.nbytes for site in sites if site.node in window) for window in windows
        )
        uses = collections.Counter(site.weight for site in sites)
        carried += sum(site.nbytes for site in sites if uses[site.weight] > 1)
        output, free = (
            sum(c.nbytes for c in self._target.tensors),
            free_bytes(self._checkpoint.folder),
        )
        most = max(0, free - output) // (carried + 1)
        chunks = list(text if self._checkpoint.saved else itertools.islice(text, most + 1))
        if len(chunks) > most and not self._checkpoint.saved:
            remedy = f"add --chunks {most}" if most else "choose another output"
            raise OutputError(
                f"{self._target.paths[0]} needs {byte_size(output)} and, while it is refined, "
                f"{byte_size(carried)} for each chunk; its disk has "
                f"{byte_size(free)} free, so make room or {remedy}."
            )
        return chunks

    def _require_same_pass(self) -> None:
        """Layers that are encoded cannot take more text, so all chunks must be the same."""
        pending = self._state.pending
        if (pending or self._state.total).digest not in ("", self._chunks[-1].digest):
            raise self._checkpoint.refusal()
        if pending and pending.graph != self._runner.graph.digest:
            self._state.restart_pass()

    def _work(self) -> None:
        state = self._state
        if resumed := bool(state.pending or state.total.taken):
            log.info("Resuming after %d tensors.", len(self._outcomes))
            self._lay_out((state.pending.stats if state.pending else state.total).left_out)
        else:
            state.notes["outcomes"] = {}
        self._bar.total = self._model.nbytes - self._encoded_bytes()
        with self._bar:
            if not resumed:
                self._begin({})
            if not state.total.taken:
                Loop(self._runner, self._checkpoint, self).run(iter(self._chunks))
            self._bar.show("")
            rest = (c.name for c in self._target.tensors if c.name not in self._outcomes)
            self._write([self._job([name]) for name in rest])

    def _begin(self, left_out: Mapping[int, str]) -> None:
        parts = range(len(self._target.paths))
        self._state.files = {
            f"part {index}": self._checkpoint.new_file("part").name for index in parts
        }
        self._state.notes["outcomes"] = {}
        self._lay_out(left_out)
        # First, so that the layers can make up for their error.
        tables = self._converted & self._runner.graph.tables - self._runner.graph.owners.keys()
        self._write([self._job([name]) for name in sorted(tables)])

    def _lay_out(self, left_out: Mapping[int, str]) -> None:
        count, folder = len(self._chunks) - len(left_out), self._checkpoint.folder
        sources = sources_used(self._corpus, self._options, len(self._chunks), left_out)
        names = [source["name"] for source in sources]
        summary = Imatrix(chunk_count=count, datasets=names, metadata={"sources": sources})
        keys = provenance.keys(summary, None)
        keys[provenance.ENTRIES] = len(self._runner.graph.owners)
        keys[provenance.REFINED] = self._mark(self._chunks).encode()
        keys[provenance.BUILD] = self._runner.builds[0].encode()
        names = [self._state.files[f"part {n}"] for n in range(len(self._target.paths))]
        self._parts = [folder / name for name in names]
        with on_disk(folder):
            self._writer.lay_out([dataclasses.replace(self._target, paths=self._parts, keys=keys)])
        conversions = self._writer.job([c.name for c in self._target.tensors], {}).conversions
        self._places = {c.source.name: Copy(*c.places[0], c.type) for c in conversions}

    def advance(self, chunks: float) -> None:
        cut = self._state.pending.cut if self._state.pending else 0
        self._bar.show(f"part {1 + sum(stop <= cut for stop in self._cuts)} of {len(self._cuts)}")
        self._bar.advance(0)

    def take_window(self, passage: Passage, stats: ChunkStats) -> None:
        graph, state = self._runner.graph, self._state
        follower = Follower(self._runner, self._checkpoint, state.files, passage, self._copies)
        for site in (site for site in graph.sites if site.node in passage.window):
            sharing = [name for name, owner in graph.owners.items() if owner == site.weight]
            if not (names := [name for name in sharing if name in self._converted]):
                continue
            # Embeddings that are also the head must stay what the first layer was fitted to.
            shifted = not graph.tables.intersection(names) and not (site.join and sharing[1:])
            inputs = follower.observe(site, shifted)
            # A pass that is done again keeps the tensors that were finished.
            if inputs and not self._outcomes.keys() >= set(names):
                entry = self._all_sums(site.weight, stats)
                fit = Fit(inputs, self._options.matmul, self._device)
                self._write([self._job(names, entry, fit)])
                self._heed_device()
        follower.finish()
        unfinished = {name for name in stats.matrix if graph.last_use[name] >= passage.window.stop}
        kept = {name: stats.matrix[name] for name in unfinished}
        stats.drop_sums()
        stats.matrix = Imatrix(kept)

    def _all_sums(self, name: str, stats: ChunkStats) -> Entry:
        """With those of earlier windows, for a weight that is multiplied by more than once."""
        total, pending = Imatrix(), self._state.pending
        for matrix in (stats.matrix, pending.stats.matrix if pending else {}):
            if name in matrix:
                total.add(Imatrix({name: matrix[name]}))
        return total[name]

    def _copies(self, node: int) -> dict[str, Copy]:
        """The weights that are encoded by the time that a pass reaches `node`."""
        graph = self._runner.graph
        copies = {}
        for choice in self._target.tensors:
            name = choice.name
            passed = name not in graph.owners or graph.last_use[graph.owners[name]] < node
            if passed and name in self._outcomes and choice.converted and choice.block_size > 1:
                copies[name] = self._places[name]
        return copies

    def _heed_device(self) -> None:
        if self._device and (reason := self._writer.device_failure()):
            if self._options.sums == "device":
                raise EngineError(f"--sums device cannot work: {reason}; leave it out.")
            log.warning("Summing correlations on the host, which is slower, since %s.", reason)
            self._device = None

    def forget_pass(self, left_out: Mapping[int, str]) -> None:
        self._bar.advance(-self._encoded_bytes())
        self._state.pending = None
        self._begin(left_out)

    def state_changed(self) -> None:
        self._state.spans = {part.name: self._finished_spans(part) for part in self._parts}
        self._checkpoint.save()

    def _finished_spans(self, part: Path) -> list[tuple[int, int]]:
        """Its header, and the tensors that are encoded."""
        tensors = [c for c in self._target.tensors if self._places[c.name].path == part]
        spans = [(0, min((self._places[c.name].offset for c in tensors), default=0))]
        for choice in tensors:
            if choice.name in self._outcomes:
                spans.append((self._places[choice.name].offset, choice.nbytes))
        return spans

    def _job(
        self, names: Sequence[str], entry: Entry | None = None, rounding: Rounding | None = None
    ) -> Job:
        """Where refining cannot be done, llama-quantize's way with the imatrix of the same run."""
        first = self._model.tensors[names[0]]
        shape = first.matrices, first.shape[0]
        values = importances_of(entry, shape[1]) if entry else np.ones(shape, np.float32)
        return self._writer.job(names, {n: values for n in names if not at_the_ends(n)}, rounding)

    def _write(self, jobs: Sequence[Job]) -> None:
        started = time.monotonic()
        self._outcomes.update(self._writer.write(jobs))
        self._encoding_seconds += time.monotonic() - started

    @property
    def _outcomes(self) -> Outcomes:
        outcomes: Outcomes = self._state.notes["outcomes"]
        return outcomes

    def _encoded_bytes(self) -> int:
        return sum(self._model.tensors[name].nbytes for name in self._outcomes)

    def _publish(self) -> None:
        """The checkpoint stays whole until the output is safe."""
        self._model.require_unchanged()
        with replacing_together([self._target.paths]) as [files]:
            for part, file in zip(self._parts, files, strict=True):
                file.unlink()
                try:
                    file.hardlink_to(part)
                except OSError:  # Not every file system has links.
                    shutil.copyfile(part, file)
        self._checkpoint.remove()

    def _summary(self) -> Refinement:
        tensors, total = self._model.tensors, self._state.total
        names = [choice.name for choice in self._target.tensors if choice.name in self._outcomes]
        kept = self._outcomes
        return Refinement(
            chunks=total.good,
            datasets=list(self._corpus.names),
            refined=[name for name in names if sum(kept[name].values()) < tensors[name].matrices],
            standard={name: kept[name] for name in names if kept[name]},
            left_out=total.left_out,
            encoding_seconds=self._encoding_seconds,
        )
