"""The steps of one model's release: the files of each, their size, and each one's key."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from imatrix.builds import without_digest
from imatrix.encode import validate
from imatrix.encode.rotation import Rotation
from imatrix.encode.targets import Target
from imatrix.engine.choice import Choice
from imatrix.errors import MismatchError, OptionError, OutputError
from imatrix.formats import imatrices, names, splits
from imatrix.formats.model import ModelHeader, read_model
from imatrix.options.collect import CollectOptions
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.pipeline.model import CHUNK_SIZE, ModelSpec
from imatrix.stages.allocate import sizes
from imatrix.stages.allocate.planner import Planner
from imatrix.stages.collect.run import Collecting
from imatrix.stages.evaluate import examiner, subjects
from imatrix.stages.refine.run import refining_key
from imatrix.stages.sensitivity.run import measuring_key
from imatrix.store import digests
from imatrix.store.digests import Stamp
from imatrix.store.keys import Key, as_flags
from imatrix.store.outputs import is_same_file, spare_inputs
from imatrix.text.chunks import Corpus
from imatrix.workers.process import Remote
from imatrix.workflows.batch import Request, foresee
from imatrix.workflows.release import file_names, projectors
from imatrix.workflows.release.file_names import Wanted
from imatrix.workflows.release.inventory import Inventory, Step
from imatrix.workflows.release.order import Order, with_default_split
from imatrix.workflows.release.sources import Obtained

if TYPE_CHECKING:
    from imatrix.engine.inspector import Inspector

_MOST_BYTES_A_TOKEN = 6  # Of a file of text.

_UNQUANTIZED = ("F32", "BF16", "F16")
_BYTES_A_TENSOR = {"sensitivities": 2000, "recipe": 50}


@dataclass(frozen=True)
class ModelSteps:
    wanted: Wanted
    quantizes: bool
    """False for a type such as BF16, which takes no calibration."""
    making: Step
    scoring: Step
    tensors: Sequence[Choice] = field(compare=False)
    """For a planned model, those of the stock mixture that is nearest in size."""
    planning: Step | None = None


class Standard(NamedTuple):
    """What a refined or planned model is held against: a file as llama-quantize makes it."""

    recipe: Recipe
    scoring: Step
    is_released: bool
    """Otherwise it is made only to be measured."""


class Projector(NamedTuple):
    source: Path
    recipe: Recipe | None
    """None for a copy."""


class Steps:
    """Refuses what cannot be quantized."""

    def __init__(self, order: Order, name: str, source: Obtained, inventory: Inventory) -> None:
        self._order = order
        self.name = name
        #: What the files' names begin with.
        self.prefix = file_names.prefix(name)
        self._inventory = inventory
        self.header: ModelHeader = replace(source.header, progress=order.run.progress)
        others = [*order.corpus.paths, *order.test.corpus.paths, *source.projectors]
        self._stamps = {path: Stamp.of(path) for path in others}
        #: The one whose memory is counted, since a reader may take any of them.
        self.projector = projectors.largest(source.projectors)
        self.given = imatrices.load(order.imatrix) if order.imatrix else None
        #: The files that go into the release as they are.
        self.copies: dict[Step, Path] = {}
        self.imatrix = self._imatrix()
        #: The sensitivities that the user has from an earlier run.
        self.measured = order.known_sensitivities(self.header)
        self.base = Step(f"{name} base", self._testing_key)
        self.sensitivities = Step(
            f"{name} sensitivities",
            self._measuring_key,
            [file_names.sensitivities_name(self.prefix)],
            _BYTES_A_TENSOR["sensitivities"] * len(self.header.tensors),
        )
        engine: Remote[Inspector] = Remote("imatrix.engine.inspector:Inspector", order.run.launch)
        with engine:  # It starts while the types are chosen.
            self.models = [*self._stock(), *self._planned()]
            self.projectors = dict(self._projectors(source.projectors))
            self.build = engine.call(lambda it: it.build_name())
        self.chart = Step(f"{name} chart", lambda: Key(""), [f"{self.prefix}-divergence.svg"])
        self.settings = Step(f"{name} settings", lambda: Key(""), [f"{self.prefix}-release.toml"])
        self.template = Step(f"{name} template", lambda: Key(""), [f"{self.prefix}-chat.jinja"])

    def planner(self, wanted: Wanted) -> Planner:
        return self._order.planner(self.header, wanted, self.projector)

    def take_over_renamed(self) -> None:
        """A model that is only asked for under another name is not made again."""
        records = self._inventory.work.records
        steps = [s for m in self.models for s in (m.planning, m.making, m.scoring) if s]
        for model in self.models:
            for step in filter(None, (model.planning, model.making, model.scoring)):
                if step.name in records or (
                    step is model.scoring and model.making.name not in records
                ):
                    continue
                kind = step.name.rpartition(" ")[0]
                idle = sorted(records.keys() - {each.name for each in steps})
                alike = (
                    n for n in idle if n.rpartition(" ")[0] == kind and records[n].key == step.key
                )
                if name := next(alike, None):
                    records[step.name] = records.pop(name)

    def name_models(self) -> None:
        """A planned file's name holds its type, so this is done again once it is planned."""
        inventory = self._inventory
        ours = {model.making.name for model in self.models}
        records = inventory.work.records
        taken = [f for n in records if " model " in n and n not in ours for f in records[n].outputs]
        # Those first that have no choice, and then those that have a name to keep.
        for model in sorted(self.models, key=self._turn_to_be_named):
            kind = file_names.UNPLANNED
            if model.planning and inventory.is_done(model.planning):
                kind = inventory.facts(model.planning)["file_type"]
            own = [path.name for path in inventory.paths(model.making)]
            choices = file_names.candidates(model.wanted, self.prefix, kind)
            taken.append(name := file_names.first_free(choices, own, taken))
            count = splits.count(model.making.files[0])
            model.making.files = splits.part_names(splits.stem(name), count) if count else [name]
        file_names.require_distinct([model.making.files[0] for model in self.models])

    def _turn_to_be_named(self, model: ModelSteps) -> tuple[bool, bool]:
        is_new = not self._inventory.paths(model.making)
        return file_names.needs_label(model.wanted, self.prefix), is_new

    def standard_for(self, model: ModelSteps) -> Standard | None:
        """For a planned model, only once it is planned."""
        recipe = model.wanted.recipe
        if model.planning:
            recipe = replace(recipe, type=self._inventory.facts(model.planning)["stock"])
        elif not model.wanted.refined:
            return None
        recipe = recipe.plain()
        for other in self.models:
            alike = other.wanted.recipe.plain() == recipe
            if alike and not (other.planning or other.wanted.refined):
                return Standard(recipe, other.scoring, True)
        made = self._standard_key(recipe, True).digest()
        step = Step(f"{self.name} standard {made}", lambda: self.base.key.extended({"file": made}))
        step.files = [names.file_name(self.prefix, recipe.type)]
        step.nbytes = model.making.nbytes
        return Standard(recipe, step, False)

    def lacks_standard(self, model: ModelSteps) -> bool:
        """Whether a file must yet be made only to be held against it, as far as that is known."""
        if model.planning and not self._inventory.is_done(model.planning):
            return True
        standard = self.standard_for(model)
        return bool(standard and not (standard.is_released or self.is_done(standard.scoring)))

    def is_broken(self, model: ModelSteps) -> bool:
        """Of a model that has its figures."""
        return bool(self._inventory.facts(model.scoring).get("broken"))

    def published(self) -> Iterator[tuple[str, Step]]:
        """As `with_files`, once all are measured, without the broken models and their recipes."""
        broken = [s for m in self.models if self.is_broken(m) for s in (m.planning, m.making)]
        return ((kind, step) for kind, step in self.with_files() if step not in broken)

    def with_files(self) -> Iterator[tuple[str, Step]]:
        """Each with the kind of its file, in the order of the work."""
        yield "imatrix", self.imatrix
        if plans := [model.planning for model in self.models if model.planning]:
            yield "sensitivities", self.sensitivities
            yield from (("recipe", step) for step in plans)
        yield from (("model", model.making) for model in self.models)
        yield from (("projector", step) for step in self.projectors)

    @property
    def descriptions(self) -> list[Step]:
        """The files that are written at the end, beside the card."""
        template = [self.template] if self._order.common.chat_template else []
        return [self.chart, self.settings, *template]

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
        order = self._order
        inventory = self._inventory
        inputs = [*self.header.paths, *order.corpus.paths, *order.test.corpus.paths]
        for step in (*(step for _, step in self.with_files()), *self.descriptions):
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
        run = self._order.run
        header = self.header
        size = run.ctx_size or CHUNK_SIZE
        paths = (path for path in self._order.corpus.paths if str(path) != run.text.mmproj)
        text = sum(path.stat().st_size for path in paths)
        limits = filter(None, [run.chunks, text // _MOST_BYTES_A_TOKEN // size])
        widths = [header.tensors[name].shape[0] for name in header.needing_entries()] or [0]
        rows = min(limits, default=1) * size * 4 * (4 * min(widths) + 3 * max(widths))
        rotates = any(each.recipe.rotate for each in self._order.wanted)
        return rows + (header.nbytes if rotates else 0)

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
            return Key("copy 1", self._inventory.digest(source))

        step = Step(name, key, [file], source.stat().st_size)
        self.copies[step] = source
        return step

    def _imatrix(self) -> Step:
        name = f"{self.name} imatrix"
        if (given := self._order.imatrix) and self.given is not None:
            self._stamps[given] = Stamp.of(given)
            file = file_names.imatrix_name(self.prefix, str(self.given.format))
            return self._copying(name, given, file)
        tensors = (self.header.tensors[name] for name in self.header.needing_entries())
        nbytes = sum(8 * tensor.shape[0] * tensor.matrices for tensor in tensors)
        files = [file_names.imatrix_name(self.prefix)]
        return Step(name, lambda: self._collecting_key(self.collecting), files, nbytes)

    def _projectors(self, sources: Sequence[Path]) -> Iterator[tuple[Step, Projector]]:
        asked = self._order.options.mmproj_types
        if asked and not sources:
            raise OptionError(f"{self.name} has no projector; leave out --mmproj-type.")
        headers = {path: read_model(path) for path in sources}
        kinds = {path: projectors.type_of(header) for path, header in headers.items()}
        for path in sources:
            if not asked or kinds[path] in asked:
                yield (
                    self._copying(f"projector {path.name}", path, path.name),
                    Projector(path, None),
                )
        unquantized = [path for path in sources if kinds[path] in _UNQUANTIZED]
        best = min(unquantized, key=lambda path: _UNQUANTIZED.index(kinds[path]), default=None)
        for kind in asked or (projectors.USUAL_TYPES if best else ()):
            if kind in kinds.values():
                continue
            if best is None:
                raise OptionError(f"{sources[0]} is quantized already; leave out --mmproj-type.")
            recipe = Recipe(kind, pure=True)
            [target] = self._foreseen(headers[best], [recipe])
            file = projectors.file_name(self.prefix, kind)
            key = partial(self._projector_key, headers[best], kind)
            step = Step(
                f"projector {file}", key, [file], target.nbytes + sizes.overhead(headers[best])
            )
            yield step, Projector(best, recipe)

    def _projector_key(self, source: ModelHeader, kind: str) -> Key:
        return Key("quantize 1", source.fingerprint, {"--type": kind} | self._engine)

    def _foreseen(self, header: ModelHeader, recipes: Sequence[Recipe]) -> list[Target]:
        requests = [Request(with_default_split(recipe), "model.gguf") for recipe in recipes]
        return foresee(header, requests, with_imatrix=True, launch=self._order.run.launch)

    def _stock(self) -> Iterator[ModelSteps]:
        order = self._order
        header = self.header
        stock = [each for each in order.wanted if not each.size]
        targets = self._foreseen(header, [each.recipe for each in stock])
        for wanted, target in zip(stock, targets, strict=True):
            # An imatrix that is still to be collected has the entries that refining would.
            given = None if wanted.refined else self.given
            label = str(order.imatrix)
            validate.vet(header, wanted.recipe, target.tensors, given, label, refine=given is None)
            quantizes = any(each.converted and each.block_size > 1 for each in target.tensors)
            files = [path.name for path in target.paths]
            nbytes = target.nbytes + sizes.overhead(header)
            if wanted.recipe.rotate:
                nbytes += Rotation.of(header).added_bytes
            yield self._model(wanted, files, nbytes, target.tensors, quantizes)

    def _planned(self) -> Iterator[ModelSteps]:
        for wanted in self._order.wanted:
            if not wanted.size:
                continue
            planner = self.planner(wanted)
            nbytes = planner.most_bytes(wanted.size)
            gaps = {name: abs(each.nbytes - nbytes) for name, each in planner.mixtures.items()}
            nearest = planner.mixtures[min(gaps, key=gaps.__getitem__)]
            planning = Step(
                f"{self.name} recipe {file_names.ending(wanted, self.prefix)}",
                partial(self._planning_key, wanted),
                [file_names.recipe_name(self.prefix, wanted)],
                _BYTES_A_TENSOR["recipe"] * len(self.header.tensors),
            )
            yield self._model(wanted, ["model.gguf"], nbytes, nearest.tensors, True, planning)

    def _planning_key(self, wanted: Wanted) -> Key:
        facts = as_flags(replace(wanted.recipe, split_max_size=None).affecting_results())
        assert wanted.size
        facts["--size"] = wanted.size.recorded()
        if wanted.size.memory and self.projector:
            facts["projector"] = self.projector.stat().st_size
        facts["--only-types"] = wanted.only_types
        facts["--refine"] = wanted.refined
        facts["measurement"] = self.sensitivities.key.digest()
        return Key("plan 1", self.header.fingerprint, facts)

    def _model(
        self,
        wanted: Wanted,
        files: list[str],
        nbytes: int,
        tensors: Sequence[Choice],
        quantizes: bool,
        planning: Step | None = None,
    ) -> ModelSteps:
        order = self._order
        recipe = wanted.recipe
        if nbytes <= (recipe.split_max_size or 0):  # Then another limit is no reason to redo it.
            recipe = replace(recipe, split_max_size=None)

        def making_key() -> Key:
            key = self._standard_key(recipe, quantizes)
            if wanted.refined:
                key = self._calibrated(refining_key(self.header, order.corpus, order.run, recipe))
            return key.extended({"plan": planning and planning.key.digest()})

        def scoring_key() -> Key:
            made = self._inventory.work.records[making.name].outputs
            return self.base.key.extended({"files": list(made.values())})

        ending = file_names.ending(wanted, self.prefix)
        making = Step(f"{self.name} model {ending}", making_key, files, nbytes)
        scoring = Step(f"{self.name} score {ending}", scoring_key)
        wanted = wanted._replace(recipe=recipe)
        return ModelSteps(wanted, quantizes, making, scoring, tensors, planning)

    def _standard_key(self, recipe: Recipe, quantizes: bool) -> Key:
        facts = as_flags(recipe.affecting_results()) | self._engine
        if quantizes:
            facts["imatrix"] = self.imatrix.key.digest()
        return Key("quantize 1", self.header.fingerprint, facts)

    @property
    def _engine(self) -> dict[str, Any]:
        """The same llama.cpp, compiled again or elsewhere, is no reason to start over."""
        return {"build of llama.cpp": without_digest(self.build)}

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
        options = RunOptions(
            chunks=order.options.test_chunks, ctx_size=run.ctx_size, engine=run.engine
        )
        key = ModelSpec(self.header, options).key(subjects.METHOD, order.test.corpus)
        facts = self._whole_text(order.test.corpus) | self._engine
        if order.generate != 0:
            facts["--generate"] = [examiner.METHOD, order.generate]
        return key.extended(facts | {"file's name": self.header.paths[0].name})
