import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from imatrix.cli.common import Json, counted, print_json, say, terminal_width
from imatrix.cli.flags import ListDevices, with_options
from imatrix.errors import ImatrixError, OutputError
from imatrix.report.tables import Table, TerminalLayout

if TYPE_CHECKING:
    from imatrix.evaluation.scores import Evaluation, Score

_CHUNKS = "At most N chunks. Default: all, or 8 of the 16 that the built-in text has."
_MATMUL = (
    "Who multiplies the base's weights on the CPU: ggml, as in llama-perplexity, or our own blas, "
    "kernel or narrow (the quickest). Default: auto, which is ggml unless the base is alone. "
    "Naming ggml also leaves the quantized models' products to llama.cpp, for the same figures."
)


def _output(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel="Outputs")


@with_options("evaluate", threads={"min": 1}, chunks={"help": _CHUNKS}, matmul={"help": _MATMUL})
def evaluate(
    base: Annotated[
        str,
        typer.Argument(
            metavar="BASE",
            help="The model before quantizing, a file from --save-base, or llama-perplexity's "
            "--kl-divergence-base file.",
        ),
    ],
    options: dict[str, Any],
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[QUANT]...",
            help="Models made from it. With none, BASE gives its perplexity.",
            show_default=False,
        ),
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Option(
            "-f",
            "--file",
            metavar="TEXT",
            help="Text that took no part in calibrating: a file, a folder, - or "
            "hf://datasets/OWNER/REPO[/FILE]; repeatable. Default: built-in prose, code, languages "
            "and conversations.",
            show_default=False,
        ),
    ] = None,
    save_base: Annotated[
        Path | None, _output("--save-base", "FILE", "Keep the base's predictions, to use as BASE.")
    ] = None,
    html: Annotated[
        Path | None, _output("--html", "PAGE", "Write a page with the chart and the table.")
    ] = None,
    svg: Annotated[
        Path | None, _output("--svg", "FILE", "Write the chart of size against divergence.")
    ] = None,
    markdown: Annotated[
        Path | None, _output("--markdown", "FILE", "Write the table as Markdown.")
    ] = None,
    csv: Annotated[Path | None, _output("--csv", "FILE", "Write every figure as CSV.")] = None,
    scratch_dir: Annotated[
        Path | None,
        typer.Option(
            "--scratch-dir",
            metavar="FOLDER",
            help="Where an unfinished run keeps its chunks. Default: the user's cache folder.",
        ),
    ] = None,
    list_devices: ListDevices = False,
    as_json: Json = False,
) -> None:
    """Measure how far quantized models' predictions are from their base's."""
    from imatrix.stages.evaluate import run

    outputs = {"save_base": save_base, "html": html, "svg": svg, "markdown": markdown, "csv": csv}
    names = [base, *(models or ())]
    table = _Table(names, sys.stderr if as_json else sys.stdout)
    options |= outputs | {"files": files or (), "scratch_dir": scratch_dir}
    try:
        result = run.evaluate(*names, on_score=table.add, progress=True, **options)
    except ImatrixError as error:
        if partial := getattr(error, "evaluation", None):
            _finish(
                partial,
                dict.fromkeys(outputs) if isinstance(error, OutputError) else outputs,
                as_json,
            )
        raise
    _finish(result, outputs, as_json)


class _Table:
    """Prints each row as it comes, so the columns' widths are settled before any figure."""

    def __init__(self, names: Sequence[str], stream: TextIO) -> None:
        self._names = names
        self._stream = stream
        self._layout: TerminalLayout | None = None

    def add(self, score: "Score") -> None:
        from tqdm import tqdm

        from imatrix.evaluation.columns import columns, parts

        is_base = self._layout is None
        if self._layout is None:
            self._columns = columns(score.cosine is not None, len(self._names) > 1)
            names = [*self._names, *(f"  {part.source}" for part in parts(score))]
            headers = ["Model", *(column.header for column in self._columns)]
            blanks = [" " * column.width for column in self._columns]
            ranks = [0, *(column.rank for column in self._columns)]
            table = Table(headers, [[name, *blanks] for name in names])
            self._layout = TerminalLayout(table, ranks, terminal_width())
            tqdm.write(self._layout.line(headers), file=self._stream)
        for each in (score, *parts(score)):
            name = score.path if each is score else f"  {each.source}"
            cells = [column.cell(each, is_base) for column in self._columns]
            tqdm.write(self._layout.line([name, *cells]), file=self._stream)


def _finish(result: "Evaluation", outputs: dict[str, Path | None], as_json: bool) -> None:
    if as_json:
        print_json(asdict(result) | outputs)
        return
    chunks = counted(result.chunks, "chunk")
    say(f"Scored {result.tokens} tokens in {chunks} of {', '.join(result.texts)}.", indent=2)
    _print_differences(result)
    if result.base.answers:
        _print_answers(result)
    for output in filter(None, outputs.values()):
        say(f"Wrote {output}.")


def _print_differences(result: "Evaluation") -> None:
    """Of each model and the next best, which says all that the other pairs would."""
    from imatrix.evaluation import noise
    from imatrix.evaluation.columns import plain, with_error

    for better, worse in noise.neighbours(result.models):
        pair = noise.difference(better, worse)
        share = f" ({abs(pair.kld) / worse.kld:.0%})" if worse.kld > 0 else ""
        by = with_error(plain(abs(pair.kld)), pair.kld_error) + share
        if not pair.within_noise:
            line = f"{better.path} diverges less than {worse.path} by {by}, beyond the noise."
        else:
            why = "within the noise"
            if pair.kld_error is None:
                why = "and one chunk cannot tell that from noise"
            line = f"{better.path} and {worse.path} count as equal: they differ by {by}, {why}."
        say(line, indent=2)


def _print_answers(result: "Evaluation") -> None:
    from imatrix.evaluation import report
    from imatrix.evaluation.columns import ANSWER_HEADERS, answer_cells

    base = result.base.answers
    assert base
    ended = sum(answer.ended for answer in base.each)
    say(
        f"The base answered {counted(base.count, 'prompt')} in {base.followed:.1f} tokens on "
        f"average, ended its turn in {ended}, and made {counted(base.calls, 'tool call')}.",
        indent=2,
    )
    if result.models:
        rows = [[score.path, *answer_cells(score)] for score in result.models]
        table = Table(["Model", *ANSWER_HEADERS], rows)
        layout = TerminalLayout(table, [0] * len(table.headers), terminal_width())
        for row in (table.headers, *table.rows):
            print(layout.line(row))
    for fault in report.faults(result):
        say(fault, indent=2)
