"""`plan`: from a model and a size to a checked recipe. `quantize --size` takes the same steps."""

import contextlib
import dataclasses
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from imatrix import families
from imatrix.analysis import entry_shapes
from imatrix.errors import ImatrixError, MismatchError
from imatrix.formats import file_kinds, sensitivities
from imatrix.formats.imatrices import ImatrixSource, given
from imatrix.formats.model import ModelHeader, read_model
from imatrix.options.catalog import accepted, documented
from imatrix.options.collect import CollectOptions
from imatrix.options.declaring import flag
from imatrix.options.keywords import PlanKeywords
from imatrix.options.plan import NOT_WITH_A_SIZE, PlanOptions, Size
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.options.text import TextOptions
from imatrix.options.values import FilePath, as_paths
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.stats import ChunkStats
from imatrix.stages.allocate.planner import Planner
from imatrix.stages.allocate.plans import Plan, PlanCheck
from imatrix.stages.collect.run import Collecting
from imatrix.stages.evaluate.passages import Text
from imatrix.stages.evaluate.run import for_scoring, run_evaluation
from imatrix.stages.sensitivity.run import CHUNKS, Measuring, measuring_key
from imatrix.store import digests
from imatrix.store.keys import Key
from imatrix.store.outputs import Kind, beside, claiming_all, replacing
from imatrix.store.workdir import Record, WorkDir
from imatrix.text.chunks import Corpus
from imatrix.text.sources import BUILT_IN
from imatrix.workflows.batch import Request, quantize_all, recipe_of

log = logging.getLogger(__name__)

CHECKED_TOKENS = 4096
_IMATRIX = "imatrix.gguf"
_CHECK = "check"


@documented("plan")
def plan(
    model: FilePath,
    output: FilePath | None,
    size: str | int | None = None,
    *,
    refine: bool = False,
    check: bool | None = None,
    imatrix: ImatrixSource | None = None,
    html: FilePath | None = None,
    files: FilePath | Sequence[FilePath] | None = None,
    texts: Iterable[Any] | None = None,
    **options: Unpack[PlanKeywords],
) -> Plan:
    """Chooses a type for each tensor, for the best model of at most `size`.

    `size` is a number of bytes, or a text such as "22G", "4.5bpw" or "Q4_K_M". `fit_in` can take
    its place. The recipe goes to `output`, for llama-quantize's --tensor-type-file. `sensitivities`
    is read if it exists. Otherwise the model is measured on `files` and `texts`, or on the built-in
    corpus, and that file is written. `refine` plans for a model that will be refined.

    `check` makes the planned and the stock model, and compares them on held-out text. With `refine`
    and without `imatrix`, both are refined. A plan that loses gives way to the stock mixture, if
    that keeps all limits and pins. By default the check is made only in a call that measures.
    """
    planning = Planning(model, size, accepted(options, "plan"), files, texts, imatrix)
    checks = planning.measures if check is None else check
    if imatrix is not None or not checks:
        planning.refuse_idle_options()
    with planning.working(output, [(output, file_kinds.RECIPE), (html, file_kinds.PAGE)]):
        result = planning.plan(refine)
        if checks:
            result = planning.checked(result)
        if output is not None:
            with replacing(output) as file:
                file.write_text(result.text, "ascii", newline="")
        for warning in result.warnings():
            log.warning("%s", warning)
        if html is not None:
            from imatrix.stages.allocate.page import page

            with replacing(html) as file:
                text = page(planning.header, result, planning.planner, planning.sensitivities())
                file.write_text(text, "utf-8")
    return result


class Planning:
    """Whatever can be refused is refused as it is made."""

    def __init__(
        self,
        model: FilePath,
        size: str | int | None,
        keywords: Mapping[str, Any],
        files: FilePath | Sequence[FilePath] | None,
        texts: Iterable[Any] | None,
        imatrix: ImatrixSource | None,
    ) -> None:
        self._pins = recipe_of(keywords, families.PROBE)
        self._pins.refuse(NOT_WITH_A_SIZE, "--size")
        self.options = RunOptions.for_recipe(keywords, self._pins)
        self.options.engine.require_windows()
        self._flags = set(map(flag, keywords))
        asked = PlanOptions.of(keywords)
        self._size = Size.one_of(size, asked)
        self.corpus = Corpus(as_paths(files or ()), texts, self.options.text, reread=True)
        self.header = header = read_model(model, self.options.progress)
        rule_files = as_paths(keywords.get("tensor_type_file", ()))
        #: The files that no output may replace.
        self.inputs: list[FilePath] = [*header.paths, *self.corpus.paths, *rule_files]
        self._imatrix = imatrix
        self._sums: ChunkStats | None = None
        if imatrix is not None:
            matrix, label = given(imatrix)
            if why := entry_shapes.foreign_by_shapes(matrix, header):
                raise MismatchError(
                    f"{label} is not for {header.paths[0]}: {why}; collect one from this model."
                )
            if matrix is not imatrix:
                self.inputs.append(label)
        self._key = measuring_key(header, self.corpus, self.options)
        self._file = None if asked.sensitivities is None else Path(as_paths(asked.sensitivities)[0])
        self._known = None
        if self._file and os.path.exists(self._file):  # noqa: PTH110, which no name makes raise.
            self._known = sensitivities.load(self._file, header, self._key, self.corpus.names)
            self.inputs.append(self._file)
        self.measures = self._known is None
        projector = keywords.get("mmproj")
        if self._size.memory:
            self._flags.discard(flag("mmproj"))  # It has its effect without any text.
        self.planner = Planner(
            header,
            self._pins,
            asked.only_types,
            [self._size],
            self.options,
            len(self.corpus.names),
            projector,
        )
        self.planner.require_reachable(self._size, self._known.standard if self._known else None)

    def refuse_idle_options(self) -> None:
        """For a call in which the options for text and for running serve only the measuring."""
        if self._known is None:
            return
        given = set(self._flags)
        if self.corpus.names != [BUILT_IN]:
            given.update(("text", "piped text"))
        for name, difference in self._key.differences(self._known.key):
            if name in given:
                raise MismatchError(
                    f"{self._file} is from a run with {difference}, which would have no effect; "
                    "leave that out, or name a new file to measure again."
                )

    @contextlib.contextmanager
    def working(
        self, output: FilePath | None, claims: Sequence[tuple[FilePath | None, Kind]] = ()
    ) -> Iterator[None]:
        """Unfinished work lies in the folder OUTPUT.planning, until the block ends well."""
        if self.measures:
            claims = [*claims, (self._file, file_kinds.SENSITIVITIES)]
        opening = WorkDir.temporary()
        if output is not None:
            opening = WorkDir.locked(beside(output, ".planning"), owner=output)
        with claiming_all(claims, self.inputs), opening as work, contextlib.ExitStack() as stack:
            self._work = work
            if self.measures:
                self.inputs += filter(None, [self._file])
                place = work.folder / "measuring"
                resume = self.options.resume
                self._checkpoint = stack.enter_context(
                    Checkpoint.of(place, self._key, [self.header], resume)
                )
            yield
            if self.measures:
                self._checkpoint.remove()
            (work.folder / _IMATRIX).unlink(missing_ok=True)
            work.commit("imatrix", None)
            work.commit(_CHECK, None)

    def sensitivities(self) -> sensitivities.Sensitivities:
        if self._known is None:
            names = self.planner.measurable
            measuring = Measuring(self.header, names, self.corpus, self.options, self._checkpoint)
            self._known = measuring.execute()
            self._sums = measuring.sums
            if self._file:
                self._known.save(self._file)
                self._checkpoint.remove()
        return self._known

    def plan(self, refined: bool) -> Plan:
        return self.planner.plan(self._size, self.sensitivities(), refined)

    def imatrix(self, most_chunks: int | None = None) -> ImatrixSource:
        """The user's, or else one that is collected now, with an entry for the head."""
        if self._imatrix is None:
            path = self._work.folder / _IMATRIX
            options = dataclasses.replace(
                CollectOptions(**vars(self.options)),
                output=path,
                process_output=True,
                chunks=min(filter(None, (self.options.chunks, most_chunks)), default=None),
                resume=self.options.resume is not False,
            )
            record = self._work.records.get("imatrix")
            if record and path.exists() and digests.of_file(path) != record.outputs[_IMATRIX]:
                path.unlink()
            self._imatrix = Collecting(self.header, self.corpus, options, self._sums).execute()
            self._work.commit("imatrix", Record(Key(""), outputs={_IMATRIX: digests.of_file(path)}))
        return self._imatrix

    def checked(self, plan: Plan, made: Path | None = None) -> Plan:
        """With its check, or the stock mixture if that won. `made` is the plan's model, if any."""
        known = self.sensitivities()
        key = self._key.extended({"plan": digests.of_value([plan.text, plan.stock.name])})
        refines = plan.refined and self._imatrix is None

        def compare() -> PlanCheck:
            record = self._work.records.get(_CHECK)
            if refines and record and record.key == key:
                return PlanCheck(**record.facts)
            guide = self.corpus if refines else self.imatrix(CHUNKS)
            folder = self._work.folder
            check = compared(self.header, plan, self.options, guide, known.chunk_size, folder, made)
            if refines and math.isfinite(check.kld + check.stock_kld):
                self._work.commit(_CHECK, Record(key, dataclasses.asdict(check)))
            return check

        return the_better(self.planner, self._size, known, plan, compare)


def the_better(
    planner: Planner,
    size: Size,
    measured: sensitivities.Sensitivities,
    plan: Plan,
    compare: Callable[[], PlanCheck],
) -> Plan:
    """Of a plan and its stock mixture. One that breaks a limit or a pin cannot win."""
    if plan.is_stock:
        return plan
    try:
        check = compare()
    except ImatrixError as error:  # What was asked for can be done without it.
        log.warning("The plan could not be checked against %s: %s", plan.stock.name, error)
        return plan
    loses = check.worse and math.isfinite(check.stock_kld)
    if loses and (stock := planner.stock_plan(size, measured, plan.refined)):
        return dataclasses.replace(stock, check=dataclasses.replace(check, replaced=True))
    return dataclasses.replace(plan, check=check)


def compared(
    model: ModelHeader,
    plan: Plan,
    options: RunOptions,
    guide: ImatrixSource | Corpus,
    chunk_size: int,
    folder: Path,
    made: Path | None = None,
) -> PlanCheck:
    """Makes the stock model in `folder`, and the planned one unless it is `made`, and scores them.

    With a corpus for a `guide`, both are refined, on as few chunks as were measured.
    """
    chunks = min(options.chunks or CHUNKS, CHUNKS)
    options = dataclasses.replace(options, resume=False, chunks=chunks)
    stock = folder / "stock.gguf"
    recipes = {stock: Recipe(plan.stock.name, override_kv=plan.recipe.override_kv)}
    if made is None or plan.refined:
        made = folder / "planned.gguf"
        recipes[made] = plan.recipe.plain()
    requests = [
        Request(dataclasses.replace(recipe, allow_requantize=True), path)
        for path, recipe in recipes.items()
    ]
    size = min(chunk_size, 512)
    scoring = for_scoring(options, min(16, CHECKED_TOKENS // size), size)
    try:
        if isinstance(guide, Corpus):
            quantize_all(model, requests, options, corpus=guide)
        else:
            quantize_all(model, requests, options, imatrix=guide)
        models = model.paths[0], stock, made
        found = run_evaluation(models, Text((), None, TextOptions()), scoring)
    finally:
        for path in recipes:
            path.unlink(missing_ok=True)
            shutil.rmtree(beside(path, ".checkpoint"), ignore_errors=True)
    theirs, ours = found.models
    noise = next(((d.kld_error, d.within_noise) for d in found.differences), (None, False))
    return PlanCheck(ours.kld, theirs.kld, *noise, found.tokens, isinstance(guide, Corpus))
