"""What a finished release says of itself: its figures, its card, and how to upload it."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from imatrix.calibration.model import CHUNK_SIZE
from imatrix.evaluation import report
from imatrix.evaluation.scores import Evaluation
from imatrix.formats import imatrices, provenance
from imatrix.formats.model import read_model
from imatrix.formats.writing import replacing
from imatrix.options.declaring import flag
from imatrix.options.recipe import Recipe
from imatrix.planning import sizes
from imatrix.releasing.card import Calibration, Contents, card, loss
from imatrix.releasing.converter import one_line
from imatrix.releasing.credits import Credits
from imatrix.releasing.inventory import PRIVATE, Inventory, Step
from imatrix.releasing.order import Order
from imatrix.releasing.results import ReleasedModel
from imatrix.releasing.steps import Steps

log = logging.getLogger(__name__)

CARD, SECOND_CARD = "README.md", "README.imatrix.md"
CARD_KEY = "card"
_LAYOUT = ("split_max_size", "keep_split", "max_buffer_size")
_MOST_VALUES = 12  # A file may hold thousands of rules.


def released_models(
    order: Order, steps: Steps, inventory: Inventory, evaluation: Evaluation
) -> list[ReleasedModel]:
    """From the smallest up."""
    found = []
    for model, score in zip(steps.models, evaluation.models, strict=True):
        header = read_model(score.path)
        found.append(
            ReleasedModel(
                **vars(score),
                label=model.label,
                parts=list(map(str, inventory.paths(model.making))),
                bits_per_weight=8 * header.nbytes / sizes.weights(header),
                refined=order.refine and model.quantizes,
                planned=model.size is not None,
            )
        )
    return sorted(found, key=lambda model: (model.bytes, model.label))


def warn_of_poor_plans(models: Sequence[ReleasedModel]) -> None:
    for planned in (model for model in models if model.planned):
        rivals = (m for m in models if not m.planned and m.bytes <= planned.bytes)
        if (best := min(rivals, key=loss, default=None)) and loss(best) < loss(planned):
            log.warning(
                "%s measures worse than %s, which is no larger (%.4g against %.4g); consider "
                "leaving that --size out.",
                *(planned.path, Path(best.path).name, loss(planned), loss(best)),
            )


def write_card(
    order: Order,
    name: str,
    credits: Credits,
    steps: Steps,
    inventory: Inventory,
    evaluation: Evaluation,
    models: Sequence[ReleasedModel],
) -> Path:
    """With its chart. A README.md that is the user's stays, and the card gets another name."""
    made = [step for _, step in steps.with_files() if not steps.is_in_place(step)]
    builds = {str(inventory.records[step.key].facts.get("build", "")) for step in made}
    matrix = imatrices.load(inventory.folder / steps.imatrix.names[0])
    texts = [re.split(r"[/\\]", text)[-1] for text in matrix.datasets]  # Without private folders.
    refining = None
    if refined := next((model for model in models if model.refined), None):
        chunks = read_model(refined.path).metadata.get(provenance.CHUNKS, 0)
        size = (order.run.ctx_size or CHUNK_SIZE) if order.imatrix else matrix.chunk_size
        refining = Calibration(order.corpus.names, chunks, size)
    contents = Contents(
        name=name,
        credits=credits,
        models=models,
        evaluation=evaluation,
        builds=sorted(builds - {""}),
        calibration=Calibration(texts, matrix.chunk_count, matrix.chunk_size),
        refining=refining,
        options=list(_flags(order.wanted[0].recipe)),
        chart=steps.chart.names[0],
        others=[(kind, step.names[0]) for kind, step in steps.with_files() if kind != "model"],
    )
    chart = report.chart_svg(replace(evaluation, models=list(models)))
    _write(inventory, steps.chart.key, contents.chart, chart)

    readme, text = inventory.folder / CARD, card(contents)
    if not os.path.lexists(readme) or inventory.is_ours(CARD):
        return _write(inventory, CARD_KEY, CARD, text)
    record = inventory.records.get(CARD_KEY)
    if record and record.inputs == _writing(CARD_KEY, CARD, text).inputs:
        return readme  # The user has edited this very card, so it has nothing new to say.
    inventory.forget(CARD_KEY, CARD)
    second = _write(inventory, CARD_KEY, SECOND_CARD, text)
    log.warning(
        "%s is your own and stays as it is, so the card is in %s; copy what you want from there, "
        "or delete yours and run the command again.",
        *(readme, second),
    )
    return second


def upload_command(name: str, folder: Path, card: Path, leftovers: Sequence[str]) -> str:
    """The Hub makes the repository under the name of whoever is logged in."""
    repository = re.sub(r"[^A-Za-z0-9_.]+|\.{2,}", "-", name).strip("-.")[:90] or "model"
    place = os.path.join(os.curdir, folder) if str(folder)[0] == "-" else folder  # noqa: PTH118
    without = [*leftovers, *({card.name} - {CARD})]
    patterns = [f"{PRIVATE}/*", *map(glob.escape, without)]
    excluded = [word for pattern in patterns for word in ("--exclude", pattern)]
    repository = re.sub(r"-+", "-", f"{repository}-GGUF")
    return one_line([["hf", "upload", repository, place, ".", *excluded]])


def _writing(key: str, name: str, text: str) -> Step:
    return Step(key, lambda: [name, text], [name])


def _write(inventory: Inventory, key: str, name: str, text: str) -> Path:
    if not inventory.is_done(step := _writing(key, name, text)):
        with replacing(path := inventory.workspace(step) / name) as file:
            file.write_text(text, "utf-8", newline="")
        inventory.publish(step, [path])
    return inventory.folder / name


def _flags(recipe: Recipe) -> Iterator[str]:
    for name, given in recipe.given().items():
        values = given if isinstance(given, list) else [given]
        for value in () if name in _LAYOUT else values[:_MOST_VALUES]:
            yield flag(name)
            if value is not True:
                yield "=".join(map(str, value)) if isinstance(value, list) else str(value)
        if more := len(values[_MOST_VALUES:]):
            yield f"(and {more:,} more)"
