"""`imatrix collect`."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from imatrix.cli.common import Json, print_json, say
from imatrix.cli.flags import Files, ListDevices, with_options

if TYPE_CHECKING:
    from imatrix.stages.collect.run import Collecting
    from imatrix.text.chunks import Corpus


@with_options("collect")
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
    json: Json = False,
    list_devices: ListDevices = False,
    options: dict[str, Any],
) -> None:
    """Run a model over text, and save its importance matrix."""
    started = time.monotonic()
    from imatrix.formats.model import read_model
    from imatrix.options.collect import CollectOptions
    from imatrix.stages.collect.run import Collecting, claiming_output
    from imatrix.text.chunks import Corpus

    asked = CollectOptions.of({"output": "imatrix.gguf", **options, "progress": True})
    with claiming_output(asked):
        corpus = Corpus(files or (), None, asked.text)
        run = Collecting(read_model(model, progress=True), corpus, asked)
        try:
            run.execute()
        except KeyboardInterrupt:
            run.stopped = "signal"
            if json:
                print_json(_summary(run, corpus, asked.output, time.monotonic() - started))
            raise
    summary = _summary(run, corpus, asked.output, time.monotonic() - started)
    if json:
        print_json(summary)
    else:
        _print(summary)


def _summary(
    collecting: "Collecting", corpus: "Corpus", output: object, seconds: float
) -> dict[str, Any]:
    from imatrix.analysis.coverage import coverage
    from imatrix.matrix import Imatrix

    result = collecting.result or Imatrix()
    run = result.metadata.get("run", {})
    experts = coverage(result)
    return {
        "output": output,
        "entries": len(result),
        "chunks": result.chunk_count,
        "tokens": run.get("tokens", 0),
        "seconds": seconds,
        "device_bytes": run.get("device_bytes", 0),
        "stopped": collecting.stopped,
        "perplexity": run.get("perplexity"),
        "error": run.get("error"),
        "coverage": experts and {**vars(experts), "summary": experts.summary()},
        "neutral": sorted(result.neutral),
        "left_out": [{"chunk": chunk, "tensor": name} for chunk, name in run.get("left_out", ())],
        "sources": [asdict(report) for report in corpus.reports],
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
