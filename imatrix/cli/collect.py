"""`imatrix collect`."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from imatrix.cli.common import Json, OutputFormatOption, print_json, say
from imatrix.cli.engine_options import ENGINE
from imatrix.cli.groups import panel, with_options
from imatrix.cli.run_options import MACHINE, RESUME, TEXT, Files, Verbose

if TYPE_CHECKING:
    from imatrix.matrix import Imatrix

_ENOUGH = panel(
    "Text",
    (
        "--until-converged [TOL]",
        str,
        "Stop once the experts are covered and the error left is under TOL. Default: 0.03.",
    ),
)
_CONTENT = panel(
    "What is collected",
    ("--process-output", bool, "Collect for the output head too."),
    ("--nextn", bool, "Run the model's NextN (MTP) layer too."),
    ("--model-draft -md FILE", str, "The NextN layer, where it is a file of its own."),
    ("--in-file FILE", list[str], "An imatrix to add the result to; repeatable."),
    ("--ppl", bool, "Also report perplexity, which costs the output head."),
)
_LONG = panel(
    "Long runs",
    RESUME,
    ("--output-frequency N", int, "Save every N chunks, if that is cheap enough. Default: 10."),
    ("--save-frequency N", int, "Keep a copy, OUTPUT.at_K, every N chunks."),
    ("--shard I/N", str, "Only the I-th of N shares of the chunks; merged, they equal one run."),
    ("--ray ADDRESS", str, "Run on this Ray cluster; local starts one."),
)


@with_options(options={**TEXT, **_ENOUGH, **_CONTENT, **_LONG, **MACHINE, **ENGINE})
def collect(
    model: Annotated[
        str,
        typer.Option(
            "-m",
            "--model",
            metavar="MODEL",
            help="A GGUF file, the first part of a split one, or hf://OWNER/REPO/FILE.gguf.",
        ),
    ],
    *,
    files: Files = None,
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FILE", help="Where the imatrix goes.")
    ] = "imatrix.gguf",
    output_format: OutputFormatOption = None,
    json: Json = False,
    verbose: Verbose = False,
    options: dict[str, Any],
) -> None:
    """Run a model over text, and save its importance matrix."""
    started = time.monotonic()
    from imatrix.collection.options import Options
    from imatrix.collection.run import Run

    options |= {"output": output, "output_format": output_format, "verbose": verbose}
    run = Run(model, [*(files or ())], None, Options.of({**options, "progress": True}))
    try:
        run.execute()
    except KeyboardInterrupt:
        if json:
            print_json(_summary(run.result, output, "signal", time.monotonic() - started))
        raise
    summary = _summary(run.result, output, run.stopped, time.monotonic() - started)
    if json:
        print_json(summary)
    else:
        _print(summary)


def _summary(
    result: "Imatrix | None", output: str, stopped: str | None, seconds: float
) -> dict[str, Any]:
    from imatrix.analysis.coverage import coverage
    from imatrix.matrix import Imatrix

    result = result or Imatrix()
    run, experts = result.metadata.get("run", {}), coverage(result)
    return {
        "output": output,
        "entries": len(result),
        "chunks": result.chunk_count,
        "tokens": run.get("tokens", 0),
        "seconds": seconds,
        "stopped": stopped,
        "perplexity": run.get("perplexity"),
        "error": run.get("error"),
        "coverage": experts and {**vars(experts), "summary": experts.summary()},
        "neutral": sorted(result.neutral),
        "left_out": [{"chunk": chunk, "tensor": name} for chunk, name in run.get("left_out", ())],
        "settings": result.metadata.get("settings"),
    }


def _print(summary: dict[str, Any]) -> None:
    say(
        f"{summary['output']} holds {summary['entries']} entries from {summary['chunks']} chunks "
        f"({summary['tokens']:,} tokens). This took {summary['seconds']:.1f} s."
    )
    if summary["error"] is not None:
        verdict = "Converged: the" if summary["stopped"] == "converged" else "The"
        say(f"{verdict} error left in a typical importance is about {summary['error']:.1%}.")
    if summary["coverage"]:
        say(f"Coverage: {summary['coverage']['summary']}.")
    if summary["neutral"]:
        say(f"Neutral entries, for weights that are never multiplied: {len(summary['neutral'])}.")
    if summary["left_out"]:
        say(f"Chunks left out for NaN or infinity: {len(summary['left_out'])}.")
    if summary["perplexity"] is not None:
        say(f"Perplexity: {summary['perplexity']:.4f}")
