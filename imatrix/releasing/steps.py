"""The steps of one model's release: the files of each, their size, and what each depends on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from imatrix.calibration.model import CHUNK_SIZE
from imatrix.corpus.chunks import EDITION, Corpus
from imatrix.evaluation import bases, divergence
from imatrix.formats import imatrices, names
from imatrix.formats.model import ModelHeader, read_model
from imatrix.formats.writing import is_same_file, spare_inputs
from imatrix.options.recipe import Recipe
from imatrix.planning import sizes
from imatrix.planning.run import foreseen_bytes
from imatrix.planning.sizes import Size
from imatrix.quantizing import vetting
from imatrix.quantizing.batch import Request, foresee
from imatrix.releasing.inventory import Inventory, Step
from imatrix.releasing.order import Order, Wanted
from imatrix.releasing.sources import Obtained
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.engine.examination import Examination

_EXAMINATION = "imatrix.engine.examination:Examination"
_LEAST_BYTES_A_TOKEN, _MOST_BYTES_A_TOKEN = 2, 6  # Of a file of text.
_BYTES_A_TENSOR = {"sensitivities": 2000, "recipe": 50}


@dataclass(frozen=True)
class ModelSteps:
    label: str
    recipe: Recipe
    size: Size | None
    quantizes: bool
    """False for a type such as BF16, which takes no calibration."""
    making: Step
    scoring: Step
    planning: Step | None = None


class Steps:
    """Refuses what cannot be quantized, and any output that would replace a file of the user's."""

    def __init__(self, order: Order, name: str, source: Obtained, inventory: Inventory) -> None:
        self._order, self._name, self._inventory = order, name, inventory
        self.header: ModelHeader = read_model(source.model)
        self._given = imatrices.load(order.imatrix) if order.imatrix else None
        #: The files that go into the release as they are.
        self.copies = {
            self._copying(f"projector {p.name}", p, p.name): p for p in source.projectors
        }
        self.imatrix = self._imatrix()
        self.base = Step(f"{name} base", self._testing, nbytes=self._base_bytes())
        self.sensitivities = Step(
            f"{name} sensitivities",
            lambda: [self._calibration(), self.imatrix.inputs],
            [sensitivities_name(name)],
            _BYTES_A_TENSOR["sensitivities"] * len(self.header.tensors),
        )
        engine: Remote[Examination] = Remote(_EXAMINATION, order.run.launch)
        with engine:  # It starts while the types are chosen.
            self.models = [*self._stock(), *self._planned()]
            self.build = engine.call(lambda it: it.build_name())
        self.chart = Step(f"{name} chart", lambda: None, [f"{name}-divergence.svg"])
        self._require_free_names()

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
        return bool(source and is_same_file(source, self._inventory.folder / step.names[0]))

    def is_done(self, step: Step) -> bool:
        return self.is_in_place(step) or self._inventory.is_done(step)

    def refining_bytes(self) -> int:
        """The least that refining keeps on disk, where all chunks wait between two layers."""
        run, header = self._order.run, self.header
        size = run.ctx_size or CHUNK_SIZE
        text = sum(path.stat().st_size for path in self._order.corpus.paths)
        limits = filter(None, [run.chunks, text // _MOST_BYTES_A_TOKEN // size])
        widths = [header.tensors[name].shape[0] for name in header.needing_entries()] or [0]
        return min(limits, default=1) * size * 4 * (4 * min(widths) + 3 * max(widths))

    def _require_free_names(self) -> None:
        order, inventory = self._order, self._inventory
        inputs = [*self.header.paths, *order.corpus.paths, *order.test_corpus.paths]
        for step in (*(step for _, step in self.with_files()), self.chart):
            if not self.is_in_place(step):
                earlier = inventory.paths(step) if step.key in inventory.records else []
                for path in (*earlier, *(inventory.folder / name for name in step.names)):
                    spare_inputs(path, inputs)
                inventory.require_free(step)

    def _copying(self, key: str, source: Path, name: str) -> Step:
        digest = self._inventory.digest
        return Step(key, lambda: [name, digest(source)], [name], source.stat().st_size)

    def _imatrix(self) -> Step:
        if (given := self._order.imatrix) and (matrix := self._given) is not None:
            name = imatrix_name(self._name, ".dat" if matrix.format == "dat" else ".gguf")
            self.copies[step := self._copying(f"{self._name} imatrix", given, name)] = given
            return step
        tensors = (self.header.tensors[name] for name in self.header.needing_entries())
        nbytes = sum(8 * tensor.shape[0] * tensor.matrices for tensor in tensors)
        return Step(f"{self._name} imatrix", self._calibration, [imatrix_name(self._name)], nbytes)

    def _stock(self) -> Iterator[ModelSteps]:
        order, header = self._order, self.header
        stock = [each for each in order.wanted if not each.size]
        requests = [Request(w.recipe, names.file_name(self._name, w.label)) for w in stock]
        targets = foresee(header, requests, with_imatrix=True, launch=order.run.launch)
        given = None if order.refine else self._given
        for wanted, target in zip(stock, targets, strict=True):
            # An imatrix that is still to be collected has the entries that refining would.
            label = str(order.imatrix)
            vetting.vet(header, wanted.recipe, target.tensors, given, label, refine=given is None)
            quantizes = any(each.converted and each.block_size > 1 for each in target.tensors)
            files = [path.name for path in target.paths]
            yield self._model(wanted, files, target.nbytes + sizes.overhead(header), quantizes)

    def _planned(self) -> Iterator[ModelSteps]:
        planned = {each: each.size for each in self._order.wanted if each.size}
        if not planned:
            return
        bounds = foreseen_bytes(
            self.header, [s.label for s in planned.values()], self._order.run.launch
        )
        for wanted, nbytes in zip(planned, bounds, strict=True):
            planning = Step(
                f"{self._name} recipe {wanted.label}",
                partial(self._planning, wanted),
                [recipe_name(self._name, wanted.label)],
                _BYTES_A_TENSOR["recipe"] * len(self.header.tensors),
            )
            files = [names.file_name(self._name, wanted.label)]
            yield self._model(wanted, files, nbytes, True, planning)

    def _planning(self, wanted: Wanted) -> object:
        pins = replace(wanted.recipe, split_max_size=None).affecting_results()
        return [self.sensitivities.inputs, wanted.size, self._order.refine, pins]

    def _model(
        self,
        wanted: Wanted,
        files: list[str],
        nbytes: int,
        quantizes: bool,
        planning: Step | None = None,
    ) -> ModelSteps:
        recipe = wanted.recipe
        if nbytes <= (recipe.split_max_size or 0):  # Then another limit is no reason to redo it.
            recipe = replace(recipe, split_max_size=None)

        def depends() -> object:
            guide: object = self._origin
            if quantizes:
                guide = self._calibration() if self._order.refine else [guide, self.imatrix.inputs]
            refined = quantizes and self._order.refine
            return [files, guide, refined, recipe.affecting_results(), planning and planning.inputs]

        making = Step(f"{self._name} model {wanted.label}", depends, files, nbytes)

        def scored() -> object:
            return [self.base.inputs, list(self._inventory.records[making.key].files.values())]

        scoring = Step(f"{self._name} score {wanted.label}", scored)
        return ModelSteps(wanted.label, recipe, wanted.size, quantizes, making, scoring, planning)

    @cached_property
    def _origin(self) -> object:
        """The same llama.cpp, compiled again or elsewhere, is no reason to start over."""
        weights = list(map(self._inventory.digest, self.header.paths))
        return [weights, self.build.partition(", library")[0]]

    def _text(self, corpus: Corpus) -> object:
        files = list(map(self._inventory.digest, corpus.paths))
        return [EDITION, corpus.names, files, corpus.particulars(), corpus.options.given()]

    def _calibration(self) -> object:
        order, run = self._order, self._order.run
        options = run.chunks, run.ctx_size, run.from_chunk, run.nextn, run.matmul
        texts = order.texts if isinstance(order.texts, str | list | tuple | None) else None
        text = self._text(order.corpus), texts, order.corpus.content_digest()
        return [self._origin, text, options, run.engine.affecting_results()]

    def _testing(self) -> object:
        order, run = self._order, self._order.run
        options = order.test_chunks, run.ctx_size, run.engine.affecting_results()
        return [self._origin, self.header.paths[0].name, self._text(order.test_corpus), options]

    def _base_bytes(self) -> int:
        """The predictions of the model before quantizing, which are kept for later runs."""
        order, size = self._order, self._order.run.ctx_size or CHUNK_SIZE
        vocabulary = self.header.array_lengths.get("tokenizer.ggml.tokens", 1)
        facts = bases.Facts("", vocabulary, width=divergence.width(vocabulary))
        text = sum(path.stat().st_size for path in order.test_corpus.paths)
        limits = filter(None, [order.test_chunks, text // _LEAST_BYTES_A_TOKEN // size])
        return min(limits, default=1) * bases.record_bytes(facts, size)


def imatrix_name(model: str, suffix: str = ".gguf") -> str:
    return f"{model}-imatrix{suffix}"


def sensitivities_name(model: str) -> str:
    return f"{model}-sensitivities.json"


def recipe_name(model: str, label: str) -> str:
    return f"{model}-{label}.recipe.txt"
