from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import imatrix as library
from imatrix.cli import plan
from imatrix.cli.common import Json, counted, print_json, print_table, say
from imatrix.cli.flags import Files, with_options
from imatrix.cli.positional import Positional
from imatrix.options.plan import is_planned
from imatrix.units import byte_size

if TYPE_CHECKING:
    from imatrix.stages.refine.run import Refinement
    from imatrix.workflows.batch import Quantized


@with_options("quantize", threads={"min": 1})
def quantize(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A GGUF model, best in BF16 or F16.")
    ],
    options: dict[str, Any],
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[[OUT] TYPE [THREADS]]",
            help="As in llama-quantize, in place of -o, --type and -t.",
            show_default=False,
        ),
    ] = None,
    types: Annotated[
        list[str] | None,
        typer.Option(
            "--type",
            metavar="TYPE",
            help="As in llama-quantize: Q4_K_M, IQ2_XS, ... Repeat it to make several in one pass.",
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option("--size", metavar="SIZE", help=f"In place of --type. {plan.SIZE_HELP}"),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="OUT", help="The model to write, or a folder for several."
        ),
    ] = None,
    imatrix: Annotated[
        str | None, typer.Option("--imatrix", metavar="FILE", help="A GGUF or .dat imatrix.")
    ] = None,
    refine: Annotated[
        bool,
        typer.Option(
            "--refine",
            help="Run the model over text, and fit each weight to make up for the errors of "
            "quantizing: a better model of the same size, without an imatrix.",
        ),
    ] = False,
    check: plan.Check = None,
    files: Files = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show the types and sizes; needs no -o.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Quantize a model as llama-quantize does, after checking the imatrix, or refine it.

    The options for text and for running a model are for --refine, --size and --fit-in.
    """

    if words:
        given = Positional.of(words)
        if types or (output and given.output):
            raise typer.BadParameter("give OUT and TYPE after the model or as flags, not both")
        types = [given.type]
        output = output or given.output or given.default_output(model)
        options.setdefault("threads", given.threads)
    if not (types or is_planned(options | {"size": size})):
        raise typer.BadParameter("give --type TYPE, --size SIZE or --fit-in MEMORY")
    if types and (size is not None or "fit_in" in options):
        other = "--fit-in MEMORY" if size is None else "--size SIZE"
        raise typer.BadParameter(f"give --type TYPE or {other}, not both")
    if output is None and not dry_run:
        raise typer.BadParameter("give -o OUT, or --dry-run")
    options |= {"imatrix": imatrix, "refine": refine, "files": files, "dry_run": dry_run}
    options["check"] = check
    if types and len(types) > 1:
        _print_several(library.quantize(model, output, types, progress=True, **options), as_json)
        return
    kind = types[0] if types else None
    result = library.quantize(model, output, kind, size=size, progress=True, **options)
    if as_json:
        print_json(_described(result))
    else:
        _print_summary(result)


def _print_several(results: list["Quantized"], as_json: bool) -> None:
    if as_json:
        outputs = [path for result in results for path in result.outputs]
        models = list(map(_described, results))
        print_json({"outputs": outputs, "seconds": results[-1].seconds, "models": models})
        return
    print_table(
        ["Type", "File", "Size", "Bits per weight", "Fallbacks"],
        [
            [
                result.type,
                _files(result) if result.outputs else None,
                byte_size(result.file_bytes or result.nbytes),
                f"{result.bits_per_weight:.2f}",
                len(result.fallbacks),
            ]
            for result in results
        ],
        left=2,
    )
    total = byte_size(sum(result.file_bytes or result.nbytes for result in results))
    written = [result for result in results if result.outputs and not _is_kept(result)]
    if not results[0].outputs:
        say(f"Dry run: {counted(len(results), 'model')}, {total} of tensors.")
    elif kept := len(results) - len(written):
        say(f"Wrote {counted(len(written), 'model')} and kept {kept}, {total} in all.")
    else:
        say(f"Wrote {counted(len(written), 'model')}, {total} in all.")


def _files(result: "Quantized") -> str:
    others = len(result.outputs) - 1
    return f"{result.outputs[0]}" + (f" and {counted(others, 'more part')}" if others else "")


def _is_kept(result: "Quantized") -> bool:
    """Whether --resume found it finished."""
    refinement = result.refinement
    return bool(refinement and not (refinement.refined or refinement.standard))


def _described(result: "Quantized") -> dict[str, Any]:
    return {
        "output": next(iter(result.outputs), None),
        "outputs": result.outputs,
        "type": result.type,
        "bytes": result.nbytes,
        "file_bytes": result.file_bytes,
        "source_bytes": result.source_bytes,
        "bits_per_weight": result.bits_per_weight,
        "seconds": result.seconds,
        "refinement": result.refinement and _refinement(result.refinement),
        "plan": result.plan and plan.described(result.plan),
        "problems": [vars(problem) for problem in result.problems],
        "tensors": [
            {
                "name": tensor.name,
                "source": tensor.source,
                "type": tensor.type,
                "bytes": tensor.nbytes,
                "fallback_from": tensor.fallback_from,
            }
            for tensor in result.tensors
        ],
    }


def _refinement(refinement: "Refinement") -> dict[str, Any]:
    left_out = [{"chunk": chunk, "tensor": name} for chunk, name in refinement.left_out.items()]
    return {**vars(refinement), "left_out": left_out}


def _print_refinement(refinement: "Refinement") -> None:
    say(
        f"Refined {counted(len(refinement.refined), 'tensor')} on "
        f"{counted(refinement.chunks, 'chunk')} of {', '.join(refinement.datasets)}."
    )
    by_reason = defaultdict(list)
    for reasons in refinement.standard.values():
        for reason, matrices in reasons.items():
            by_reason[reason].append(matrices)
    for reason, counts in by_reason.items():
        what = f"{counted(sum(counts), 'matrix', 'matrices')} in {counted(len(counts), 'tensor')}"
        say(f"Standard encoding, where {reason}: {what}.", indent=2)
    if refinement.left_out:
        say(f"Chunks left out for NaN or infinity: {len(refinement.left_out)}.")


def _print_summary(result: "Quantized") -> None:
    from imatrix.matrix import Place

    plan.print_types((tensor.type, tensor.nbytes) for tensor in result.tensors)

    fallbacks = defaultdict(list)
    for tensor in result.fallbacks:
        fallbacks[tensor.fallback_from, tensor.type].append(Place.of(tensor.name).kind)
    for (intended, chosen), kinds in fallbacks.items():
        say(
            f"Fallback from {intended} to {chosen}, as rows do not divide into its blocks: "
            f"{counted(len(kinds), 'tensor')} ({', '.join(dict.fromkeys(kinds))}).",
            indent=2,
        )

    kept = _is_kept(result)
    if result.refinement and not kept:
        _print_refinement(result.refinement)

    if result.plan:
        plan.print_verdict(result.plan)

    tensors = f"{byte_size(result.nbytes)} of tensors from {byte_size(result.source_bytes)}"
    kind = f"planned for {result.plan.size}" if result.plan else result.type
    figures = f"{kind}, {tensors}, {result.bits_per_weight:.2f} bits per weight"
    if not result.file_bytes:
        say(f"Dry run: {figures}.", indent=2)
        return
    verb = "Kept" if kept else "Wrote"
    say(f"{verb} {_files(result)} ({byte_size(result.file_bytes)}): {figures}.")
