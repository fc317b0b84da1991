"""`release`: a model -> a folder of quantized models, measured, with their card."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Unpack

from imatrix.errors import OutputError
from imatrix.formats import file_kinds, splits
from imatrix.options.catalog import accepted, documented
from imatrix.options.keywords import ReleaseKeywords
from imatrix.options.values import FilePath
from imatrix.store.outputs import claiming, is_same_file, output_folder
from imatrix.store.workdir import WorkDir
from imatrix.workflows.release import (
    estimates,
    file_names,
    migration,
    preflight,
    readme,
    schedules,
    settings,
    summary,
)
from imatrix.workflows.release.inventory import PRIVATE, Inventory
from imatrix.workflows.release.kept_tensors import keep_tensors
from imatrix.workflows.release.lookup import find_source
from imatrix.workflows.release.maker import Maker
from imatrix.workflows.release.order import Order, take_order
from imatrix.workflows.release.own_projector import with_projector
from imatrix.workflows.release.results import Release, ReleasedModel, Schedule
from imatrix.workflows.release.sources import Source
from imatrix.workflows.release.steps import Steps
from imatrix.workflows.release.timetable import Timetable
from imatrix.workflows.release.uploader import Destination

log = logging.getLogger(__name__)


@documented("release")
def release(
    model: FilePath | None = None,
    output: FilePath | None = None,
    types: str | Iterable[str] | None = None,
    *,
    texts: Iterable[Any] | None = None,
    on_schedule: Callable[[Schedule], object] | None = None,
    **options: Unpack[ReleaseKeywords],
) -> Release:
    """Collects an imatrix, quantizes, measures, and writes a model card, in the folder `output`.

    `model` is a GGUF file, a folder of safetensors, or a repository on the Hub. There is a file
    for each of `types` and for each of `sizes`; with neither, for each of the usual types.
    `files` and `texts` are the calibration text, and `test_files` the text to measure on. Both
    have a built-in default. `imatrix` names a file to use instead of collecting one. Any
    of these may stand in a `config` file instead, and so may options for single files.

    `on_schedule` is called with what will be made, before anything is downloaded or run. A dry
    run stops there and writes nothing. Calling again does only what is missing or out of date.
    """
    started = time.monotonic()
    given = {"model": model, "output": output, "types": types}
    given = {name: value for name, value in given.items() if value is not None}
    order = take_order(given | accepted(options, "release"), texts)
    dry_run = order.options.dry_run
    schedules.require_writable(order.folder)
    _refuse_reading_itself(order)
    summary.require_template(order)
    destination = None
    if order.options.upload:
        destination = Destination(order.options.upload, order.run.progress, order.options.public)
        destination.require_access()
    source = find_source(order.model, order.converting)
    private = order.folder / PRIVATE
    work = WorkDir(private, migration.records)
    rough, workload, order = preflight.refuse_early(order, source, work)
    tell = on_schedule or (lambda schedule: None)

    with contextlib.ExitStack() as stack:
        if not dry_run:
            wanted_at = order.planning.sensitivities
            if wanted_at is not None and not os.path.lexists(wanted_at):
                stack.enter_context(claiming(wanted_at, file_kinds.SENSITIVITIES))
            stack.enter_context(output_folder(order.folder))  # A refused run leaves none behind.
            work = stack.enter_context(WorkDir.locked(private, migration.records, order.folder))
        inventory = Inventory(work, order.run.progress, destination)
        if not dry_run:
            stack.callback(inventory.remove_empty_workspaces)
        if rough:
            tell(rough)
            schedules.require_fit(rough)
            if dry_run:
                return _unmade(order, source, rough, time.monotonic() - started)
        obtained = source.obtain(work, order.run.progress is True)
        if rough:
            order = with_projector(order, obtained.header.paths[0], obtained.projectors)
        steps = Steps(keep_tensors(order, obtained.header), source.name, obtained, inventory)
        migration.adopt(order, steps, inventory, dry_run)
        steps.take_over_renamed()
        steps.name_models()
        steps.require_free_names()
        if not (order.resume or dry_run):
            inventory.drop_unfinished()
        if workload is None:
            workload = preflight.workload(order, steps.header)
        times = estimates.of_missing_work(order, steps, workload)
        schedule = schedules.exact(order, steps, inventory, workload, times)
        if not rough:
            tell(schedule)
        schedules.require_fit(schedule)
        if dry_run:
            return _unmade(order, source, schedule, time.monotonic() - started)
        try:
            source = replace(source, credits=obtained.credits)
            made = _make(
                order, source, steps, inventory, schedule, Timetable(times), workload.prompts
            )
        except KeyboardInterrupt:
            log.warning("Run the same command again to go on with the release in %s.", order.folder)
            raise
    return replace(made, seconds=time.monotonic() - started)


def _make(
    order: Order,
    source: Source,
    steps: Steps,
    inventory: Inventory,
    schedule: Schedule,
    timetable: Timetable,
    prompts: int,
) -> Release:
    with contextlib.closing(Maker(order, steps, inventory, timetable, prompts)) as maker:
        maker.make()
    evaluation = maker.evaluation()
    models = summary.released_models(steps, inventory, evaluation)
    summary.tell_of_broken(models, inventory)
    summary.warn_of_poor_plans([model for model in models if not model.broken])
    settings_file = settings.write(order, source, steps, inventory)
    card = summary.write_card(
        order, source.name, source.credits, steps, inventory, evaluation, models
    )
    inventory.tidy()

    files = {step: steps.paths(step) for _, step in steps.published()}
    files |= {step: inventory.paths(step) for step in steps.descriptions}
    own = [path for paths in files.values() for path in paths]
    asked_for = [path.name for _, step in steps.with_files() for path in steps.paths(step)]
    if left := inventory.leftovers([card.name, *asked_for, *(path.name for path in own)]):
        log.warning(
            "%s also holds %s, which this command did not ask for; the card and the upload "
            "leave that out.",
            order.folder,
            ", ".join(left),
        )
    if destination := inventory.destination:
        inventory.upload(files)
        readme.upload(inventory, card)  # Last, so that none of its links leads nowhere.
    here = [path for path in own if path.exists()]
    return Release(
        name=steps.prefix,
        schedule=schedule,
        models=models,
        seconds=0,
        base=evaluation.base,
        imatrix=maker.imatrix,
        card=card,
        upload=summary.upload_command(
            source.name, order.options.upload or order.options.repo, here, card
        ),
        settings=settings_file,
        uploaded_to=destination.address if destination else None,
        step_seconds=dict(timetable.spent),
        left_out=[part for model in models if model.broken for part in model.parts],
    )


def _refuse_reading_itself(order: Order) -> None:
    for text in (*order.options.files, *order.options.test_files):
        if is_same_file(text, order.folder):
            raise OutputError(
                f"{order.folder} is also a folder of text, so the card would become a part of it; "
                "choose another output, such as a folder within it."
            )


def _unmade(order: Order, source: Source, schedule: Schedule, seconds: float) -> Release:
    files = (file for file in schedule.files if file.kind == "model")
    in_order = sorted(order.wanted, key=lambda wanted: bool(wanted.size))
    models = []
    for wanted, file in zip(in_order, files, strict=True):
        parts = [str(schedule.folder / name) for name in splits.all_parts(file.name)]
        model = ReleasedModel(
            parts[0],
            file.bytes,
            label=wanted.label,
            tag=file_names.tag_of(file.name),
            parts=parts,
            refined=wanted.refined,
            rotated=wanted.recipe.rotate,
            planned=wanted.size is not None,
        )
        models.append(model)
    models.sort(key=lambda model: (model.bytes, model.label))
    return Release(file_names.prefix(source.name), schedule, models, seconds)
