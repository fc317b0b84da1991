from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from imatrix.cli.common import Json, byte_size, counted, print_json, print_table, say
from imatrix.cli.engine_options import with_options
from imatrix.cli.tensor_options import TENSORS

if TYPE_CHECKING:
    from imatrix.quantizing.run import Quantized


@with_options(tensors=TENSORS)
def quantize(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A GGUF model, best in BF16 or F16.")
    ],
    type: Annotated[
        str,
        typer.Option("--type", metavar="TYPE", help="As in llama-quantize: Q4_K_M, IQ2_XS, ..."),
    ],
    tensors: dict[str, Any],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT", help="The model to write.")
    ] = None,
    imatrix: Annotated[
        Path | None, typer.Option("--imatrix", metavar="FILE", help="A GGUF or .dat imatrix.")
    ] = None,
    allow_requantize: Annotated[
        bool, typer.Option("--allow-requantize", help="Accept a model that is quantized already.")
    ] = False,
    keep_split: Annotated[
        bool, typer.Option("--keep-split", help="Write as many parts as the model has.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show the types and sizes; needs no -o.")
    ] = False,
    threads: Annotated[
        int | None,
        typer.Option("-t", "--threads", min=1, metavar="N", help="Default: all usable cores."),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show llama.cpp's log.")] = False,
    as_json: Json = False,
) -> None:
    """Quantize a model with llama.cpp's quantizer, after checking the imatrix."""
    from imatrix.quantizing import run

    if output is None and not dry_run:
        raise typer.BadParameter("give -o OUT, or --dry-run")
    result = run.quantize(
        model,
        output,
        type,
        imatrix=imatrix,
        allow_requantize=allow_requantize,
        keep_split=keep_split,
        dry_run=dry_run,
        threads=threads,
        progress=True,
        verbose=verbose,
        **tensors,
    )
    if as_json:
        print_json(_described(result))
    else:
        _print_summary(result)


def _described(result: "Quantized") -> dict[str, Any]:
    return {
        "output": next(iter(result.outputs), None),
        "outputs": result.outputs,
        "type": result.type,
        "bytes": result.nbytes,
        "source_bytes": result.source_bytes,
        "bits_per_weight": result.bits_per_weight,
        "seconds": result.seconds,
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


def _print_summary(result: "Quantized") -> None:
    from imatrix.matrix import Place

    sizes = defaultdict(list)
    for tensor in result.tensors:
        sizes[tensor.type].append(tensor.nbytes)
    ranked = sorted(sizes.items(), key=lambda item: -sum(item[1]))
    print_table(
        ["Type", "Tensors", "Size"], [[name, len(of), byte_size(sum(of))] for name, of in ranked]
    )

    fallbacks = defaultdict(list)
    for tensor in result.fallbacks:
        fallbacks[tensor.fallback_from, tensor.type].append(Place.of(tensor.name).kind)
    for (intended, chosen), kinds in fallbacks.items():
        say(
            f"Fallback from {intended} to {chosen}, as rows do not divide into its blocks: "
            f"{counted(len(kinds), 'tensor')} ({', '.join(dict.fromkeys(kinds))}).",
            indent=2,
        )

    figures = (
        f"{result.type}, {byte_size(result.nbytes)} from {byte_size(result.source_bytes)}, "
        f"{result.bits_per_weight:.2f} bits per weight"
    )
    if not result.outputs:
        say(f"Dry run: {figures}.")
    elif others := len(result.outputs) - 1:
        say(f"Wrote {result.outputs[0]} and {counted(others, 'more part')}: {figures}.")
    else:
        say(f"Wrote {result.outputs[0]}: {figures}.")
