import itertools
import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import imatrix
from imatrix.cli.common import ImatrixFile, Json, counted, print_json, print_table, say
from imatrix.report.text import figure

Row = dict[str, Any]

# In the order in which a narrow terminal keeps them.
_FIGURES = {
    "energy": "Energy",
    "entropy": "Entropy%",
    "gain": "Gain",
    "pearson": "Pearson",
    "mean": "Mean",
    "std": "StdDev",
    "skewness": "Skew",
    "kurtosis": "Kurtosis",
    "cosine": "Cosine",
    "l2_distance": "L2",
    "covariance": "Covariance",
}
_PROBLEMS_OF_A_KIND = 8
_LISTED = 2
_SORTS = ("layer", "name", "count", *_FIGURES)


def inspect(
    file: ImatrixFile,
    pattern: Annotated[
        list[str] | None,
        typer.Option(
            "--filter",
            metavar="TEXT",
            help="Only tensors whose names contain TEXT, in which * and ? are wildcards; "
            "repeatable.",
        ),
    ] = None,
    sort: Annotated[
        str,
        typer.Option(
            "--sort",
            metavar="KEY",
            help="layer, name, count (fewest rows first), or a figure (largest first): "
            f"{', '.join(_FIGURES)}.",
        ),
    ] = "layer",
    reverse: Annotated[bool, typer.Option("--reverse", help="Sort the other way.")] = False,
    top: Annotated[
        int | None, typer.Option("--top", min=1, metavar="N", help="Only the first N tensors.")
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(
            "--html", metavar="PAGE", help="Write charts to a page, in place of the tables."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show an imatrix's origin, statistics and anything suspect."""
    from imatrix.formats.file_kinds import PAGE
    from imatrix.formats.imatrices import load
    from imatrix.matrix import matches
    from imatrix.store.outputs import claiming, replacing
    from imatrix.tools.inspect import origin, page

    if sort not in _SORTS:
        raise typer.BadParameter(f"choose from {', '.join(_SORTS)}", param_hint="--sort")
    matrix = load(file)
    report = imatrix.inspect(matrix)
    if html:
        with claiming(html, PAGE, [file]), replacing(html) as temporary:
            temporary.write_text(page(matrix, file.name, report), encoding="utf-8")
    entries = [entry for entry in report["entries"] if matches(entry["name"], pattern)]
    report["entries"] = _sorted(entries, sort, reverse)[:top]
    shown = {None, *(entry["name"] for entry in entries)}
    report["problems"] = [
        p for p in report["problems"] if p["tensor"] in shown or p["severity"] == "error"
    ]
    if as_json:
        print_json(report | {"html": html})
        return
    described = f"{file} ({matrix.format}, {counted(len(matrix), 'entry', 'entries')})"
    for label, text in ({"File": described} | origin(report)).items():
        say(f"{label + ':':<10}{text}", indent=10)
    if not html:
        _print_tensors(report["entries"], sort)
        if report["layers"] and not (pattern or top):
            _print_layers(report["layers"])
            _print_balance(report["heads"], report["experts"])
    _print_problems(report["problems"], selected=bool(pattern))
    if html:
        say(f"Wrote {html}.")


def _sorted(entries: list[Row], sort: str, reverse: bool) -> list[Row]:
    if sort == "layer":
        return entries[::-1] if reverse else entries
    if sort in ("name", "count"):
        key = "name" if sort == "name" else "min_count"
        return sorted(entries, key=lambda entry: entry[key], reverse=reverse)
    sign = 1 if reverse else -1
    return sorted(entries, key=lambda e: math.inf if math.isnan(e[sort]) else sign * e[sort])


def _print_tensors(entries: list[Row], sort: str) -> None:
    say()
    if not entries:
        say("No tensor's name matches the filter.")
        return
    keys = sorted(_FIGURES, key=lambda key: key != sort)
    hidden = print_table(
        ["Tensor", "Shape", "Rows", *(_FIGURES[key] for key in keys)],
        [
            [entry["name"].removesuffix(".weight"), _shape(entry), _rows(entry)]
            + [entry[key] for key in keys]
            for entry in entries
        ],
        keep=4,
    )
    if hidden:
        say(
            f"No room for {', '.join(hidden)}: widen the terminal, --sort by one, or use --json.",
            indent=2,
        )


def _shape(entry: Row) -> str:
    if entry["matrices"] == 1:
        return f"{entry['columns']}"
    return f"{entry['matrices']}{'h' if entry['per_head'] else 'e'} x {entry['columns']}"


def _rows(entry: Row) -> str:
    least = entry["min_count"]
    most = entry["max_count"]
    if entry["neutral"]:
        return "neutral"
    if entry["guessed"]:
        return f"guess-{most}" if most else "guess"
    return f"{least}-{most}" if least < most else f"{most}"


def _print_layers(layers: list[Row]) -> None:
    keys = [key for key in _FIGURES if key in layers[0]]
    say()
    print_table(
        ["Layer", *(_FIGURES[key] for key in keys)],
        [[layer["layer"], *(layer[key] for key in keys)] for layer in layers],
        keep=2,
    )


def _print_balance(heads: list[Row], experts: list[Row]) -> None:
    """A line for each layer, with its heads on the left and its experts on the right."""
    from imatrix.matrix import AFTER_HEADS, Place, in_model_order

    known = [row for row in heads if row["shares"] and Place.of(row["name"]).kind in AFTER_HEADS]
    sides = {title: rows for title, rows in (("Heads", known), ("Experts", experts)) if rows}
    labels = {row["name"]: row["layer"] for row in (*known, *experts) if row["layer"]}
    lines = []
    for layer in dict.fromkeys(labels[name] for name in in_model_order(labels)):
        own = ([row for row in rows if row["layer"] == layer] for rows in sides.values())
        # A layer may attend twice, or have two sets of experts.
        for pair in itertools.zip_longest(*own):
            lines.append([layer, *(cell for row in pair for cell in _balance_cells(row))])
    if lines:
        say()
        titles = [text for title in sides for text in (title, "Range", "Dead", "Dominant")]
        if print_table(["Layer", *titles], lines, keep=2):
            say("No room for the rest: widen the terminal, or use --json.", indent=2)
    if any(row["shares"] is None for row in heads):
        say()
        say("The number of heads is not recorded; `imatrix convert -m MODEL` adds it.", indent=2)


def _balance_cells(row: Row | None) -> list[object]:
    if row is None:
        return [""] * 4
    shares = [share for share in row["shares"] if not math.isnan(share)]
    extremes = (figure(extreme(shares, default=None), 2) for extreme in (min, max))
    return [len(row["shares"]), "-".join(extremes), _some(row["dead"]), _some(row["dominant"])]


def _some(numbers: list[int]) -> str:
    listed = ",".join(map(str, numbers[:_LISTED]))
    return f"{listed} +{len(numbers) - _LISTED}" if len(numbers) > _LISTED else listed


def _print_problems(problems: list[Row], selected: bool) -> None:
    say()
    if not problems:
        say("Nothing suspect in these tensors." if selected else "Nothing suspect.")
    kinds: Counter[str] = Counter()
    order = ("error", "warning", "note")
    for problem in sorted(problems, key=lambda problem: order.index(problem["severity"])):
        kinds[problem["kind"]] += 1
        if selected or kinds[problem["kind"]] <= _PROBLEMS_OF_A_KIND:
            parts = problem["severity"], problem["tensor"], problem["message"]
            say(": ".join(filter(None, parts)), indent=2)
    for kind, count in kinds.items():
        if count > _PROBLEMS_OF_A_KIND and not selected:
            say(f"{count - _PROBLEMS_OF_A_KIND} more of the kind {kind}; --filter '*' lists all.")
