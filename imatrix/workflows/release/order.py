"""What a release is asked for, checked as far as that can be without the model."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from imatrix import builds
from imatrix.encode.tensor_types import require_types
from imatrix.errors import EngineError, FormatError, OptionError, TextError
from imatrix.formats import hub, imatrices, sensitivities
from imatrix.formats.model import ModelHeader
from imatrix.formats.sensitivities import Sensitivities
from imatrix.options.collect import CollectOptions, LengthOptions, SumOptions
from imatrix.options.declaring import Group, flag
from imatrix.options.plan import NOT_WITH_A_SIZE, PlanOptions, Size
from imatrix.options.recipe import Recipe
from imatrix.options.run import CommonOptions, Launch, RunOptions
from imatrix.options.text import TextOptions
from imatrix.options.values import FilePath, as_paths, integer
from imatrix.stages.allocate.planner import Planner
from imatrix.stages.evaluate.passages import Text
from imatrix.stages.evaluate.run import for_scoring
from imatrix.stages.refine.run import NOT_WHEN_REFINING
from imatrix.stages.sensitivity.run import measuring_key
from imatrix.text.chunks import Corpus
from imatrix.workflows.release.converter import Converter

log = logging.getLogger(__name__)

LADDER = (
    "IQ2_M", "Q2_K", "IQ3_XXS", "IQ3_XS", "Q3_K_S", "IQ3_M", "Q3_K_M", "Q3_K_L", "IQ4_XS",
    "IQ4_NL", "Q4_0", "Q4_K_S", "Q4_K_M", "Q4_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0",
)  # fmt: skip
#: The Hub takes 50 GB in one file, and a part has a header besides its tensors.
SPLIT_MAX_SIZE = "48G"
_UNQUANTIZED = ("F32", "F16", "BF16", "COPY")


class Wanted(NamedTuple):
    """One model. For a `size`, the recipe's type does not count."""

    label: str
    recipe: Recipe
    size: Size | None = None
    refined: bool = False

    @property
    def tag(self) -> str:
        """What its file's name ends in."""
        if self.size:
            return tagged(self.size.label, bool(self.size.mixture), self.refined)
        return tagged(self.label, False, self.refined)


def tagged(label: str, planned: bool, refined: bool) -> str:
    """A name means one kind of file, so no kind can replace another."""
    if planned:
        label += "_planned"
    if refined:
        label += "_refined"
    return label


@dataclass(frozen=True)
class Order:
    wanted: list[Wanted]
    refine: bool
    resume: bool
    imatrix: Path | None
    files: Sequence[FilePath]
    texts: list[Any] | None
    corpus: Corpus
    test_files: Sequence[FilePath]
    test_chunks: int | None
    test: Text
    run: RunOptions
    converting: Launch
    """Where the script that converts safetensors is looked for."""
    collecting: CollectOptions
    planning: PlanOptions

    @property
    def scoring(self) -> RunOptions:
        return for_scoring(self.run, self.test_chunks, self.run.ctx_size)

    @property
    def sizes(self) -> list[Size]:
        return [each.size for each in self.wanted if each.size]

    def known_sensitivities(self, header: ModelHeader) -> Sensitivities | None:
        path = self.planning.sensitivities
        if path is None or not os.path.lexists(path):
            return None
        key = measuring_key(header, self.corpus, self.run)
        return sensitivities.load(Path(path), header, key, self.corpus.names)

    def planner(self, header: ModelHeader, recipe: Recipe) -> Planner:
        sources = len(self.corpus.names)
        if self.imatrix:
            sources = max(sources, len(imatrices.load(self.imatrix).datasets))
        return Planner(
            header, recipe, self.planning.only_types, self.sizes, self.run.launch, sources
        )


def take_order(
    keywords: dict[str, Any],
    types: str | Iterable[str] | None,
    sizes: str | int | Iterable[str | int] | None,
    *,
    refine: bool,
    imatrix: FilePath | None,
    files: FilePath | Sequence[FilePath] | None,
    texts: Iterable[Any] | None,
    test_files: FilePath | Sequence[FilePath] | None,
    test_chunks: int | None,
) -> Order:
    resume = keywords.pop("resume", None) is not False
    if not keywords.get("keep_split"):
        keywords.setdefault("split_max_size", SPLIT_MAX_SIZE)
    common = Recipe.of(keywords, type="Q8_0")
    common.refuse({"prune_layers": "prune with `imatrix quantize --type COPY` first"}, "A release")
    converting = CommonOptions.of(keywords).launch
    if _only_converts(converting):
        del keywords["llama_cpp"]
    run = RunOptions.for_recipe(keywords, common)
    sizes = _listed(sizes)
    if sizes:
        common.refuse(NOT_WITH_A_SIZE, "--size")
    else:
        _refuse_given(PlanOptions.of(keywords), "is only for --size")
    if refine:
        common.refuse(NOT_WHEN_REFINING, "--refine")
    if sizes or refine:
        run.engine.require_windows()
    if imatrix is not None:
        for group in (SumOptions, LengthOptions):
            _refuse_given(group.of(keywords), "is for collecting, which --imatrix replaces")
    wanted = _wanted(common, _listed(types), sizes, refine)
    for each in wanted:
        require_types(each.recipe, run.launch)
    try:
        test_chunks = None if test_chunks is None else integer(1).read(test_chunks)
    except ValueError as expected:
        raise OptionError(f"--test-chunks takes {expected}, not {test_chunks!r:.80}.") from None

    calibration = as_paths(files or ())
    test = as_paths(test_files or ())
    _refuse_pipes([*calibration, *test])
    listed: Any = list(texts) if isinstance(texts, Iterator) else texts
    return Order(
        wanted=wanted,
        refine=refine,
        resume=resume,
        imatrix=None if imatrix is None else hub.resolve(as_paths(imatrix)[0], error=FormatError),
        files=calibration,
        texts=listed,
        corpus=Corpus(calibration, listed, run.text),
        test_files=test,
        test_chunks=test_chunks,
        test=Text(test, None, TextOptions()),
        run=run,
        converting=converting,
        collecting=CollectOptions.for_recipe(keywords, common),
        planning=PlanOptions.of(keywords),
    )


def _refuse_given(group: Group, why: str) -> None:
    if given := list(group.given()):
        raise OptionError(f"{flag(given[0])} {why}; leave it out.")


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def _wanted(
    common: Recipe, types: Sequence[str], sizes: Sequence[str | int], refine: bool
) -> list[Wanted]:
    recipes = (replace(common, type=kind) for kind in (types if types or sizes else LADDER))
    stock = {
        recipe.type: Wanted(recipe.type, recipe, None, refine and recipe.type not in _UNQUANTIZED)
        for recipe in recipes
    }
    planned = [
        Wanted(tagged(size.label, size.label in stock, False), common, size, refine)
        for size in dict.fromkeys(map(Size.of, sizes))
    ]
    return [*stock.values(), *planned]


def _only_converts(launch: Launch) -> bool:
    """Whether --llama-cpp names a checkout that was cloned for its script, and never built."""
    if not (launch.llama_cpp and Converter.find(launch)):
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
