"""`quantize`: a model and an imatrix -> a quantized model, or several."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, overload

from imatrix.encode.targets import other_splits
from imatrix.encode.tensor_types import require_types
from imatrix.errors import ModelError, OptionError, OutputError
from imatrix.formats import names, provenance
from imatrix.formats.imatrices import ImatrixSource
from imatrix.formats.model import read_model
from imatrix.options.catalog import OPTIONS, accepted, documented
from imatrix.options.declaring import flag
from imatrix.options.keywords import QuantizeKeywords
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.options.values import FilePath, as_paths
from imatrix.stages.allocate.plans import PLANNED
from imatrix.stages.refine.run import refining_options
from imatrix.store.outputs import output_folder
from imatrix.text.chunks import Corpus
from imatrix.workflows.batch import Quantized, Request, quantize_all

__all__ = ["Quantized", "quantize"]

Types = list[str] | tuple[str, ...]


@overload
def quantize(
    model: FilePath,
    output: FilePath | None,
    type: str | None = None,
    *,
    size: str | int | None = None,
    sensitivities: FilePath | None = None,
    only_types: str | Iterable[str] | None = None,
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
@documented("quantize", "refine")
def quantize(
    model: FilePath,
    output: FilePath | None,
    type: str | Types | None = None,
    *,
    size: str | int | None = None,
    sensitivities: FilePath | None = None,
    only_types: str | Iterable[str] | None = None,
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

    In place of a type, `size` asks for the best model of that size, as in `plan`, which explains
    `sensitivities`, `only_types` and `check`. Without `imatrix` or `refine`, one is collected.

    A dry run needs no output. `refine` runs the model over `files` and `texts`, or the built-in
    corpus, and lets later columns make up for the error of earlier ones. The options for text and
    for running a model belong to `refine` and `size`.
    """
    keywords = accepted(options, "quantize", "refine")
    if refine and imatrix is not None:
        raise OptionError(
            "--refine collects its own importances from text, so it takes no --imatrix; "
            "leave one of them out."
        )
    if output is None and not dry_run:
        raise OptionError("There is no output; name one with -o, or ask for a --dry-run.")
    if (type is None) == (size is None):
        raise OptionError("Give either a type or a size.")
    if size is not None:
        from imatrix.workflows.sized import Wish, quantize_to_size  # Slow to import.

        wish = Wish.of(size, only_types, refine, None if dry_run else output, keywords)
        text = Corpus(as_paths(files or ()), texts, wish.options.text, reread=True)
        rules = as_paths(keywords.get("tensor_type_file", ()))
        return quantize_to_size(model, wish, text, sensitivities, imatrix, check, rules)
    assert type is not None
    planned = {"sensitivities": sensitivities, "only_types": only_types, "check": check}
    for name in (name for name, value in planned.items() if value is not None):
        raise OptionError(f"{flag(name)} is only for --size; leave it out.")
    if not refine:
        _refuse_running(keywords | {"files": files, "texts": texts})
    several = isinstance(type, list | tuple)
    recipes = _recipes(keywords, type if isinstance(type, list | tuple) else [type])
    keywords["override_kv"] = recipes[0].override_kv  # Refining runs the model as it will be.
    run = refining_options(keywords | {"output": output}) if refine else RunOptions.of(keywords)
    for recipe in recipes:
        require_types(recipe, run.launch)
    corpus = Corpus(as_paths(files or ()), texts, run.text, reread=True) if refine else None
    header = read_model(model, run.progress)
    with contextlib.ExitStack() as stack:
        requests = [Request(recipe, output) for recipe in recipes]
        if several and output is not None and not dry_run:
            folder = stack.enter_context(output_folder(output))
            name = names.model_name(header.paths[0].name)
            requests = [Request(r, folder / names.file_name(name, r.type)) for r in recipes]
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
    first = Recipe.take({**keywords}, type=types[0])
    return list({each.type: each for each in (replace(first, type=t) for t in types)}.values())


def _refuse_running(keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if (
            value is None
            or value is False
            or (name in OPTIONS and OPTIONS[name].serves("quantize"))
        ):
            continue
        shown = {"files": "-f", "texts": "texts"}.get(name, flag(name))
        raise OptionError(f"{shown} is only for refining; add --refine, or leave it out.")
