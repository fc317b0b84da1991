"""A model and a text -> a quantized model: a window of layers is run, encoded, and let go."""

import contextlib
import dataclasses
import itertools
import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from imatrix.collection import checkpoint, identity, resuming
from imatrix.collection.ledger import Ledger
from imatrix.collection.options import Options
from imatrix.collection.selection import select
from imatrix.collection.setup import Subject
from imatrix.collection.streaming import Streamer
from imatrix.collection.tally import Chunk, Tally
from imatrix.corpus.chunks import Corpus
from imatrix.engine.process import Remote
from imatrix.engine.recipe import Choice, Recipe
from imatrix.errors import OptionError, OutputError
from imatrix.formats.header import ALIGNMENT
from imatrix.formats.model import ModelHeader
from imatrix.formats.writing import on_disk
from imatrix.ggml_types import FILE_TYPES, TENSOR_TYPES
from imatrix.matrix import Imatrix
from imatrix.progress import Progress
from imatrix.quantizing import encoding, provenance, refine_state
from imatrix.quantizing.refine_crew import RefiningCrew
from imatrix.quantizing.refine_jobs import Conversion, Inputs, Job, Refinement
from imatrix.quantizing.refine_state import State, new_name

log = logging.getLogger(__name__)

_ENCODER = "imatrix.quantizing.refine_encoder:Encoder"


class Refining:
    def __init__(
        self,
        model: ModelHeader,
        recipe: Recipe,
        choices: Sequence[Choice],
        outputs: Sequence[Path],
        corpus: Corpus,
        options: Options,
    ) -> None:
        if not any(choice.converted and choice.block_size > 1 for choice in choices):
            raise OptionError(
                f"{recipe.type} quantizes no tensor of {model.paths[0]}, so there is nothing to "
                "refine; leave out --refine."
            )
        self._choices = {choice.name: choice for choice in choices}
        # The head is refined too. It is never multiplied by, since only its input is needed.
        head = any(self._choices[name].converted for name in model.head_names)
        options = dataclasses.replace(options, process_output=head)
        self._recipe, self._outputs, self._corpus, self._options = recipe, outputs, corpus, options
        self._subject = subject = Subject(model.paths[0], options)
        self._folder = checkpoint.folder_for(outputs[0])
        self._identity = identity.identify(subject, corpus, options)
        self._identity["text's name"] = list(corpus.names)  # It is in the output's header.
        self._identity["options"] |= _flags(recipe)
        del self._identity["options"]["process_output"]  # It follows from those.
        self._bar = Progress(options.progress, f"Refining to {recipe.type}", unit="B")
        self._encoding_seconds, self._saved = 0.0, False

    def execute(self) -> Refinement:
        resumed = self._find_checkpoint()
        with contextlib.ExitStack() as stack:
            stack.callback(refine_state.tidy, self._folder)
            self._crew = crew = RefiningCrew(self._subject, self._options)
            stack.callback(crew.close)
            threads, verbose = crew.settings["threads"], self._options.verbose
            self._encoder = stack.enter_context(
                Remote(_ENCODER, threads, verbose=verbose, on_report=self._bar.advance)
            )
            text = select(self._corpus, crew)
            crew.load()
            self._streamer = Streamer(crew, self._folder, lambda chunks: None)
            self._windows, sizes = zip(*self._streamer.windows(0), strict=True)
            carried = sum(sorted(sizes)[-2:])
            crew.allow_for(carried // 2)
            self._chunks = self._as_disk_allows(text, carried, resumed is not None)
            self._identity |= {
                "tokenized text": self._chunks[-1].digest,
                "engine": crew.graph.digest,
            }
            if resumed:
                identity.require_same(resumed.identity, self._identity, self._folder)
            try:
                state = self._work(resumed or self._begin({}))
            except BaseException:
                if resumed or self._saved:
                    log.warning("--resume goes on from the layers saved in %s.", self._folder)
                raise
            with encoding.staging(self._outputs, 0) as files:
                for part, file in zip(state.parts, files, strict=True):
                    shutil.move(self._folder / part, file)
                refine_state.remove(self._folder)
        return self._summary(state)

    def _find_checkpoint(self) -> State | None:
        if not refine_state.exists(self._folder):
            return None
        if not self._options.resume:
            resuming.warn_of_replacing(self._folder)
            return None
        found = refine_state.load(self._folder)
        identity.require_same(found.identity, self._identity, self._folder)
        log.info("Resuming after %d tensors.", len(found.outcomes))
        return found

    def _as_disk_allows(self, text: Iterator[Chunk], carried: int, resumed: bool) -> list[Chunk]:
        """All chunks go through a window before any goes on, so all wait on disk together."""
        output = sum(choice.nbytes for choice in self._choices.values())
        with on_disk(self._folder):
            free = shutil.disk_usage(self._folder).free
        most = max(0, free - output) // (carried + 1)
        chunks = list(text if resumed else itertools.islice(text, most + 1))
        if len(chunks) > most and not resumed:
            remedy = f"add --chunks {most}" if most else "choose another output"
            raise OutputError(
                f"{self._outputs[0]} needs {output / 1e6:,.0f} MB and, while it is refined, "
                f"{carried / 1e6:,.0f} MB for each chunk; its disk has "
                f"{free / 1e6:,.0f} MB free, so make room or {remedy}."
            )
        return chunks

    def _work(self, state: State) -> State:
        tensors, windows = self._subject.tensors, self._windows
        self._bar.total = sum(t.nbytes for n, t in tensors.items() if n not in state.outcomes)
        with self._bar:
            self._lay_out(state)
            while window := next((w for w in windows if w.stop > state.cut), None):
                title = f"part {windows.index(window) + 1} of {len(windows)}"
                state = self._pass(state, range(state.cut, window.stop), title)
                refine_state.save(self._folder, state)
                self._saved = True
            self._bar.show("")
            rest = [name for name in self._choices if name not in state.outcomes]
            self._encode(state, [Job([self._conversions[name]]) for name in rest])
        return state

    def _begin(self, left_out: dict[int, str]) -> State:
        return State(self._identity, [new_name("part") for _ in self._outputs], left_out)

    def _lay_out(self, state: State) -> None:
        """Finds each tensor's place in the output, and makes the files if they are new."""
        tensors, paths = self._subject.tensors, self._subject.header.paths
        parts: list[list[Choice]] = [[] for _ in self._outputs]
        for name, choice in self._choices.items():
            parts[paths.index(tensors[name].path) if self._recipe.keep_split else 0].append(choice)
        kinds = {
            name: TENSOR_TYPES[choice.type] if choice.converted else tensors[name].type
            for name, choice in self._choices.items()
        }
        listings = [[(c.name, kinds[c.name], tensors[c.name].shape) for c in p] for p in parts]
        count = len(self._chunks) - len(state.left_out)
        keys = provenance.keys(Imatrix(chunk_count=count, datasets=self._corpus.names), None)
        keys["quantize.imatrix.entries_count"] = len(self._crew.graph.owners)
        file_type = FILE_TYPES[self._recipe.type]
        headers = self._encoder.call("headers", paths[0], file_type, listings, keys)

        self._conversions: dict[str, Conversion] = {}
        for name, part, header in zip(state.parts, parts, headers, strict=True):
            path, offset = self._folder / name, len(header)
            for choice in part:
                source, kind = tensors[choice.name], kinds[choice.name]
                target = dataclasses.replace(
                    source, type=kind, path=path, offset=offset, nbytes=choice.nbytes
                )
                self._conversions[choice.name] = Conversion(source, target)
                offset += choice.nbytes + -choice.nbytes % ALIGNMENT
            with on_disk(self._folder), path.open("ab") as file:
                if not file.tell():
                    file.write(header)
                    file.truncate(offset)

    def _pass(self, state: State, window: range, title: str) -> State:
        """Takes all chunks through a window, and encodes the weights whose inputs are complete."""
        good = [chunk for chunk in self._chunks if chunk.number not in state.left_out]
        carry, total = new_name("carry"), Tally()
        for tally in self._streamer.through(window, good, state.carry, carry):
            total.add(tally)
            tally.products = {}  # Now, since the generators hold on to it until the next comes.
            self._bar.show(title)
            self._bar.advance(0)
        if total.left_out:
            self._bar.advance(-sum(self._subject.tensors[name].nbytes for name in state.outcomes))
            return self._without(state.left_out, total.left_out)

        graph, jobs, waiting = self._crew.graph, [], dict(state.waiting)
        for owner, products in total.products.items():
            names = [name for name, its in graph.owners.items() if its == owner]
            names = [name for name in names if self._choices[name].converted]
            if not names:
                continue
            inputs = Inputs(products, total.matrix[owner].squares, total.matrix[owner].counts)
            if owner in waiting:
                refine_state.add_inputs(self._folder, waiting.pop(owner), inputs)
            if graph.last_use[owner] in window:
                jobs.append(Job([self._conversions[name] for name in names], inputs))
            else:
                waiting[owner] = refine_state.save_inputs(self._folder, inputs)
        self._encode(state, jobs)
        return dataclasses.replace(state, cut=window.stop, carry=carry, waiting=waiting)

    def _without(self, earlier: dict[int, str], found: dict[int, str]) -> State:
        """Earlier windows have summed the chunks that are not finite, so all begins again."""
        left_out = earlier | found
        with contextlib.closing(Ledger(self._subject, Tally(left_out=left_out))) as ledger:
            ledger.report(Tally(left_out=found))
            if len(left_out) == len(self._chunks):
                raise ledger.non_finite("every chunk")
        state = self._begin(left_out)
        self._lay_out(state)
        return state

    def _encode(self, state: State, jobs: Sequence[Job]) -> None:
        started = time.monotonic()
        state.outcomes |= self._encoder.call("encode", jobs)
        self._encoding_seconds += time.monotonic() - started

    def _summary(self, state: State) -> Refinement:
        tensors = self._subject.tensors
        outcomes = {name: state.outcomes[name] for name in self._choices if name in state.outcomes}
        return Refinement(
            chunks=len(self._chunks) - len(state.left_out),
            datasets=list(self._corpus.names),
            refined=[n for n, kept in outcomes.items() if sum(kept.values()) < tensors[n].matrices],
            standard={name: kept for name, kept in outcomes.items() if kept},
            left_out=state.left_out,
            encoding_seconds=self._encoding_seconds,
        )


def _flags(recipe: Recipe) -> dict[str, Any]:
    flags = dataclasses.asdict(recipe)
    flags["tensor_type"] = " ".join(map("=".join, flags.pop("tensor_types"))) or None
    return flags
