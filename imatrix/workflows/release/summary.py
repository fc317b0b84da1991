"""What a finished release says of itself: its figures, its card, and how to upload it."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from imatrix.builds import without_digest
from imatrix.errors import ModelError
from imatrix.evaluation.scores import Evaluation, Score
from imatrix.formats import imatrices
from imatrix.formats.model import read_model
from imatrix.options.declaring import flag
from imatrix.options.recipe import Recipe
from imatrix.pipeline.model import CHUNK_SIZE
from imatrix.shell import command_line
from imatrix.store import digests
from imatrix.store.keys import Key
from imatrix.store.outputs import replacing
from imatrix.workers.process import Remote
from imatrix.workflows.release import file_names, memories, readme, usage
from imatrix.workflows.release.advice import loss
from imatrix.workflows.release.card import Calibration, Contents, Extra, chart
from imatrix.workflows.release.card_template import CardTemplate
from imatrix.workflows.release.credits import Credits, languages_of
from imatrix.workflows.release.inventory import Inventory, Step
from imatrix.workflows.release.kept_tensors import kept_types
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.readme import CARD, SECOND_CARD
from imatrix.workflows.release.results import ReleasedModel
from imatrix.workflows.release.steps import Steps
from imatrix.workflows.release.usage import Usage

if TYPE_CHECKING:
    from imatrix.engine.inspector import Inspector

log = logging.getLogger(__name__)

_LAYOUT = ("split_max_size", "keep_split", "max_buffer_size", "rotate")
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
                rotated=model.wanted.recipe.rotate,
                planned=model.wanted.size is not None,
                standard_type=standard.recipe.type if standard else None,
                standard=Score.from_json(inventory.facts(standard.scoring))
                if standard and is_scored
                else None,
            )
        )
    return sorted(found, key=lambda model: (model.bytes, model.label))


def tell_of_broken(models: Sequence[ReleasedModel], inventory: Inventory) -> None:
    """Refuses a release that has nothing else."""
    destination = inventory.destination
    for model in (model for model in models if model.broken):
        log.warning("%s is broken: %s.", model.path, model.broken)
        name = Path(model.path).name
        if destination and destination.digest(name):
            log.warning("%s has %s from an earlier run; delete it there.", destination.name, name)
    if all(model.broken for model in models):
        raise ModelError(
            f"Every model in {inventory.folder} is broken, so there is no new card; make larger "
            "types, or give --generate 0 to publish them unchecked."
        )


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


def require_template(order: Order) -> None:
    """Refuses a --card-template that would otherwise fail only after all the work."""
    if order.options.card_template:
        CardTemplate(order.options.card_template)


def write_card(
    order: Order,
    name: str,
    credits: Credits,
    steps: Steps,
    inventory: Inventory,
    evaluation: Evaluation,
    models: Sequence[ReleasedModel],
) -> Path:
    """With its chart. It reads no model of the release, since they may be on the Hub alone."""
    source = steps.header.paths[0]
    engine: Remote[Inspector] = Remote("imatrix.engine.inspector:Inspector", order.run.launch)
    with engine:
        build = engine.call(lambda it: it.public_build_name())
        vocabulary, _ = engine.call(lambda it: it.open_vocabulary(source))
    matrix = imatrices.load(inventory.folder / steps.imatrix.files[0])
    refining = None
    offered = [model for model in steps.models if not steps.is_broken(model)]
    if refined := next((model for model in offered if model.wanted.refined), None):
        chunks = inventory.facts(refined.making)["chunks"]
        size = (order.run.ctx_size or CHUNK_SIZE) if order.imatrix else matrix.chunk_size
        refining = Calibration(order.corpus.names, chunks, size)
    contents = Contents(
        name=name,
        repo=order.options.upload or order.options.repo,
        credits=credits._replace(language=credits.language or languages_of(source)),
        usage=_usage(order, steps, evaluation, vocabulary["token_names"]),
        models=[model for model in models if not model.broken],
        left_out=[model for model in models if model.broken],
        beside=memories.beside(order, steps, inventory),
        evaluation=evaluation,
        builds=_builds(steps, inventory, build),
        calibration=Calibration(matrix.datasets, matrix.chunk_count, matrix.chunk_size),
        refining=refining,
        options=list(_flags(order.common)),
        custom={
            file_names.tag_of(model.making.files[0]): list(_flags(model.wanted.recipe))
            for model in steps.models
            if model.wanted.custom
        },
        chart=steps.chart.files[0],
        extras=list(_extras(steps, inventory)),
        kept_types=kept_types(order, steps.header),
    )
    keys, text = CardTemplate(order.options.card_template).render(contents)
    write_text(inventory, steps.chart.name, contents.chart, chart(contents))
    return readme.write(inventory, keys, text)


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


def _usage(
    order: Order, steps: Steps, evaluation: Evaluation, token_names: Mapping[str, str]
) -> Usage:
    header = steps.header
    template = order.common.chat_template or str(header.metadata.get("tokenizer.chat_template", ""))
    purpose = usage.purpose_of(header, evaluation.embeddings, bool(template))
    names = [step.files[0] for step in steps.projectors]
    half = [name for name in names if file_names.tag_of(name).upper() == "F16"]
    sources = [read_model(projector.source) for projector in steps.projectors.values()]
    return Usage(
        purpose=purpose,
        projector=next(iter(half or names), None),
        sees=usage.has_encoder(sources, "vision"),
        hears=usage.has_encoder(sources, "audio"),
        prompt=usage.prompt_format(template, token_names) if purpose == "chat" else None,
    )


def _builds(steps: Steps, inventory: Inventory, public_name: str | None) -> list[str]:
    """Of those that made the files. Only the one that is running can be asked for its number."""
    made = [step for _, step in steps.with_files() if not steps.is_in_place(step)]
    builds = {without_digest(inventory.facts(step).get("build") or steps.build) for step in made}
    known = {without_digest(steps.build): public_name}
    return sorted(known.get(build) or f"({build})" for build in builds)


def _extras(steps: Steps, inventory: Inventory) -> Iterator[Extra]:
    described = {steps.settings: "settings", steps.template: "template"}
    files = [(kind, step) for kind, step in steps.published() if kind != "model"]
    files += [(described[step], step) for step in steps.descriptions if step in described]
    for kind, step in files:
        nbytes = step.nbytes if steps.is_in_place(step) else inventory.facts(step)["bytes"]
        yield Extra(kind, steps.paths(step)[0].name, nbytes)


def _flags(recipe: Recipe) -> Iterator[str]:
    for name, given in recipe.given().items():
        if name in _LAYOUT:
            continue
        values = given if isinstance(given, list) else [given]
        for value in values[:_MOST_VALUES]:
            yield flag(name)
            if value is not True:
                yield "=".join(map(str, value)) if isinstance(value, list) else str(value)
        if len(values) > _MOST_VALUES:
            yield f"(and {len(values) - _MOST_VALUES:,} more)"
