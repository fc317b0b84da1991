"""What a finished release says of itself: its figures, its card, and how to upload it."""

import glob
import hashlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from imatrix.formats import imatrices
from imatrix.options.declaring import flag
from imatrix.options.recipe import Recipe
from imatrix.pipeline.model import CHUNK_SIZE
from imatrix.shell import command_line
from imatrix.stages.evaluate import report
from imatrix.stages.evaluate.scores import Evaluation, Score
from imatrix.store import digests
from imatrix.store.keys import Key
from imatrix.store.outputs import replacing
from imatrix.store.workdir import Record
from imatrix.workflows.release import file_names
from imatrix.workflows.release.card import Calibration, Contents, card, loss
from imatrix.workflows.release.credits import Credits
from imatrix.workflows.release.inventory import Inventory, Step
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.results import ReleasedModel
from imatrix.workflows.release.steps import Steps

log = logging.getLogger(__name__)

CARD, SECOND_CARD = "README.md", "README.imatrix.md"
CARD_KEY = "card"
_LAYOUT = ("split_max_size", "keep_split", "max_buffer_size")
_MOST_VALUES = 12  # A file may hold thousands of rules.


def released_models(
    steps: Steps, inventory: Inventory, evaluation: Evaluation
) -> list[ReleasedModel]:
    """From the smallest up."""
    found = []
    for model, score in zip(steps.models, evaluation.models, strict=True):
        standard = steps.standard_for(model)
        is_scored = standard and inventory.is_done(standard.scoring)
        found.append(
            ReleasedModel(
                **vars(score),
                label=model.wanted.label,
                tag=file_names.tag_of(model.making.files[0]),
                parts=list(map(str, inventory.paths(model.making))),
                bits_per_weight=inventory.facts(model.making)["bits_per_weight"],
                refined=model.wanted.refined,
                planned=model.wanted.size is not None,
                standard_type=standard.recipe.type if standard else None,
                standard=Score.from_json(inventory.facts(standard.scoring))
                if standard and is_scored
                else None,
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
                planned.path,
                Path(best.path).name,
                loss(planned),
                loss(best),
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
    builds = {str(inventory.facts(step).get("build", "")) for step in made}
    matrix = imatrices.load(inventory.folder / steps.imatrix.files[0])
    refining = None
    if refined := next((model for model in steps.models if model.wanted.refined), None):
        chunks = inventory.facts(refined.making)["chunks"]
        size = (order.run.ctx_size or CHUNK_SIZE) if order.imatrix else matrix.chunk_size
        refining = Calibration(order.corpus.names, chunks, size)
    contents = Contents(
        name=name,
        credits=credits,
        models=models,
        evaluation=evaluation,
        builds=sorted(builds - {""}),
        calibration=Calibration(matrix.datasets, matrix.chunk_count, matrix.chunk_size),
        refining=refining,
        options=list(_flags(order.common)),
        chart=steps.chart.files[0],
        others=[
            (kind, steps.paths(step)[0].name)
            for kind, step in steps.with_files()
            if kind != "model"
        ],
    )
    chart = report.chart_svg(replace(evaluation, models=list(models)))
    write_text(inventory, steps.chart.name, contents.chart, chart)

    readme, text = inventory.folder / CARD, card(contents)
    if not os.path.lexists(readme) or inventory.is_ours(CARD):
        return write_text(inventory, CARD_KEY, CARD, text)
    record = inventory.work.records.get(CARD_KEY)
    if record and CARD in record.outputs:
        if record.outputs[CARD] == hashlib.sha256(text.encode()).hexdigest():
            return readme  # The user has edited this very card, so it has nothing new to say.
        inventory.work.commit(CARD_KEY, Record(record.key))  # It is the user's from now on.
    second = write_text(inventory, CARD_KEY, SECOND_CARD, text)
    log.warning(
        "%s is your own and stays as it is, so the card is in %s, which the upload command takes.",
        readme,
        second,
    )
    return second


def upload_card(inventory: Inventory, card: Path) -> None:
    assert inventory.destination
    inventory.destination.put({CARD: (card, inventory.digest(card))})


def upload_command(name: str, repo: str | None, files: Sequence[Path], card: Path) -> str:
    """It names each file, since the folder may hold anything else of the user's.

    Without a `repo`, the Hub makes the repository under the name of whoever is logged in.
    """
    repository = re.sub(r"[^A-Za-z0-9_.]+|\.{2,}", "-", name).strip("-.")[:90] or "model"
    upload = ["hf", "upload", repo or re.sub(r"-+", "-", f"{repository}-GGUF")]
    folder = card.parent
    place = os.path.join(os.curdir, folder) if str(folder)[0] == "-" else str(folder)  # noqa: PTH118
    commands = []
    if glob.has_magic(place):  # hf would take it for a pattern.
        commands.append(["cd", place])
        place = os.curdir
    commands.append([*upload, place, "."])
    for path in (*files, card):
        if path.name != SECOND_CARD:
            commands[-1] += ["--include", glob.escape(path.name)]
    if card.name == SECOND_CARD:
        commands.append([*upload, os.path.join(place, SECOND_CARD), CARD])  # noqa: PTH118
    return command_line(commands)


def write_text(inventory: Inventory, step_name: str, name: str, text: str) -> Path:
    step = Step(step_name, lambda: Key("write 1", digests.of_value([name, text])), [name])
    if not (inventory.is_done(step) and inventory.is_ours(name)):
        with replacing(path := inventory.staged(step)) as file:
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
