"""`quantize`: a model and an imatrix -> a quantized model, or several."""

import contextlib
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, overload

from imatrix.encode.targets import other_splits
from imatrix.encode.tensor_types import require_types
from imatrix.errors import ModelError, OptionError, OutputError
from imatrix.formats import file_kinds, names, provenance
from imatrix.formats.imatrices import ImatrixSource
from imatrix.formats.model import read_model
from imatrix.ggml_types import UNQUANTIZED
from imatrix.options.catalog import accepted, documented
from imatrix.options.declaring import flag
from imatrix.options.keywords import QuantizeKeywords
from imatrix.options.plan import PlanOptions, is_planned
from imatrix.options.recipe import Recipe
from imatrix.options.run import CommonOptions, RunOptions
from imatrix.options.values import FilePath, as_paths
from imatrix.stages.allocate.plans import PLANNED, Plan
from imatrix.stages.refine.run import NOT_WHEN_REFINING
from imatrix.store.outputs import claiming_all, output_folder
from imatrix.text.chunks import Corpus
from imatrix.workflows.batch import Quantized, Request, quantize_all, recipe_of
from imatrix.workflows.plan import Planning

log = logging.getLogger(__name__)

Types = list[str] | tuple[str, ...]

_NOT_IN_WINDOWS = ("batch_size", "ubatch_size", "tensor_split")


@overload
def quantize(
    model: FilePath,
    output: FilePath | None,
    type: str | None = None,
    *,
    size: str | int | None = None,
    check: bool | None = None,
    imatrix: ImatrixSource | None = None,
    refine: bool = False,
    dry_run: bool = False,
    files: FilePath | Sequence[FilePath] | None = None,
    texts: Iterable[Any] | None = None,
    **options: Unpack[QuantizeKeywords],
) -> Quantized: ...
@overload
def quantize(
    model: FilePath,
    output: FilePath | None,
    type: Types,
    *,
    imatrix: ImatrixSource | None = None,
    refine: bool = False,
    dry_run: bool = False,
    files: FilePath | Sequence[FilePath] | None = None,
    texts: Iterable[Any] | None = None,
    **options: Unpack[QuantizeKeywords],
) -> list[Quantized]: ...
@documented("quantize")
def quantize(
    model: FilePath,
    output: FilePath | None,
    type: str | Types | None = None,
    *,
    size: str | int | None = None,
    check: bool | None = None,
    imatrix: ImatrixSource | None = None,
    refine: bool = False,
    dry_run: bool = False,
    files: FilePath | Sequence[FilePath] | None = None,
    texts: Iterable[Any] | None = None,
    **options: Unpack[QuantizeKeywords],
) -> Quantized | list[Quantized]:
    """Quantizes `model` to llama-quantize's `type`, once `check` has found no error.

    A list of types is made in one pass, and gives a list of results. `output` is then a folder,
    in which the files have names such as Model-Q4_K_M.gguf.

    In place of a type, `size` or `fit_in` asks for the best model that fits, as in `plan`, with
    `sensitivities`, `only_types` and `check`. Without `imatrix` or `refine`, one is collected.

    A dry run needs no output. `refine` runs the model over `files` and `texts`, or the built-in
    corpus, and lets later columns make up for the error of earlier ones. The options for text and
    for running a model belong to `refine` and `size`.
    """
    keywords = accepted(options, "quantize")
    if refine and imatrix is not None:
        raise OptionError(
            "--refine collects its own importances from text, so it takes no --imatrix; "
            "leave one of them out."
        )
    if output is None and not dry_run:
        raise OptionError("There is no output; name one with -o, or ask for a --dry-run.")
    planned = type is None and is_planned(keywords | {"size": size})
    if (type is None) != planned or (type is not None and size is not None):
        raise OptionError("Give either a type or a size.")
    if refine:
        Recipe.of(keywords, type="Q8_0").refuse(NOT_WHEN_REFINING, "--refine")
    elif keywords.get("rotate"):
        raise OptionError("--rotate is only for refining; add --refine, or leave it out.")
    several = isinstance(type, list | tuple)
    if keywords.get("rotate") and output and not several and names.ROTATED not in Path(output).name:
        message = "Only recent builds of llama.cpp will load %s, so put %r in its name."
        log.warning(message, output, names.ROTATED)
    if planned:
        planning = Planning(model, size, keywords, files, texts, imatrix)
        return _to_size(planning, None if dry_run else output, imatrix, refine, check)
    assert type is not None
    _refuse_idle(keywords | {"check": check, "files": files, "texts": texts}, refine)
    recipes = _recipes(keywords, type if isinstance(type, list | tuple) else [type])
    run = RunOptions.for_recipe(keywords, recipes[0])
    run.engine.require_windows()
    for recipe in recipes:
        require_types(recipe, run.launch)
    corpus = Corpus(as_paths(files or ()), texts, run.text, reread=True) if refine else None
    header = read_model(model, run.progress)
    with contextlib.ExitStack() as stack:
        requests = [Request(recipe, output) for recipe in recipes]
        if several and output is not None and not dry_run:
            folder = stack.enter_context(output_folder(output))
            name = names.model_name(header.paths[0].name)
            requests = [Request(r, folder / names.file_name(name, _label(r))) for r in recipes]
            for request in requests:
                _require_same_method(Path(request.output or ""), refine)
        rule_files = as_paths(keywords.get("tensor_type_file", ()))
        results = quantize_all(
            header,
            requests,
            run,
            imatrix=imatrix,
            corpus=corpus,
            dry_run=dry_run,
            inputs=rule_files,
        )
    return results if several else results[0]


def _to_size(
    planning: Planning,
    output: FilePath | None,
    imatrix: ImatrixSource | None,
    refine: bool,
    check: bool | None,
) -> Quantized:
    """Without an output, it is a dry run."""
    started = time.monotonic()
    if output is None and planning.measures:
        raise OptionError(
            "A --dry-run of --size needs --sensitivities that exist; `imatrix plan` makes them."
        )
    if imatrix is not None or output is None:
        planning.refuse_idle_options()

    def make(plan: Plan) -> Quantized:
        [result] = quantize_all(
            planning.header,
            [Request(plan.recipe, output, plan.keys)],
            planning.options,
            imatrix=imatrix,
            corpus=planning.corpus if imatrix is None else None,
            dry_run=output is None,
            inputs=planning.inputs,
        )
        return result

    with planning.working(output):
        with claiming_all([(output, file_kinds.MODEL)], planning.inputs):
            pass  # To refuse it early. Writing claims it again.
        plan = planning.plan(refine)
        checks = output is not None and check is not False
        if checks and refine:  # First, so that no hours go into a plan that loses.
            plan = planning.checked(plan)
        if output is not None and not refine:
            imatrix = planning.imatrix()
        result = make(plan)
        if checks and not refine:
            plan = planning.checked(plan, result.outputs[0])
            if plan.check and plan.check.replaced:
                result = make(plan)
    for warning in plan.warnings():
        log.warning("%s", warning)
    return replace(result, plan=plan, seconds=time.monotonic() - started)


def _label(recipe: Recipe) -> str:
    return f"{recipe.type}_{names.ROTATED}" if recipe.rotate else recipe.type


def _require_same_method(output: Path, refine: bool) -> None:
    """The user named only the folder, and so did not ask to lose a model that took hours."""
    for path in (output, *other_splits(output)):
        with contextlib.suppress(ModelError):
            keys = read_model(path).metadata
            if PLANNED in keys or (provenance.REFINED in keys and not refine):
                raise OutputError(
                    f"{path} is planned or refined, and another kind of model would take its "
                    "name; move it, or choose another folder."
                )


def _recipes(keywords: dict[str, Any], types: Sequence[str]) -> list[Recipe]:
    """One for each type, however often and by whichever names it is given."""
    if not types:
        raise OptionError("The list of types is empty; name at least one.")
    first = recipe_of(keywords, types[0])
    recipes = list({each.type: each for each in (replace(first, type=t) for t in types)}.values())
    if recipes[1:]:  # Alone, such a type is refused.
        return [replace(r, rotate=False) if r.type in UNQUANTIZED else r for r in recipes]
    return recipes


def _refuse_idle(keywords: Mapping[str, Any], refine: bool) -> None:
    """Of a call without a size, the options that would have no effect."""
    used = {*Recipe.declarations(), *CommonOptions.declarations(), "threads", "chat_template_file"}
    for name, value in keywords.items():
        if value is not None and name in (*PlanOptions.declarations(), "check"):
            raise OptionError(f"{flag(name)} is only for --size; leave it out.")
        if value is None or value is False or name in used:
            continue
        if not refine:
            shown = {"files": "-f", "texts": "texts"}.get(name, flag(name))
            raise OptionError(f"{shown} is only for refining; add --refine, or leave it out.")
        if name in _NOT_IN_WINDOWS:
            raise OptionError(
                f"--refine takes no {flag(name)}: it computes each chunk whole, on one device."
            )
