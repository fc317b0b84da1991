"""What a release is asked for, checked as far as that can be without the model."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from imatrix import builds
from imatrix.encode.tensor_types import require_types
from imatrix.errors import EngineError, FormatError, OptionError, TextError
from imatrix.formats import hub, imatrices, sensitivities
from imatrix.formats.model import ModelHeader
from imatrix.formats.sensitivities import Sensitivities
from imatrix.ggml_types import UNQUANTIZED
from imatrix.options.answers import AnswerOptions
from imatrix.options.collect import CollectOptions, LengthOptions, SumOptions
from imatrix.options.declaring import Group, flag
from imatrix.options.plan import NOT_WITH_A_SIZE, PlanOptions, Size
from imatrix.options.recipe import Recipe, TensorOptions
from imatrix.options.release import ReleaseOptions
from imatrix.options.run import CommonOptions, Launch, RunOptions
from imatrix.options.text import TextOptions
from imatrix.options.values import FilePath, as_paths
from imatrix.stages.allocate.planner import Planner
from imatrix.stages.evaluate.passages import Text
from imatrix.stages.evaluate.run import for_scoring
from imatrix.stages.refine.run import NOT_WHEN_REFINING
from imatrix.stages.sensitivity.run import measuring_key
from imatrix.text.chunks import Corpus
from imatrix.workflows.batch import recipe_of
from imatrix.workflows.release import config, file_names
from imatrix.workflows.release.config import Table
from imatrix.workflows.release.converter import Converter, Converting
from imatrix.workflows.release.file_names import Wanted

log = logging.getLogger(__name__)

LADDER = (
    "IQ2_M", "Q2_K", "IQ3_XXS", "IQ3_XS", "Q3_K_S", "IQ3_M", "Q3_K_M", "Q3_K_L", "IQ4_XS",
    "IQ4_NL", "Q4_0", "Q4_K_S", "Q4_K_M", "Q4_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0",
)  # fmt: skip
# Its weights have next to no error to pass on. Q6_K still gains a tenth or more.
_NOT_WORTH_REFINING = "Q8_0"
#: The Hub advises files under 200 GB, and a part has a header besides its tensors.
SPLIT_MAX_SIZE = 195 * 10**9
_TRAINED_FOR_A_GRID = re.compile(r"(?i)(?<![a-z0-9])qat(?![a-z0-9])")
_LISTS = ("types", "sizes", "fit_in")
_PINS = (*TensorOptions.declarations().keys() - {"allow_requantize"}, "pure")


@dataclass(frozen=True)
class Reading:
    """A release's two texts. They are opened late, since that may take the model's projector."""

    options: ReleaseOptions
    texts: list[Any] | None
    of_calibration: TextOptions
    of_test: TextOptions

    @cached_property
    def opened(self) -> tuple[Corpus, Text]:
        corpus = Corpus(self.options.files, self.texts, self.of_calibration)
        return corpus, Text(self.options.test_files, None, self.of_test)


@dataclass(frozen=True)
class Order:
    model: FilePath
    folder: Path
    wanted: list[Wanted]
    common: Recipe
    """What the whole release asks of the quantizer. Its type does not count."""
    options: ReleaseOptions
    resume: bool
    imatrix: Path | None
    texts: list[Any] | None
    reading: Reading
    run: RunOptions
    converting: Converting
    collecting: CollectOptions
    planning: PlanOptions
    generate: int | None
    """The prompts that the user has asked for."""
    mmproj: str | None
    """The projector that the user has named."""

    def require_texts(self) -> None:
        _ = self.reading.opened

    @property
    def corpus(self) -> Corpus:
        return self.reading.opened[0]

    @property
    def test(self) -> Text:
        return self.reading.opened[1]

    @property
    def scoring(self) -> RunOptions:
        options = for_scoring(self.run, self.options.test_chunks, self.run.ctx_size)
        return replace(options, text=TextOptions(mmproj=self.reading.of_test.mmproj))

    @property
    def sizes(self) -> list[Size]:
        return [each.size for each in self.wanted if each.size]

    @property
    def refines(self) -> bool:
        return any(each.refined for each in self.wanted)

    def known_sensitivities(self, header: ModelHeader) -> Sensitivities | None:
        path = self.planning.sensitivities
        if path is None or not os.path.lexists(path):
            return None
        key = measuring_key(header, self.corpus, self.run)
        return sensitivities.load(Path(path), header, key, self.corpus.names)

    def planner(self, header: ModelHeader, wanted: Wanted, projector: Path | None) -> Planner:
        sources = len(self.corpus.names)
        if self.imatrix:
            sources = max(sources, len(imatrices.load(self.imatrix).datasets))
        recipe = with_default_split(wanted.recipe)
        return Planner(header, recipe, wanted.only_types, self.sizes, self.run, sources, projector)


def with_default_split(recipe: Recipe) -> Recipe:
    if recipe.keep_split or recipe.split_max_size:
        return recipe
    return replace(recipe, split_max_size=SPLIT_MAX_SIZE)


def take_order(given: dict[str, Any], texts: Iterable[Any] | None) -> Order:
    """`given` holds `release`'s keywords, with the model and the output. They win over a config."""
    top, tables = config.read(given["config"]) if "config" in given else (Table({}), [])
    if given.keys() & _LISTS:
        tables = []
        for name in _LISTS:
            top.keywords.pop(name, None)
    keywords = top.keywords | given
    for needed, name in (("model", "MODEL"), ("output", "-o FOLDER")):
        if needed not in keywords:
            raise OptionError(f"There is no {needed}; give {name}, or `{needed}` in the config.")
    resume = keywords.pop("resume", None) is not False
    options = ReleaseOptions.of(keywords)
    common = recipe_of(keywords, "Q8_0")
    common.refuse({"prune_layers": "prune with `imatrix quantize --type COPY` first"}, "A release")
    launch = CommonOptions.of(keywords).launch
    converting = Converting(launch, options.converter_python, options.trust_remote_code)
    if _only_converts(converting):
        del keywords["llama_cpp"]
    run = RunOptions.for_recipe(keywords, common)

    # What the options name is placed at the config's top only if it stands there.
    listed: list[dict[str, Any]] = [{"type": kind} for kind in options.types]
    listed += [{"size": size} for size in options.sizes]
    listed += [{"fit_in": memory} for memory in PlanOptions.of(keywords).fit_in]
    is_ladder = not (listed or tables)
    if is_ladder:
        listed = [{"type": kind} for kind in LADDER]
        if _is_worth_a_refined_q4_0(keywords, common, run):
            listed.append({"type": "Q4_0", "refine": True})
    origin = Table({}) if given.keys() & _LISTS else top
    for table in (top, *tables):
        table.require_tensor_types(run.launch)
    wanted: list[Wanted] = []
    for table in (*(replace(origin, keywords=each) for each in listed), *tables):
        each = _wanted(table, keywords | table.keywords | given, common, run.launch)
        if is_ladder and each.recipe.type == _NOT_WORTH_REFINING:
            each = each._replace(recipe=replace(each.recipe, rotate=False), refined=False)
        if each not in wanted:
            wanted.append(each)
    file_names.require_distinct(file_names.foreseen(wanted, "MODEL"))

    _refuse_pipes([*options.files, *options.test_files])
    texts_again: Any = list(texts) if isinstance(texts, Iterator) else texts
    imatrix = options.imatrix
    of_test = TextOptions(chat_template_file=run.text.chat_template_file)
    order = Order(
        model=as_paths(keywords["model"])[0],
        folder=Path(as_paths(keywords["output"])[0]),
        wanted=wanted,
        common=common,
        options=options,
        resume=resume,
        imatrix=None if imatrix is None else hub.resolve(as_paths(imatrix)[0], error=FormatError),
        texts=texts_again,
        reading=Reading(options, texts_again, run.text, of_test),
        run=run,
        converting=converting,
        collecting=CollectOptions.for_recipe(keywords | {"output": None}, common),
        planning=PlanOptions.of(keywords),
        generate=AnswerOptions.of(keywords).generate,
        mmproj=run.text.mmproj,
    )
    if order.planning.fit_context and not any(size.memory for size in order.sizes):
        raise OptionError("--fit-context is only for --fit-in; leave it out.")
    if not order.sizes:
        _refuse_given(order.planning, "is only for --size")
    if order.sizes or order.refines:
        run.engine.require_windows()
    if imatrix is not None:
        for group in (SumOptions, LengthOptions):
            asked = group.of(keywords | {"ray": None})  # The nodes also make the files.
            _refuse_given(asked, "is for collecting, which --imatrix replaces")
    return order


def _wanted(table: Table, keywords: dict[str, Any], common: Recipe, launch: Launch) -> Wanted:
    size = None
    if "type" not in table.keywords:
        asked = PlanOptions.of(keywords, fit_in=table.keywords.get("fit_in"))
        if not (asked.fit_in or "fit_context" in table.keywords):
            asked = replace(asked, fit_context=None)
        with table.placing():
            size = Size.one_of(keywords.get("size"), asked)
    with table.placing("size" if size else "type", keywords.get("type")):
        kind = keywords.get("type", common.type)
        recipe = Recipe.of(keywords, type=kind, chat_template=common.chat_template)
        require_types(recipe, launch)
    refined = bool(keywords.get("refine")) and recipe.type not in UNQUANTIZED
    with table.placing():
        if size:
            recipe.refuse(NOT_WITH_A_SIZE, "--size")
        elif idle := table.keywords.keys() & PlanOptions.declarations():
            raise OptionError(f"{flag(min(idle))[2:]} is only for a size; leave it out.")
        if refined:
            recipe.refuse(NOT_WHEN_REFINING, "--refine")
        elif recipe.rotate and not keywords.get("refine"):
            raise OptionError("--rotate is only for refining; add --refine, or leave it out.")
    wanted = Wanted(
        recipe=recipe if refined else replace(recipe, rotate=False),
        size=size,
        refined=refined,
        only_types=PlanOptions.of(keywords).only_types,
        custom=any(getattr(recipe, pin) != getattr(common, pin) for pin in _PINS),
        name=keywords.get("name"),
    )
    with table.placing("name"):
        file_names.require_true(wanted)
    return wanted


def _is_worth_a_refined_q4_0(keywords: dict[str, Any], common: Recipe, run: RunOptions) -> bool:
    """Refining finds the grid that a model was trained for. Only its name tells of that."""
    can_refine = run.engine.is_mapped and not common.given().keys() & NOT_WHEN_REFINING.keys()
    model = os.fspath(as_paths(keywords["model"])[0])
    address = hub.Address.parse(model)
    name = f"{address.name}/{address.file}" if address else Path(model).name
    return can_refine and "refine" not in keywords and bool(_TRAINED_FOR_A_GRID.search(name))


def _refuse_given(group: Group, why: str) -> None:
    if given := list(group.given()):
        raise OptionError(f"{flag(given[0])} {why}; leave it out.")


def _only_converts(converting: Converting) -> bool:
    """Whether --llama-cpp names a checkout that was cloned for its script, and never built."""
    launch = converting.launch
    if not (launch.llama_cpp and Converter.find(converting)):
        return False
    try:
        builds.find(launch.llama_cpp)
    except EngineError as error:
        if any(Path(launch.llama_cpp).glob("build*/CMakeCache.txt")):
            raise
        try:
            engine = builds.find()
        except EngineError:
            raise error from None
        log.info("%s is not built, so it only converts. %s runs models.", launch.llama_cpp, engine)
        return True
    return False


def _refuse_pipes(names: Iterable[FilePath]) -> None:
    for name in (os.fspath(each) for each in names):
        path = Path(name)
        if name == "-" or (os.path.exists(name) and not (path.is_file() or path.is_dir())):  # noqa: PTH110
            raise TextError(
                f"{'Standard input' if name == '-' else name} can be read only once, and a "
                "release reads its text again; save it to a file, and name that."
            )
