import itertools
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from imatrix.cli.common import Json, byte_size, counted, figure, print_json, print_table, say
from imatrix.cli.flags import ListDevices, with_options

if TYPE_CHECKING:
    from imatrix.evaluation.scores import Evaluation, Score


@with_options("evaluate", threads={"min": 1})
def evaluate(
    base: Annotated[str, typer.Argument(metavar="BASE", help="The model before quantizing.")],
    models: Annotated[list[str], typer.Argument(metavar="QUANT...", help="Models made from it.")],
    files: Annotated[
        list[str],
        typer.Option(
            "-f",
            "--file",
            metavar="TEXT",
            help="Text that took no part in calibrating: a file, a folder or -; repeatable.",
        ),
    ],
    options: dict[str, Any],
    html: Annotated[
        Path | None,
        typer.Option("--html", metavar="PAGE", help="Also chart size against divergence."),
    ] = None,
    scratch_dir: Annotated[
        Path | None,
        typer.Option(
            "--scratch-dir",
            metavar="FOLDER",
            help="Where the base's predictions wait. Default: a temporary folder.",
        ),
    ] = None,
    list_devices: ListDevices = False,
    as_json: Json = False,
) -> None:
    """Measure how far quantized models' predictions are from their base's."""
    from imatrix.evaluation import run

    options |= {"files": files, "html": html, "scratch_dir": scratch_dir}
    try:
        result = run.evaluate(base, *models, progress=True, **options)
    except run.PageError as error:
        _print(error.evaluation, None, as_json)
        raise
    _print(result, html, as_json)


def _print(result: "Evaluation", html: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(asdict(result) | {"html": html})
        return
    size, perplexity = byte_size(result.base.bytes), figure(result.base.perplexity, 5)
    print_table(
        ["Model", "Size", "KL divergence", "99%", "Same top", "Perplexity"],
        [[result.base.path, size, "base", None, None, perplexity], *map(_row, result.models)],
    )
    say(f"Scored {result.tokens} tokens in {counted(result.chunks, 'chunk')}.")
    _print_differences(result)
    if html:
        say(f"Wrote {html}.")


def _row(score: "Score") -> list[object]:
    return [
        score.path,
        byte_size(score.bytes),
        _with_error(score.kld, score.kld_error),
        score.kld_p99,
        f"{score.same_top:.1%}" if score.same_top >= 0 else None,
        figure(score.perplexity, 5),
    ]


def _with_error(value: float, error: float | None) -> str:
    return figure(value) if error is None else f"{figure(value)} ± {figure(error, 2)}"


def _print_differences(result: "Evaluation") -> None:
    """Of each model and the next best, which says all that the other pairs would."""
    pairs = {frozenset((each.first, each.second)): each for each in result.differences}
    ranked = sorted((score for score in result.models if score.kld >= 0), key=lambda s: s.kld)
    for better, worse in itertools.pairwise(ranked):
        pair = pairs[frozenset((better.path, worse.path))]
        share = f" ({abs(pair.kld) / worse.kld:.0%})" if worse.kld else ""
        verdict = "within the noise" if pair.within_noise else "beyond the noise"
        if pair.kld_error is None:
            verdict = "and one chunk cannot tell that from noise"
        by = _with_error(abs(pair.kld), pair.kld_error)
        say(f"{better.path} diverges less than {worse.path} by {by}{share}, {verdict}.", indent=2)
