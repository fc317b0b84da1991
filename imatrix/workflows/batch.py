"""Any number of quantized models from one source, in one pass over it."""

import collections
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from imatrix.analysis import entry_shapes
from imatrix.analysis.suspects import Problem
from imatrix.encode import validate
from imatrix.encode.jobs import slab_rows
from imatrix.encode.rotated_source import require_rotatable, rotated, with_guard
from imatrix.encode.targets import Keys, Target, remove_other_splits, target_for
from imatrix.encode.tensor_types import choose_types
from imatrix.encode.writer import Writer, importances_of
from imatrix.engine.choice import Choice
from imatrix.errors import OptionError
from imatrix.formats import file_kinds, provenance
from imatrix.formats.imatrices import ImatrixSource, given
from imatrix.formats.model import ModelHeader
from imatrix.matrix import Imatrix
from imatrix.options.declaring import flag
from imatrix.options.recipe import Recipe
from imatrix.options.run import Launch, RunOptions
from imatrix.options.text import TokenOptions
from imatrix.options.values import FilePath
from imatrix.progress import Progress
from imatrix.stages.allocate.plans import PLANNED, Plan
from imatrix.stages.refine.run import Refinement, Refining, refines_head
from imatrix.store.outputs import claiming, replacing_together, require_room
from imatrix.text.chunks import Corpus
from imatrix.text.readers.files import read_template
from imatrix.workers.machine import Machine

log = logging.getLogger(__name__)

_BYTES_A_VALUE = 12  # While it is encoded: as read, as a float, and in its new type, at the most.


@dataclass(frozen=True)
class Request:
    """A model to make. If it is split, its parts are named after `output`."""

    recipe: Recipe
    output: FilePath | None
    keys: Keys = field(default_factory=dict)
    """For its header, whether or not it is refined."""


@dataclass(frozen=True)
class Quantized:
    """What `quantize` wrote, or would write."""

    outputs: list[Path]
    """The files written: none after a dry run, several for a split model."""
    type: str
    tensors: list[Choice]
    """By their names in the source."""
    source_bytes: int
    weights: int
    problems: list[Problem]
    """What `check` warns of."""
    seconds: float
    """The time of the whole call, which several types share."""
    refinement: Refinement | None = None
    file_bytes: int | None = None
    """The size of the files, headers included. None after a dry run."""
    plan: Plan | None = None
    """If it was made for a size."""

    @property
    def nbytes(self) -> int:
        """The size of the tensors, without the header."""
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    @property
    def fallbacks(self) -> list[Choice]:
        return [tensor for tensor in self.tensors if tensor.fallback_from]


@dataclass(eq=False)
class _Output:
    recipe: Recipe
    target: Target
    matrix: Imatrix | None  # The entries that the recipe takes.
    problems: list[Problem]
    refinement: Refinement | None = None

    @property
    def has_blocks(self) -> bool:
        return any(choice.converted and choice.block_size > 1 for choice in self.target.tensors)


def recipe_of(keywords: Mapping[str, Any], kind: str) -> Recipe:
    """With the chat template that a command's keywords name."""
    path = TokenOptions.of(keywords).chat_template_file
    return Recipe.of(keywords, type=kind, chat_template=read_template(path))


def foresee(
    model: ModelHeader, requests: Sequence[Request], *, with_imatrix: bool, launch: Launch
) -> list[Target]:
    """The files, types and sizes that `quantize_all` would make. It needs no imatrix yet."""
    recipes = [request.recipe for request in requests]
    if rotating := [recipe for recipe in recipes if recipe.rotate]:
        require_rotatable(model, rotating[0], launch)
    plans = choose_types(model, recipes, with_imatrix=with_imatrix, launch=launch)
    return [
        target_for(model, request.recipe, choices, request.output, request.keys)
        for request, choices in zip(requests, plans, strict=True)
    ]


def quantize_all(
    model: ModelHeader,
    requests: Sequence[Request],
    options: RunOptions,
    *,
    imatrix: ImatrixSource | None = None,
    corpus: Corpus | None = None,
    dry_run: bool = False,
    inputs: Iterable[FilePath] = (),
    quiet: bool = False,
) -> list[Quantized]:
    """Makes the models, once none of them is refused, and returns a result for each in order.

    They appear together or not at all. With a `corpus` they are refined instead, side by
    side. No output may replace the model, the imatrix, the text or any of `inputs`. It is
    `quiet` about a file whose recipe is not the user's.
    """
    started = time.monotonic()
    matrix, label = (None, "") if imatrix is None else given(imatrix)
    imatrix_file = None if matrix is imatrix else label
    guided = corpus is not None or matrix is not None
    targets = foresee(model, requests, with_imatrix=guided, launch=options.launch)
    outputs = []
    warnings: list[str] = []
    for request, target in zip(requests, targets, strict=True):
        recipe = request.recipe
        taken = None if matrix is None else _entries_taken(matrix, recipe, label)
        problems = validate.vet(
            model, recipe, target.tensors, taken, label, refine=corpus is not None, dry_run=dry_run
        )
        warnings += validate.warnings(model, recipe, target.tensors, problems, matrix is not None)
        # A planned file is the same whether its imatrix came from a file or not.
        file = None if PLANNED in target.overrides else imatrix_file
        keys = {} if taken is None else provenance.keys(taken, file)
        target = replace(target, paths=[] if dry_run else target.paths, keys=keys)
        outputs.append(_Output(recipe, target, taken, problems))

    with contextlib.ExitStack() as stack:
        sources = *model.paths, *(corpus.paths if corpus else ()), *filter(None, [imatrix_file])
        _claim(stack, [output.target.paths for output in outputs], [*sources, *inputs])
        for warning in dict.fromkeys(warnings):
            log.log(logging.DEBUG if quiet else logging.WARNING, "%s", warning)
        _make(model, [output for output in outputs if output.target.paths], corpus, options)
        for first, *_ in filter(None, (output.target.paths for output in outputs)):
            remove_other_splits(first, [*sources, *inputs])
        return [_result(model, output, time.monotonic() - started) for output in outputs]


def _entries_taken(matrix: Imatrix, recipe: Recipe, label: str) -> Imatrix:
    entries = {name: entry for name, entry in matrix.items() if recipe.takes_entry(name)}
    if len(entries) == len(matrix):
        return matrix
    if not entries:
        option = flag("include_weights" if recipe.include_weights else "exclude_weights")
        raise OptionError(f"{label} has no entry left after {option}; check its spelling.")
    return Imatrix(
        entries, chunk_count=matrix.chunk_count, datasets=matrix.datasets, metadata=matrix.metadata
    )


def _claim(
    stack: contextlib.ExitStack, models: Sequence[Sequence[Path]], inputs: Sequence[FilePath]
) -> None:
    """Only a first part stays locked, since there may be more parts than files can be open."""
    for path, count in collections.Counter(itertools.chain(*models)).items():
        if count > 1:
            raise OptionError(f"{path} is the output of {count} models; give each its own.")
    for first, *others in filter(None, models):
        stack.enter_context(claiming(first, file_kinds.MODEL, inputs))
        for path in others:
            with claiming(path, file_kinds.MODEL, inputs):
                pass


def _make(
    model: ModelHeader, outputs: Sequence[_Output], corpus: Corpus | None, options: RunOptions
) -> None:
    # Beside types that can be refined, one such as BF16 is simply written. Alone it is refused.
    refined = []
    if corpus:
        refined = [each for each in outputs if each.has_blocks] or list(outputs)
    if plain := [each for each in outputs if each not in refined]:
        _write(model, plain, options)
    if not corpus:
        return
    _refine(model, [each for each in refined if not each.recipe.rotate], corpus, options)
    if rotating := [each for each in refined if each.recipe.rotate]:
        with rotated(model, rotating[0].target.paths[0], options) as source:
            _refine(source, rotating, corpus, options)


def _refine(
    model: ModelHeader, outputs: Sequence[_Output], corpus: Corpus, options: RunOptions
) -> None:
    for head in (True, False):
        if alike := [each for each in outputs if refines_head(model, each.target) == head]:
            wanted = [
                (each.recipe, with_guard(each.target) if each.recipe.rotate else each.target)
                for each in alike
            ]
            results = Refining(model, wanted, corpus, options).execute()
            for output, result in zip(alike, results, strict=True):
                output.refinement = result


def _write(model: ModelHeader, outputs: Sequence[_Output], options: RunOptions) -> None:
    # Only models that take the same entries can share what is encoded.
    passes: dict[tuple[str, ...], list[_Output]] = collections.defaultdict(list)
    for output in outputs:
        passes[tuple(output.matrix or ())].append(output)
    encodings = {
        (number, choice.name, choice.type)
        for number, alike in enumerate(passes.values())
        for output in alike
        for choice in output.target.tensors
    }
    total = sum(model.tensors[name].nbytes for _, name, _ in encodings)
    title = f"Quantizing to {outputs[0].recipe.type}"
    if len(outputs) > 1:
        title = f"Quantizing to {len(outputs)} types"
    paths = [path for output in outputs for path in output.target.paths]
    what = f"{paths[0]}, with {len(paths) - 1} more," if len(paths) > 1 else paths[0]
    require_room(paths[0].parent, sum(output.target.nbytes for output in outputs), what)
    with (
        replacing_together([output.target.paths for output in outputs]) as files,
        Progress(options.progress, title, total, unit="B") as bar,
        Writer(model, _threads(model, outputs, options), options.launch, bar.advance) as writer,
    ):
        staged = dict(zip(paths, itertools.chain(*files), strict=True))
        for alike in passes.values():
            targets = [each.target for each in alike]
            matrix = alike[0].matrix or Imatrix()
            writer.lay_out(replace(t, paths=[staged[path] for path in t.paths]) for t in targets)
            importances = {
                name: importances_of(matrix[name], tensor.shape[0])
                for name, tensor in model.tensors.items()
                if name in matrix and entry_shapes.fits(matrix[name], tensor)
            }
            names = dict.fromkeys(choice.name for target in targets for choice in target.tensors)
            writer.write([writer.job([name], importances) for name in names])
        model.require_unchanged()


def _threads(model: ModelHeader, outputs: Sequence[_Output], options: RunOptions) -> int:
    """Each holds one slab of rows, so --max-buffer-size limits their number."""
    shapes = [tensor.shape for tensor in model.tensors.values()]
    slab = _BYTES_A_VALUE * max(width * min(rows, slab_rows(width)) for width, rows, *_ in shapes)
    limits = filter(None, (output.recipe.max_buffer_size for output in outputs))
    most = [max(1, (mebibytes << 20) // slab) for mebibytes in limits]
    return min([options.threads or Machine.here().cores, *most])


def _result(model: ModelHeader, output: _Output, seconds: float) -> Quantized:
    target = output.target
    return Quantized(
        outputs=list(target.paths),
        type=output.recipe.type,
        tensors=list(target.tensors),
        source_bytes=model.nbytes,
        weights=sum(math.prod(model.tensors[choice.name].shape) for choice in target.tensors),
        problems=output.problems,
        seconds=seconds,
        refinement=output.refinement,
        file_bytes=sum(path.stat().st_size for path in target.paths) or None,
    )
