"""The steps from a size to a checked plan, which `plan` and `quantize --size` share."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from imatrix.analysis import entry_shapes
from imatrix.encode import families
from imatrix.errors import ImatrixError, MismatchError, OptionError
from imatrix.formats import file_kinds, sensitivities
from imatrix.formats.imatrices import ImatrixSource, given
from imatrix.formats.model import ModelHeader
from imatrix.options.catalog import OPTIONS
from imatrix.options.declaring import flag
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.options.values import FilePath, as_paths
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.stages.allocate.planner import Planner
from imatrix.stages.allocate.plans import Plan, PlanCheck
from imatrix.stages.allocate.sizes import Size
from imatrix.stages.collect.run import Collecting
from imatrix.stages.evaluate.run import evaluate
from imatrix.stages.refine.run import refining_options
from imatrix.stages.sensitivity.run import CHUNKS, Measuring, measuring_key
from imatrix.store import digests
from imatrix.store.keys import Key
from imatrix.store.outputs import Kind, beside, claiming_all
from imatrix.store.workdir import Record, WorkDir
from imatrix.text.chunks import Corpus
from imatrix.text.sources import BUILT_IN
from imatrix.workflows.batch import Request, quantize_all

log = logging.getLogger(__name__)

CHECKED_TOKENS = 4096
_IMATRIX = "imatrix.gguf"
_NOT_WITH_A_SIZE = {
    "pure": "pin tensors with --tensor-type, or limit the types with --only-types",
    "prune_layers": "prune with --type COPY first, and plan for the result",
    "include_weights": "a plan counts on every entry of the imatrix",
    "exclude_weights": "a plan counts on every entry of the imatrix",
}


@dataclasses.dataclass(frozen=True)
class Wish:
    """What a user asks of a plan. It is checked before any model is read."""

    size: Size
    types: tuple[str, ...]
    pins: Recipe
    refine: bool
    options: RunOptions
    flags: frozenset[str]
    """Of the options that the user gave."""

    @classmethod
    def of(
        cls,
        size: str | int,
        only_types: Any,
        refine: bool,
        output: FilePath | None,
        keywords: Mapping[str, Any],
    ) -> "Wish":
        pins = Recipe.take({**keywords}, type=families.PROBE)
        for name in pins.given() & _NOT_WITH_A_SIZE.keys():
            raise OptionError(f"--size takes no {flag(name)}: {_NOT_WITH_A_SIZE[name]}.")
        options = refining_options({**keywords, "override_kv": pins.override_kv, "output": output})
        flags = frozenset(map(flag, keywords))
        return cls(Size.of(size), families.allowed(only_types), pins, refine, options, flags)


class Planning:
    """Unfinished work lies in the folder OUTPUT.planning, until `working` ends well."""

    def __init__(
        self,
        model: ModelHeader,
        wish: Wish,
        corpus: Corpus,
        file: FilePath | None,
        imatrix: ImatrixSource | None,
    ) -> None:
        """`file` holds the sensitivities, or is to. Whatever can be refused is refused here."""
        self._model, self._wish, self._corpus, self._file = model, wish, corpus, file
        self._options, self._imatrix = wish.options, imatrix
        self._inputs: list[FilePath] = [*model.paths, *corpus.paths]
        if imatrix is not None:
            matrix, label = given(imatrix)
            if why := entry_shapes.foreign_by_shapes(matrix, model):
                raise MismatchError(
                    f"{label} is not for {model.paths[0]}: {why}; collect one from this model."
                )
            self._inputs += [] if matrix is imatrix else [label]
        self._key = measuring_key(model, corpus, wish.options)
        self._known = None
        if file is not None and os.path.exists(as_paths(file)[0]):  # noqa: PTH110
            self._known = sensitivities.load(Path(file), model, self._key, corpus.names)
        self.planner = Planner(
            model, wish.pins, wish.types, [wish.size], wish.options.launch, len(corpus.names)
        )
        self.planner.require_reachable(wish.size, self._known.standard if self._known else None)
        self.measures = self._known is None

    def refuse_idle_options(self) -> None:
        """For a call in which the options for text and for running serve only the measuring."""
        if self._known is None:
            return
        given = set(self._wish.flags)
        if self._corpus.names != [BUILT_IN]:
            given.update(("text", "piped text"))
        for name, difference in self._key.differences(self._known.key):
            if name in given:
                raise MismatchError(
                    f"{self._file} is from a run with {difference}, which would have no effect; "
                    "leave that out, or name a new file to measure again."
                )

    @property
    def inputs(self) -> list[FilePath]:
        """The files that no output may replace."""
        return [*self._inputs, *([] if self._file is None else [self._file])]

    @contextlib.contextmanager
    def working(
        self, outputs: Sequence[tuple[FilePath | None, Kind]] = (), inputs: Sequence[FilePath] = ()
    ) -> Iterator[None]:
        """Reserves these further outputs, which replace none of these further inputs."""
        with contextlib.ExitStack() as stack:
            if self.measures:
                outputs = [*outputs, (self._file, file_kinds.SENSITIVITIES)]
                stack.enter_context(claiming_all(outputs, [*self._inputs, *inputs]))
            else:
                stack.enter_context(claiming_all(outputs, [*self.inputs, *inputs]))
            opening = WorkDir.temporary()
            if (output := self._options.output) is not None:
                opening = WorkDir.locked(beside(output, ".planning"), owner=output)
            self._work = stack.enter_context(opening)
            self._folder = self._work.folder
            self._checkpoint = None
            if self.measures:
                place, resume = self._folder / "measuring", self._options.resume
                self._checkpoint = stack.enter_context(
                    Checkpoint.of(place, self._key, [self._model], resume)
                )
            yield
            if self._checkpoint:
                self._checkpoint.remove()
            (self._folder / _IMATRIX).unlink(missing_ok=True)
            self._work.commit("imatrix", None)

    def sensitivities(self) -> sensitivities.Sensitivities:
        if self._known is None:
            assert self._checkpoint
            names = self.planner.measurable
            self._known = Measuring(
                self._model, names, families.ALL, self._corpus, self._options, self._checkpoint
            ).execute()
            if self._file is not None:
                self._known.save(Path(self._file))
                self._checkpoint.remove()
        return self._known

    def plan(self) -> Plan:
        return self.planner.plan(self._wish.size, self.sensitivities(), self._wish.refine)

    def imatrix(self, most_chunks: int | None = None) -> ImatrixSource:
        """The user's, or else one that is collected now, with an entry for the head."""
        if self._imatrix is None:
            chunks = min(filter(None, (self._options.chunks, most_chunks)), default=None)
            path = self._folder / _IMATRIX
            options = dataclasses.replace(
                self._options,
                output=path,
                process_output=True,
                chunks=chunks,
                resume=self._options.resume is not False,
            )
            record = self._work.records.get("imatrix")
            if record and path.exists() and digests.of_file(path) != record.outputs[_IMATRIX]:
                path.unlink()
            self._imatrix = Collecting(options, self._corpus).execute(self._model.paths[0], ())
            self._work.commit("imatrix", Record(Key(""), outputs={_IMATRIX: digests.of_file(path)}))
        return self._imatrix

    def checked(self, plan: Plan, made: Path | None = None) -> Plan:
        """With its check. `made` is the model made from it, if there is one already."""
        try:
            return dataclasses.replace(plan, check=self._check(plan, made))
        except ImatrixError as error:  # What was asked for is done, and must not be lost.
            log.warning("The plan could not be checked against %s: %s", plan.stock.name, error)
            return plan

    def _check(self, plan: Plan, made: Path | None) -> PlanCheck:
        pins, options = self._wish.pins, dataclasses.replace(self._options, resume=False)
        recipes = {"stock": Recipe(plan.stock.name, allow_requantize=True)}
        if made is None or plan.refined:  # Refining the stock mixture too would take as long again.
            made = None
            recipes["planned"] = dataclasses.replace(plan.recipe, allow_requantize=True)
        paths = [self._folder / f"{name}.gguf" for name in recipes]
        requests = [
            Request(dataclasses.replace(recipe, override_kv=pins.override_kv), path)
            for recipe, path in zip(recipes.values(), paths, strict=True)
        ]
        size = min(self.sensitivities().chunk_size, 512)
        machine = vars(options) | vars(options.engine)
        keywords: dict[str, Any] = {
            name: machine[name]
            for name, each in OPTIONS.items()
            if each.serves("evaluate") and each.serves("plan") and not each.results
            if name in machine and machine[name] not in (None, ())
        }
        keywords |= {"ctx_size": size, "chunks": min(16, CHECKED_TOKENS // size)}
        keywords |= {"override_kv": dict(pins.override_kv), "resume": False}
        try:
            quantize_all(self._model, requests, options, imatrix=self.imatrix(CHUNKS))
            found = evaluate(self._model.paths[0], paths[0], made or paths[1], **keywords)
        finally:
            for path in paths:
                path.unlink(missing_ok=True)
        stock, planned = found.models
        noise = next(((d.kld_error, d.within_noise) for d in found.differences), (None, False))
        return PlanCheck(planned.kld, stock.kld, *noise, found.tokens)
