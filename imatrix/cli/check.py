from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import imatrix as library
from imatrix.cli.common import ImatrixFile, Json, OutputFormatOption, counted, print_json, say
from imatrix.cli.flags import with_options

if TYPE_CHECKING:
    from imatrix.analysis.suspects import Problem

_OF_A_KIND = 5


@with_options("check", keep_split={"hidden": True}, allow_requantize={"hidden": True})
def check(
    file: ImatrixFile,
    model: Annotated[
        str,
        typer.Option("-m", "--model", metavar="MODEL", help="The model that is to be quantized."),
    ],
    options: dict[str, Any],
    type: Annotated[
        str | None,
        typer.Option("--type", metavar="TYPE", help="Default: the most demanding types."),
    ] = None,
    fix: Annotated[
        bool, typer.Option("--fix", help="Write a mended copy to OUT, and check that.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT", help="The mended copy.")
    ] = None,
    output_format: OutputFormatOption = None,
    as_json: Json = False,
) -> None:
    """Tell whether an imatrix will quantize a model, and whether it will do well."""
    from dataclasses import asdict

    from imatrix.encode import tensor_types
    from imatrix.options.recipe import Recipe
    from imatrix.options.run import CommonOptions

    if fix != (output is not None):
        raise typer.BadParameter("--fix and -o OUT go together")
    changes = []
    if output is not None:
        recipe = Recipe.of(options, type=type or "Q8_0")
        tensor_types.require_types(recipe, CommonOptions.of(options).launch)
        changes = library.fix(
            file, model, output, output_format=output_format, progress=True
        ).changes
    judged = output or file
    verdict = library.check(judged, model, type, progress=True, **options)

    if as_json:
        result = {"ok": verdict.ok, **asdict(verdict)}
        if fix:
            result |= {"output": output, "changes": [asdict(change) for change in changes]}
        print_json(result)
    else:
        for change in changes:
            say(": ".join(filter(None, (change.kind, change.tensor, change.message))), indent=2)
        if fix:
            say(f"Wrote {output}, with {counted(len(changes), 'change')}.")
        _print_problems(verdict.problems)
        counts = Counter(problem.severity for problem in verdict.problems)
        types = ", ".join(verdict.types)
        tally = f"{counted(counts['error'], 'error')}, {counted(counts['warning'], 'warning')}"
        outcome = "will succeed" if verdict.ok else "will fail"
        if type is None:
            types = f"the most demanding types ({types})"
            outcome = "will succeed" if verdict.ok else "will fail with at least one"
        say(f"{judged}: {tally}. Quantizing to {types} {outcome}.", indent=2)
    if not verdict.ok:
        raise typer.Exit(1)


def _print_problems(problems: Iterable["Problem"]) -> None:
    kinds = defaultdict(list)
    # What concerns the whole file, and then errors, come last: the start may scroll away.
    for problem in sorted(problems, key=lambda p: (p.tensor is None, p.severity == "error")):
        kinds[problem.severity, problem.kind].append(problem)
    for (severity, kind), alike in kinds.items():
        for problem in alike[:_OF_A_KIND]:
            say(": ".join(filter(None, (severity, problem.tensor, problem.message))), indent=2)
        if more := len(alike[_OF_A_KIND:]):
            say(f"  and {more} more of the kind {kind}; --json lists all")
