"""The steps of one model's release: the files of each, their size, and each one's key."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from imatrix.encode import validate
from imatrix.errors import MismatchError, OutputError
from imatrix.formats import imatrices, names
from imatrix.formats.model import ModelHeader, read_model
from imatrix.options.collect import CollectOptions
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.pipeline.model import CHUNK_SIZE, ModelSpec
from imatrix.stages.allocate import sizes
from imatrix.stages.collect.run import Collecting
from imatrix.stages.evaluate import bases, divergence, subjects
from imatrix.stages.refine.run import refining_key
from imatrix.stages.sensitivity.run import measuring_key
from imatrix.store import digests
from imatrix.store.digests import Stamp
from imatrix.store.keys import Key, as_flags
from imatrix.store.outputs import is_same_file, spare_inputs
from imatrix.text.chunks import Corpus
from imatrix.workers.process import Remote
from imatrix.workflows.batch import Request, foresee
from imatrix.workflows.release.inventory import Inventory, Step
from imatrix.workflows.release.order import Order, Wanted
from imatrix.workflows.release.sources import Obtained

if TYPE_CHECKING:
    from imatrix.engine.inspector import Inspector

_LEAST_BYTES_A_TOKEN = 2  # Of a file of text.
_MOST_BYTES_A_TOKEN = 6
_BYTES_A_TENSOR = {"sensitivities": 2000, "recipe": 50}


@dataclass(frozen=True)
class ModelSteps:
    wanted: Wanted
    recipe: Recipe
    quantizes: bool
    """False for a type such as BF16, which takes no calibration."""
    making: Step
    scoring: Step
    planning: Step | None = None


class Steps:
    """Refuses what cannot be quantized."""

    def __init__(self, order: Order, name: str, source: Obtained, inventory: Inventory) -> None:
        self._order = order
        self.name = name
        self._inventory = inventory
        self.header: ModelHeader = read_model(source.model, order.run.progress)
        others = [*order.corpus.paths, *order.test.corpus.paths, *source.projectors]
        self._stamps = {path: Stamp.of(path) for path in others}
        self.given = imatrices.load(order.imatrix) if order.imatrix else None
        #: The files that go into the release as they are.
        self.copies = {
            self._copying(f"projector {path.name}", path, path.name): path
            for path in source.projectors
        }
        self.imatrix = self._imatrix()
        #: The sensitivities that the user has from an earlier run.
        self.measured = order.known_sensitivities(self.header)
        self.base = Step(f"{name} base", self._testing_key, nbytes=self._base_bytes())
        self.sensitivities = Step(
            f"{name} sensitivities",
            self._measuring_key,
            [sensitivities_name(name)],
            _BYTES_A_TENSOR["sensitivities"] * len(self.header.tensors),
        )
        engine: Remote[Inspector] = Remote("imatrix.engine.inspector:Inspector", order.run.launch)
        with engine:  # It starts while the types are chosen.
            self.models = [*self._stock(), *self._planned()]
            self.build = engine.call(lambda it: it.build_name())
        self.chart = Step(f"{name} chart", lambda: Key(""), [f"{name}-divergence.svg"])

    def with_files(self) -> Iterator[tuple[str, Step]]:
        """Each with the kind of its file, in the order of the work."""
        yield "imatrix", self.imatrix
        if plans := [model.planning for model in self.models if model.planning]:
            yield "sensitivities", self.sensitivities
            yield from (("recipe", step) for step in plans)
        yield from (("model", model.making) for model in self.models)
        yield from (("projector", step) for step in self.copies if step is not self.imatrix)

    def is_in_place(self, step: Step) -> bool:
        """Whether the file to be copied lies in the release's folder to begin with."""
        source = self.copies.get(step)
        return bool(source and is_same_file(source, self._inventory.folder / step.files[0]))

    def is_done(self, step: Step) -> bool:
        return self.is_in_place(step) or self._inventory.is_done(step)

    def paths(self, step: Step) -> list[Path]:
        """Of a step that is done."""
        if self.is_in_place(step):
            return [self._inventory.folder / step.files[0]]
        return self._inventory.paths(step)

    def require_unchanged(self) -> None:
        """What was made from a file that changed meanwhile is not what its key says."""
        self.header.require_unchanged()
        for path, stamp in self._stamps.items():
            with contextlib.suppress(OSError):
                if Stamp.of(path) != stamp:
                    raise MismatchError(f"{path} was changed during the release; run it again.")

    def require_free_names(self) -> None:
        """Refuses any output that would replace a file of the user's, or of another kind."""
        order, inventory = self._order, self._inventory
        inputs = [*self.header.paths, *order.corpus.paths, *order.test.corpus.paths]
        for step in (*(step for _, step in self.with_files()), self.chart):
            if self.is_in_place(step):
                continue
            for path in (*inventory.paths(step), *(inventory.folder / n for n in step.files)):
                spare_inputs(path, inputs)
            inventory.require_free(step)
        if self.given and self.is_in_place(self.imatrix) and imatrices.names_folders(self.given):
            raise OutputError(
                f"{order.imatrix} names private folders or datasets, and would be published as it "
                "is; move it out of the release's folder, which then gets a copy without them."
            )

    def refining_bytes(self) -> int:
        """The least that refining keeps on disk, where all chunks wait between two layers."""
        run, header = self._order.run, self.header
        size = run.ctx_size or CHUNK_SIZE
        text = sum(path.stat().st_size for path in self._order.corpus.paths)
        limits = filter(None, [run.chunks, text // _MOST_BYTES_A_TOKEN // size])
        widths = [header.tensors[name].shape[0] for name in header.needing_entries()] or [0]
        return min(limits, default=1) * size * 4 * (4 * min(widths) + 3 * max(widths))

    @cached_property
    def collecting(self) -> CollectOptions:
        """A plan counts on an entry for the head. An imatrix that has one stays without a plan."""
        record = self._inventory.work.records.get(self.imatrix.name)
        with_head = replace(self._order.collecting, process_output=True)
        if self._order.sizes or (record and record.key == self._collecting_key(with_head)):
            return with_head
        return self._order.collecting

    def _collecting_key(self, options: CollectOptions) -> Key:
        return self._calibrated(Collecting(self.header, self._order.corpus, options).key)

    def _measuring_key(self) -> Key:
        """With --sensitivities, that file is the measurement, and the release has a copy."""
        key = measuring_key(self.header, self._order.corpus, self._order.run)
        if self.measured and self.measured.key != key:
            return Key("copy 1", digests.of_value(asdict(self.measured)))
        return self._calibrated(key)

    def _copying(self, name: str, source: Path, file: str) -> Step:
        def key() -> Key:
            return Key("copy 1", self._inventory.digest(source), {"file's name": file})

        return Step(name, key, [file], source.stat().st_size)

    def _imatrix(self) -> Step:
        name = f"{self.name} imatrix"
        if (given := self._order.imatrix) and self.given is not None:
            self._stamps[given] = Stamp.of(given)
            file = imatrix_name(self.name, f".{self.given.format}")
            step = self._copying(name, given, file)
            self.copies[step] = given
            return step
        tensors = (self.header.tensors[name] for name in self.header.needing_entries())
        nbytes = sum(8 * tensor.shape[0] * tensor.matrices for tensor in tensors)
        files = [imatrix_name(self.name)]
        return Step(name, lambda: self._collecting_key(self.collecting), files, nbytes)

    def _stock(self) -> Iterator[ModelSteps]:
        order, header = self._order, self.header
        stock = [each for each in order.wanted if not each.size]
        requests = [Request(w.recipe, names.file_name(self.name, w.tag)) for w in stock]
        targets = foresee(header, requests, with_imatrix=True, launch=order.run.launch)
        given = None if order.refine else self.given
        for wanted, target in zip(stock, targets, strict=True):
            # An imatrix that is still to be collected has the entries that refining would.
            label = str(order.imatrix)
            validate.vet(header, wanted.recipe, target.tensors, given, label, refine=given is None)
            quantizes = any(each.converted and each.block_size > 1 for each in target.tensors)
            files = [path.name for path in target.paths]
            yield self._model(wanted, files, target.nbytes + sizes.overhead(header), quantizes)

    def _planned(self) -> Iterator[ModelSteps]:
        for wanted in self._order.wanted:
            if not wanted.size:
                continue
            nbytes = self._order.planner(self.header, wanted.recipe).most_bytes(wanted.size)
            planning = Step(
                f"{self.name} recipe {wanted.tag}",
                partial(self._planning_key, wanted),
                [recipe_name(self.name, wanted.tag)],
                _BYTES_A_TENSOR["recipe"] * len(self.header.tensors),
            )
            files = [names.file_name(self.name, wanted.tag)]
            yield self._model(wanted, files, nbytes, True, planning)

    def _planning_key(self, wanted: Wanted) -> Key:
        facts = as_flags(replace(wanted.recipe, split_max_size=None).affecting_results())
        facts["--size"] = wanted.size
        facts["--only-types"] = self._order.planning.given().get("only_types")
        facts["--refine"] = wanted.refined
        facts["measurement"] = self.sensitivities.key.digest()
        return Key("plan 1", self.header.fingerprint, facts)

    def _model(
        self,
        wanted: Wanted,
        files: list[str],
        nbytes: int,
        quantizes: bool,
        planning: Step | None = None,
    ) -> ModelSteps:
        order, recipe = self._order, wanted.recipe
        if nbytes <= (recipe.split_max_size or 0):  # Then another limit is no reason to redo it.
            recipe = replace(recipe, split_max_size=None)

        def making_key() -> Key:
            facts = {"files": files, "plan": planning and planning.key.digest()} | self._engine
            if wanted.refined:
                key = self._calibrated(refining_key(self.header, order.corpus, order.run, recipe))
                return key.extended(facts)
            if quantizes:
                facts["imatrix"] = self.imatrix.key.digest()
            facts |= as_flags(recipe.affecting_results())
            return Key("quantize 1", self.header.fingerprint, facts)

        def scoring_key() -> Key:
            made = self._inventory.work.records[making.name].outputs
            return self.base.key.extended({"files": list(made.values())})

        making = Step(f"{self.name} model {wanted.tag}", making_key, files, nbytes)
        scoring = Step(f"{self.name} score {wanted.tag}", scoring_key)
        return ModelSteps(wanted, recipe, quantizes, making, scoring, planning)

    @property
    def _engine(self) -> dict[str, Any]:
        """The same llama.cpp, compiled again or elsewhere, is no reason to start over."""
        return {"build of llama.cpp": self.build.partition(", library")[0]}

    def _whole_text(self, corpus: Corpus) -> dict[str, Any]:
        """A stage compares tokens as it runs. A release must know without running it."""
        files = list(map(self._inventory.digest, corpus.paths))
        return {"whole text": digests.of_value([corpus.names, files])}

    @cached_property
    def _calibration(self) -> dict[str, Any]:
        texts = self._order.texts
        listed = ascii(texts) if isinstance(texts, str | list | tuple) else None
        given = [listed, self._order.corpus.content_digest()]
        return self._whole_text(self._order.corpus) | {"texts": digests.of_value(given)}

    def _calibrated(self, key: Key) -> Key:
        return key.extended(self._calibration | self._engine)

    def _testing_key(self) -> Key:
        order = self._order
        run = order.run
        options = RunOptions(chunks=order.test_chunks, ctx_size=run.ctx_size, engine=run.engine)
        key = ModelSpec(self.header, options).key(subjects.METHOD, order.test.corpus)
        facts = self._whole_text(order.test.corpus) | self._engine
        return key.extended(facts | {"file's name": self.header.paths[0].name})

    def _base_bytes(self) -> int:
        """The predictions of the model before quantizing, which are kept for later runs."""
        order = self._order
        size = order.run.ctx_size or CHUNK_SIZE
        vocabulary = self.header.array_lengths.get("tokenizer.ggml.tokens", 1)
        facts = bases.Facts("", vocabulary, width=divergence.width(vocabulary))
        text = sum(path.stat().st_size for path in order.test.corpus.paths)
        limits = filter(None, [order.test_chunks, text // _LEAST_BYTES_A_TOKEN // size])
        return min(limits, default=1) * bases.record_bytes(facts, size)


def imatrix_name(model: str, suffix: str = ".gguf") -> str:
    return f"{model}-imatrix{suffix}"


def sensitivities_name(model: str) -> str:
    return f"{model}-sensitivities.json"


def recipe_name(model: str, tag: str) -> str:
    return f"{model}-{tag}.recipe.txt"
