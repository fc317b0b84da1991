"""A release's README.md: a model card for the Hub.

Whatever comes from a model or from a file's name is escaped, so it can add no markup or link.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import ModelCard, ModelCardData

from imatrix.report import scatter
from imatrix.report.tables import Table, markdown_text
from imatrix.stages.evaluate import report
from imatrix.stages.evaluate.columns import MISSING, Column, columns
from imatrix.stages.evaluate.scores import Evaluation
from imatrix.text.sources import BUILT_IN
from imatrix.workflows.release.credits import Credits
from imatrix.workflows.release.results import ReleasedModel

_FIGURES = ("kld", "kld_p99", "same_top", "perplexity", "cosine", "same_neighbours")
_ADDRESS = re.compile(r"https?://[!-~]+")


@dataclass(frozen=True)
class Calibration:
    texts: Sequence[str]
    chunks: int
    chunk_size: int


@dataclass(frozen=True)
class Contents:
    name: str
    credits: Credits
    models: Sequence[ReleasedModel]
    evaluation: Evaluation
    builds: Sequence[str]
    calibration: Calibration
    """Of the imatrix."""
    refining: Calibration | None
    options: Sequence[str]
    """The flags that changed what llama.cpp would do by itself."""
    chart: str
    others: Sequence[tuple[str, str]]
    """The kind and the name of each file that is no model."""


def card(contents: Contents) -> str:
    sections = (_opening, _files, _choosing, _making, _other_files)
    body = "\n\n".join(paragraph for section in sections for paragraph in section(contents))
    return str(ModelCard(f"---\n{_front_matter(contents).to_yaml()}\n---\n\n{body}\n"))


def figures(embeddings: bool) -> list[Column]:
    """The size, and then the few of an evaluation's columns that a release shows."""
    size, *rest = columns(embeddings, comparing=True)
    return [size, *(column for column in rest if column.key in _FIGURES)]


def loss(model: ReleasedModel) -> float:
    """How far the model is from its base, whether it predicts or embeds."""
    return model.kld if model.cosine is None else 1 - model.cosine


def _front_matter(contents: Contents) -> ModelCardData:
    base, licence, title, link = contents.credits
    if licence and not re.fullmatch(r"[a-z0-9.+-]+", licence := licence.lower()):
        licence, title = "other", title or licence  # The Hub refuses free text here.
    slug = re.sub(r"[^a-z0-9.]+", "-", (title or "").lower()).strip("-")
    return ModelCardData(
        base_model=base,
        base_model_relation=base and "quantized",
        license=licence,
        license_name=slug or None,
        license_link=link if link and _ADDRESS.fullmatch(link) else None,
        pipeline_tag="feature-extraction" if contents.evaluation.embeddings else "text-generation",
        tags=["gguf", "imatrix", "llama.cpp"],
    )


def _opening(contents: Contents) -> Iterator[str]:
    base, licence, title, link = contents.credits
    name = markdown_text(contents.name)
    source = f"[{markdown_text(base)}](https://huggingface.co/{quote(base)})" if base else name
    yield f"# {name} in GGUF"
    terms = "The model's files do not state its licence."
    if shown := markdown_text(title or licence or ""):
        if link and _ADDRESS.fullmatch(link):
            shown = f"[{shown}]({quote(link, safe=':/?#&=%+@~')})"
        terms = f"They are under its licence, {shown}."
    yield f"These are quantized versions of {source}, for llama.cpp. {terms}"


def _files(contents: Contents) -> Iterator[str]:
    evaluation = contents.evaluation
    size, *rest = figures(evaluation.embeddings)
    rows = [
        [
            *(_linked(model), _how(model), size.cell(model), f"{model.bits_per_weight:.2f}"),
            *(column.cell(model) for column in rest),
        ]
        for model in contents.models
    ]
    base = [column.cell(evaluation.base, is_base=True) for column in (size, *rest)]
    rows.append(["Before quantizing", MISSING, base[0], MISSING, *base[1:]])
    yield "## Files"
    headers = ["File", "Method", "Size", "Bits per weight", *(column.header for column in rest)]
    yield Table(headers, rows, left=2).markdown()
    meaning = (
        "The cosine compares a file's embeddings with those of the model before quantizing, and "
        "higher is better."
        if evaluation.embeddings
        else "The KL divergence says how far a file's predictions are from those of the model "
        "before quantizing, and lower is better. The column 99% is its 99th percentile, and Same "
        "top is how often both find the same next token the likeliest."
    )
    method = markdown_text(report.method(evaluation))
    yield f"{meaning} A figure after ± is a standard error. {method}"
    if any(model.parts[1:] for model in contents.models):
        yield "Download all parts of a split model into one folder, and give llama.cpp the first."
    chart = quote(os.fsencode(contents.chart))
    yield f"![Each file's size against its distance from the original]({chart})"


def _choosing(contents: Contents) -> Iterator[str]:
    by_label = {model.label: model for model in contents.models}
    points = [scatter.Point(model.label, model.bytes, loss(model)) for model in contents.models]
    best = [by_label[point.label] for point in scatter.frontier(points)]
    size = figures(contents.evaluation.embeddings)[0]
    yield "## Which file to take"
    yield (
        "Start from the memory that you have free, on the GPU if the whole model is to run there. "
        "Subtract what the context needs, which llama.cpp prints when it loads a model. Then take "
        "the last row that fits in the rest."
    )
    rows = [[f"{size.cell(model)} or more", _linked(model)] for model in best]
    yield Table(["Memory for the weights", "Take"], rows, left=2).markdown()
    if beaten := [markdown_text(model.label) for model in contents.models if model not in best]:
        yield (
            f"This leaves out {_listed(beaten)}, since a file that is no larger measured as well "
            "or better. Such a type may still run faster on your hardware."
        )


def _making(contents: Contents) -> Iterator[str]:
    yield "## How they were made"
    builds = _listed([f"({markdown_text(build)})" for build in contents.builds])
    yield (
        f"The files were made by `imatrix release` on llama.cpp {builds}. The importance matrix "
        f"was collected on {_text(contents.calibration)}."
    )
    if contents.refining:
        yield (
            f"A refined file was rounded while the model ran on {_text(contents.refining)}, so "
            "that later weights make up for the error of earlier ones. It has the usual types "
            "and size, and needs nothing special to run."
        )
    if any(model.planned for model in contents.models):
        yield (
            "In a planned file, each tensor's type was chosen to fit the size in the file's name, "
            "from measurements of how much that tensor matters."
        )
    if contents.options:
        yield f"All were quantized with {markdown_text(' '.join(contents.options))}."


def _other_files(contents: Contents) -> Iterator[str]:
    uses = {
        "imatrix": "The importance matrix, for `llama-quantize --imatrix`",
        "sensitivities": "What each tensor costs in each type, for `imatrix plan --sensitivities`",
        "recipe": "A planned file's types, for `llama-quantize --tensor-type-file`",
        "projector": "The projector for images or sound, for llama.cpp's `--mmproj`",
    }
    yield "## Other files"
    rows = [[_link(name), uses[kind]] for kind, name in contents.others]
    yield Table(["File", "Use"], rows, left=2).markdown()


def _how(model: ReleasedModel) -> str:
    words = ["planned"] * model.planned + ["refined"] * model.refined
    return ", ".join(words) or "standard"


def _text(calibration: Calibration) -> str:
    names = ["imatrix's " * (text == BUILT_IN) + markdown_text(text) for text in calibration.texts]
    texts = _listed(names) or "an unnamed text"
    if not (chunks := calibration.chunks):
        return texts
    return f"{texts} ({chunks:,} chunk{'s' * (chunks != 1)} of {calibration.chunk_size:,} tokens)"


def _link(name: str) -> str:
    return f"[{markdown_text(name)}]({quote(os.fsencode(name))})"


def _linked(model: ReleasedModel) -> str:
    count = len(model.parts)
    return _link(Path(model.path).name) + (f" ({count} parts)" if count > 1 else "")


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
