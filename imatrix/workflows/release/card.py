"""What a release's card says: its front matter, and the variables that its template gets.

Whatever comes from a model or from a file's name is escaped, so it can add no markup or link.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from imatrix.evaluation import report
from imatrix.evaluation.columns import ANSWER_HEADERS, MISSING, Column, answer_cells, columns, parts
from imatrix.evaluation.scores import Evaluation
from imatrix.report import scatter
from imatrix.report.tables import Table, markdown_text
from imatrix.report.text import printable
from imatrix.shell import command_line
from imatrix.stages.evaluate.built_in import KINDS
from imatrix.text.sources import BUILT_IN
from imatrix.units import byte_size
from imatrix.workflows.release import advice, front_matter
from imatrix.workflows.release.credits import HUB, Credits
from imatrix.workflows.release.results import ReleasedModel
from imatrix.workflows.release.usage import Usage

_FIGURES = ("kld", "kld_p99", "same_top", "perplexity", "cosine", "same_neighbours")
_USUAL_BITS = 4.9  # Of Q4_K_M, which most readers take.


class Calibration(NamedTuple):
    texts: Sequence[str]
    chunks: int
    chunk_size: int


class Extra(NamedTuple):
    """A file that is no model."""

    kind: str
    name: str
    bytes: int


@dataclass(frozen=True)
class Contents:
    """The facts of a release, as plain text."""

    name: str
    repo: str | None
    credits: Credits
    usage: Usage
    models: Sequence[ReleasedModel]
    """Those that are offered."""
    evaluation: Evaluation
    builds: Sequence[str]
    calibration: Calibration
    """Of the imatrix."""
    refining: Calibration | None
    options: Sequence[str]
    """The flags that changed what llama.cpp would do by itself."""
    custom: Mapping[str, Sequence[str]]
    """Those of each file that has pins of its own, by its tag."""
    chart: str
    extras: Sequence[Extra]
    kept_types: Sequence[str] = ()
    left_out: Sequence[ReleasedModel] = ()
    beside: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """The memory that a model takes beside its file, by its tag and the context."""


# A template gets the next four. card.md.jinja describes them, and publishers rely on their names.
@dataclass(frozen=True)
class File:
    name: str
    link: str
    tag: str
    size: str
    bytes: int
    bits: str
    parts: int
    method: str
    refined: bool
    rotated: bool
    planned: bool
    custom: bool
    options: str
    figures: dict[str, str]
    standard: str
    best: bool


@dataclass(frozen=True)
class OtherFile:
    name: str
    link: str
    size: str
    kind: str


@dataclass(frozen=True)
class Example:
    name: str
    tag: str
    llama_cpp: str
    ollama: str
    download: str


@dataclass(frozen=True)
class Variables:
    name: str
    source: str
    licence: str
    repo: str
    task: str
    embeddings: bool
    files: list[File]
    columns: list[str]
    base_size: str
    base_figures: dict[str, str]
    measurement: str
    equals: list[str]
    left_out: list[str]
    by_memory: str
    by_text: str
    answers: str
    prompts: int
    calls: int
    chart: str
    example: Example
    prompt_format: str
    projectors: list[OtherFile]
    media: str
    other_files: list[OtherFile]
    build: str
    calibration: str
    refining: str
    kept_types: str
    options: str
    repeat: str


def figures(embeddings: bool) -> list[Column]:
    """The size, and then the few of an evaluation's columns that a release shows."""
    size, *rest = columns(embeddings, comparing=True)
    return [size, *(column for column in rest if column.key in _FIGURES)]


def standard_cell(model: ReleasedModel) -> str:
    """The type and the first figure of its standard file, and the size if that differs."""
    if model.standard is None:
        return ""
    size, first, *_ = figures(model.cosine is not None)
    differs = size.cell(model.standard) != size.cell(model)
    at_size = f" at {size.cell(model.standard)}" if differs else ""
    return f"{model.standard_type}{at_size}: {first.cell(model.standard)}"


def chart(contents: Contents) -> str:
    measure = "1 − cosine" if contents.evaluation.embeddings else "Mean KL divergence"
    drawn = scatter.Scatter(_points(contents.models), measure, note="")
    return drawn.svg(report.method(contents.evaluation))


def metadata(contents: Contents) -> dict[str, Any]:
    """The keys of the front matter."""
    credits = contents.credits
    keys: dict[str, Any] = {}
    if credits.base_model:
        keys |= {"base_model": credits.base_model, "base_model_relation": "quantized"}
    keys["language"] = front_matter.languages(credits.language)
    if credits.license:
        link = _licence_link(credits)
        keys |= front_matter.licence(credits.license, credits.license_name, link, _page(credits))
    keys["pipeline_tag"] = contents.usage.task(credits.pipeline_tag)
    keys["tags"] = ["gguf", "imatrix", "llama.cpp"]
    return {key: value for key, value in keys.items() if value}


def variables(contents: Contents) -> Variables:
    credits = contents.credits
    evaluation = contents.evaluation
    answers = evaluation.base.answers
    usage = contents.usage
    size, *rest = figures(evaluation.embeddings)
    tags = {point.label for point in scatter.frontier(_points(contents.models))}
    usual = [model for model in contents.models if not model.rotated]
    best = [model for model in usual if model.tag in tags]
    extras = [
        OtherFile(markdown_text(name), _file_link(name), byte_size(nbytes), kind)
        for kind, name, nbytes in contents.extras
    ]
    settings = [extra.name for extra in contents.extras if extra.kind == "settings"]
    media = {"images": usage.sees, "sound": usage.hears}
    return Variables(
        name=markdown_text(contents.name),
        source=_link(credits.base_model or contents.name, _page(credits)),
        licence=_link(credits.license_name or credits.license or "", _licence_link(credits)),
        repo=markdown_text(contents.repo or ""),
        task=usage.task(credits.pipeline_tag),
        embeddings=evaluation.embeddings,
        files=[_file(model, contents, model.tag in tags) for model in contents.models],
        columns=[column.header for column in rest],
        base_size=size.cell(evaluation.base),
        base_figures={c.header: c.cell(evaluation.base, is_base=True) for c in rest},
        measurement=markdown_text(report.method(evaluation)),
        equals=[markdown_text(f"{a.tag} and {b.tag}") for a, b in advice.equals(contents.models)],
        left_out=[markdown_text(f"{model.tag}: {model.broken}") for model in contents.left_out],
        by_memory=_by_memory(contents),
        by_text=_by_text(contents.models, rest[0]),
        answers=_answers(contents.models),
        prompts=answers.count if answers else 0,
        calls=answers.calls if answers else 0,
        chart=quote(os.fsencode(contents.chart)),
        example=_example(best or usual or contents.models, contents),
        prompt_format=_fenced(usage.prompt or "", "text"),
        projectors=[extra for extra in extras if extra.kind == "projector"],
        media=_listed([word for word in media if media[word]]) or "images or sound",
        other_files=[extra for extra in extras if extra.kind != "projector"],
        build=markdown_text(_listed(contents.builds)),
        calibration=_text(contents.calibration),
        refining=_text(contents.refining) if contents.refining else "",
        kept_types=_listed(contents.kept_types),
        options=markdown_text(" ".join(contents.options)),
        repeat=_commands([["imatrix", "release", "--config", s, "-o", "again"] for s in settings]),
    )


def _file(model: ReleasedModel, contents: Contents, is_best: bool) -> File:
    size, *rest = figures(contents.evaluation.embeddings)
    name = Path(model.path).name
    is_custom = model.tag in contents.custom
    methods = {"planned": model.planned, "refined": model.refined}
    methods |= {"rotated": model.rotated, "custom": is_custom}
    return File(
        name=markdown_text(name),
        link=_file_link(name),
        tag=markdown_text(model.tag),
        size=size.cell(model),
        bytes=model.bytes,
        bits=f"{model.bits_per_weight:.2f}",
        parts=len(model.parts),
        method=", ".join(word for word in methods if methods[word]) or "standard",
        refined=model.refined,
        rotated=model.rotated,
        planned=model.planned,
        custom=is_custom,
        options=markdown_text(" ".join(contents.custom.get(model.tag, ()))),
        figures={column.header: column.cell(model) for column in rest},
        standard=standard_cell(model),
        best=is_best,
    )


def _by_memory(contents: Contents) -> str:
    if not contents.beside:
        return ""
    rows = []
    for memory, models in advice.by_memory(contents.models, contents.beside).items():
        rows.append([f"{memory:,} GiB", *(_tag_link(m) if m else MISSING for m in models)])
    contexts = contents.beside[contents.models[0].tag]
    return _table(["Free memory", *(f"Context of {size:,}" for size in contexts)], rows)


def _by_text(models: Sequence[ReleasedModel], column: Column) -> str:
    names = [str(part.source) for part in parts(models[0])]
    if not names:
        return ""
    names = [name.removeprefix("built-in ").title() if name in KINDS else name for name in names]
    bare = column._replace(error=None)
    rows = [[markdown_text(model.tag), *map(bare.cell, parts(model))] for model in models]
    return _table(["File", *map(markdown_text, names)], rows)


def _answers(models: Sequence[ReleasedModel]) -> str:
    if not any(model.answers for model in models):
        return ""
    rows = [[markdown_text(model.tag), *answer_cells(model)] for model in models]
    return _table(["File", *ANSWER_HEADERS], rows)


def _table(headers: list[str], rows: list[list[str]]) -> str:
    return Table(headers, rows).markdown() if rows else ""


def _tag_link(model: ReleasedModel) -> str:
    return _link(model.tag, quote(os.fsencode(Path(model.path).name)))


def _example(models: Sequence[ReleasedModel], contents: Contents) -> Example:
    def distance(model: ReleasedModel) -> tuple[bool, float]:
        return model.label != "Q4_K_M", abs((model.bits_per_weight or 0) - _USUAL_BITS)

    model = min(models, key=distance)
    usage = contents.usage
    repo = contents.repo
    return Example(
        name=markdown_text(Path(model.path).name),
        tag=markdown_text(model.tag),
        llama_cpp=_commands(usage.llama_cpp(model, repo)),
        ollama="" if model.rotated else _commands(usage.ollama(model, repo)),
        download=_commands(usage.download(model, repo)),
    )


def _points(models: Sequence[ReleasedModel]) -> list[scatter.Point]:
    return [
        scatter.Point(
            model.tag, model.bytes, advice.loss(model), model.kld_error or model.cosine_error or 0
        )
        for model in models
    ]


def _text(calibration: Calibration) -> str:
    names = [f"imatrix's {text}" if text == BUILT_IN else text for text in calibration.texts]
    texts = markdown_text(_listed(names)) or "an unnamed text"
    if not calibration.chunks:
        return texts
    chunks = "1 chunk" if calibration.chunks == 1 else f"{calibration.chunks:,} chunks"
    return f"{texts} ({chunks} of {calibration.chunk_size:,} tokens)"


def _commands(commands: Sequence[Sequence[str]]) -> str:
    return _fenced("\n".join(command_line([command]) for command in commands), "sh")


def _fenced(text: str, language: str) -> str:
    """The fence is longer than any run of backticks within, so nothing closes it early."""
    if not text:
        return ""
    shown = re.sub(r"[^\n\t]+", lambda found: printable(found[0]), text)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", shown))])
    return f"{fence}{language}\n{shown}\n{fence}"


def _page(credits: Credits) -> str | None:
    return f"{HUB}/{quote(credits.base_model)}" if credits.base_model else None


def _licence_link(credits: Credits) -> str | None:
    """The Hub takes no other scheme than https."""
    if not re.fullmatch(r"https://[!-~]+", credits.license_link or ""):
        return None
    return quote(str(credits.license_link), safe=":/?#&=%+@~")


def _link(text: str, address: str | None) -> str:
    return f"[{markdown_text(text)}]({address})" if text and address else markdown_text(text)


def _file_link(name: str) -> str:
    return _link(name, quote(os.fsencode(name)))


def _listed(items: Sequence[str]) -> str:
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"
