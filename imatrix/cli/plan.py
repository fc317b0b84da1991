"""`imatrix plan`, and what `quantize --size` shares with it."""

import collections
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import imatrix as library
from imatrix.cli.common import Json, figure, print_json, print_table, say
from imatrix.cli.flags import Files, with_options
from imatrix.options.plan import is_planned
from imatrix.units import byte_size

if TYPE_CHECKING:
    from imatrix.stages.allocate.plans import Plan

SIZE_HELP = "The most that the model may take: bytes (22G), bits (4.5bpw) or a mixture's (Q4_K_M)."
Check = Annotated[
    bool | None,
    typer.Option(
        "--check/--no-check",
        help="Compare the plan with the stock mixture on held-out text. Default: yes, except for "
        "a plan from existing sensitivities that makes no model.",
        show_default=False,
    ),
]


@with_options("plan", threads={"min": 1})
def plan(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A GGUF model, best in BF16 or F16.")
    ],
    options: dict[str, Any],
    output: Annotated[
        Path,
        typer.Option("-o", "--output", metavar="RECIPE", help="A file for --tensor-type-file."),
    ],
    size: Annotated[str | None, typer.Option("--size", metavar="SIZE", help=SIZE_HELP)] = None,
    refine: Annotated[
        bool, typer.Option("--refine", help="Plan for a model that will be refined.")
    ] = False,
    check: Check = None,
    imatrix: Annotated[
        str | None,
        typer.Option("--imatrix", metavar="FILE", help="For the check. Default: collect one."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option("--html", metavar="PAGE", help="Show the plan as a page.")
    ] = None,
    files: Files = None,
    as_json: Json = False,
) -> None:
    """Choose a type for each tensor by measurement, for the best model of a size."""

    if not is_planned(options | {"size": size}):
        raise typer.BadParameter("give --size SIZE or --fit-in MEMORY")
    options |= {"refine": refine, "check": check, "imatrix": imatrix, "html": html, "files": files}
    result = library.plan(model, output, size, progress=True, **options)
    if as_json:
        tensors = [
            {"name": name, "type": kind, "bytes": result.tensor_bytes[name]}
            for name, kind in result.types.items()
        ]
        print_json({"output": output, **described(result), "tensors": tensors})
        return
    print_types((kind, result.tensor_bytes[name]) for name, kind in result.types.items())
    print_verdict(result)
    figures = f"{byte_size(result.file_bytes)}, {result.bits_per_weight:.2f} bits per weight"
    say(f"Wrote {output}: {figures}.")
    say(f"Quantize with it as --tensor-type-file, an imatrix, and the type {result.type}.")
    if (number := result.keys.get("general.file_type")) is not None:
        say(f"Add --override-kv general.file_type=int:{number} to label it {result.file_type}.")


def described(result: "Plan") -> dict[str, Any]:
    return {
        "size": result.size,
        "type": result.type,
        "file_type": result.file_type,
        "bytes": result.nbytes,
        "file_bytes": result.file_bytes,
        "bits_per_weight": result.bits_per_weight,
        "filled": result.filled,
        "refined": result.refined,
        "predicted_kld": result.predicted_kld,
        "measured_on": result.measured_on,
        "fit": result.fit and result.fit._asdict(),
        "speed": result.speed and result.speed._asdict(),
        "stock": result.stock._asdict(),
        "is_stock": result.is_stock,
        "check": result.check and asdict(result.check) | {"worse": result.check.worse},
    }


def print_types(tensors: Iterable[tuple[str, int]]) -> None:
    """A row for each type, from each tensor's type and bytes."""
    sizes = collections.defaultdict(list)
    for kind, nbytes in tensors:
        sizes[kind].append(nbytes)
    ranked = sorted(sizes.items(), key=lambda item: -sum(item[1]))
    print_table(["Type", "Tensors", "Size"], [[k, len(of), byte_size(sum(of))] for k, of in ranked])


def print_verdict(result: "Plan") -> None:
    stock = result.stock
    named = f"{stock.name} ({byte_size(stock.file_bytes)})"
    check = result.check
    if result.is_stock:
        say(f"These are the types of {stock.name}, since no plan was better.")
    if result.predicted_kld is not None:
        other = ""
        if stock.kld is not None and not result.is_stock:
            how = " without refining" if result.refined else ""
            other = f", against {figure(stock.kld, 3)} for {named}{how}"
        text = ", ".join(result.measured_on)
        say(f"Predicted divergence, on {text} only: {figure(result.predicted_kld, 3)}{other}.")
    if check:
        how = ""
        if result.refined:
            how = ", both refined on a short text" if check.refined else ", both before refining"
        whose = " for the plan" if check.replaced else ""
        say(
            f"On held-out text: {figure(check.kld, 3)}{whose}, against "
            f"{figure(check.stock_kld, 3)} for {named}{how}."
        )
    elif not result.is_stock:
        say(f"The plan was not checked against {stock.name}; --check does that.")
    if speed := result.speed:
        say(f"Expected speed: about {speed.ratio:.0%} of {speed.mixture}'s, on {speed.place}.")
    if fit := result.fit:
        taken = f"{byte_size(fit.memory_bytes)} of {byte_size(fit.limit_bytes)}"
        say(f"Memory at a context of {fit.context:,} tokens: {taken}.")
