"""`release`: a model -> a folder of quantized models, measured, with their card."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Unpack

from imatrix.errors import OutputError
from imatrix.formats import file_kinds, splits
from imatrix.options.catalog import accepted, documented
from imatrix.options.keywords import ReleaseKeywords
from imatrix.options.values import FilePath, as_paths
from imatrix.store.outputs import claiming, is_same_file, output_folder
from imatrix.store.workdir import WorkDir
from imatrix.workflows.release import migration, preflight, schedules, summary
from imatrix.workflows.release.inventory import PRIVATE, Inventory
from imatrix.workflows.release.maker import Maker
from imatrix.workflows.release.order import Order, take_order
from imatrix.workflows.release.results import Release, ReleasedModel, Schedule
from imatrix.workflows.release.sources import find_source
from imatrix.workflows.release.steps import Steps

log = logging.getLogger(__name__)


@documented("release")
def release(
    model: FilePath,
    output: FilePath,
    types: str | Iterable[str] | None = None,
    *,
    sizes: str | int | Iterable[str | int] | None = None,
    refine: bool = False,
    imatrix: FilePath | None = None,
    files: FilePath | Sequence[FilePath] | None = None,
    texts: Iterable[Any] | None = None,
    test_files: FilePath | Sequence[FilePath] | None = None,
    test_chunks: int | None = None,
    dry_run: bool = False,
    on_schedule: Callable[[Schedule], object] | None = None,
    **options: Unpack[ReleaseKeywords],
) -> Release:
    """Collects an imatrix, quantizes, measures, and writes a model card, in the folder `output`.

    `model` is a GGUF file, a folder of safetensors, or a repository on the Hub. There is a file
    for each of `types` and for each of `sizes`; with neither, for each of the usual types.
    `files` and `texts` are the calibration text, and `test_files` the text to measure on. Both
    have a built-in default. `imatrix` names a file to use instead of collecting one.

    `on_schedule` is called with what will be made, before anything is downloaded or run. A dry
    run stops there and writes nothing. Calling again does only what is missing or out of date.
    """
    started = time.monotonic()
    model, output = as_paths(model, output)
    folder = Path(output)
    schedules.require_writable(folder)
    order = take_order(
        accepted(options, "release"),
        types,
        sizes,
        refine=refine,
        imatrix=imatrix,
        files=files,
        texts=texts,
        test_files=test_files,
        test_chunks=test_chunks,
    )
    _refuse_reading_itself(order, folder)
    source = find_source(model, order.converting)
    private = folder / PRIVATE
    preflight.refuse_early(order, source, WorkDir(private, migration.records))
    name = source.name
    tell = on_schedule or (lambda schedule: None)

    with contextlib.ExitStack() as stack:
        wanted_at = order.planning.sensitivities
        if wanted_at is not None and not (dry_run or os.path.lexists(wanted_at)):
            stack.enter_context(claiming(wanted_at, file_kinds.SENSITIVITIES))
        if dry_run:
            inventory = Inventory(WorkDir(private, migration.records), order.run.progress)
        else:
            stack.enter_context(output_folder(folder))  # A refused run leaves no folder behind.
            work = stack.enter_context(WorkDir.locked(private, migration.records, owner=folder))
            inventory = Inventory(work, order.run.progress)
            stack.callback(inventory.remove_empty_workspaces)
        if not (at_hand := source.is_at_hand(inventory.work)):
            tell(schedule := schedules.rough(order, source, folder))
            schedules.require_fit(schedule)
            if dry_run:
                return Release(name, schedule, _unmade(order, schedule), time.monotonic() - started)
        obtained = source.obtain(inventory.work, order.run.progress is True)
        steps = Steps(order, name, obtained, inventory)
        migration.adopt(order, steps, inventory, dry_run)
        steps.require_free_names()
        if not (order.resume or dry_run):
            inventory.drop_unfinished()
        schedule = schedules.exact(steps, inventory)
        if at_hand:
            tell(schedule)
        schedules.require_fit(schedule)
        if dry_run:
            return Release(name, schedule, _unmade(order, schedule), time.monotonic() - started)

        maker = Maker(order, steps, inventory)
        try:
            maker.make()
        except KeyboardInterrupt:
            log.warning("Run the same command again to go on with the release in %s.", folder)
            raise
        evaluation = maker.evaluation()
        models = summary.released_models(steps, inventory, evaluation)
        summary.warn_of_poor_plans(models)
        card = summary.write_card(
            order, name, obtained.credits, steps, inventory, evaluation, models
        )
        inventory.tidy()

    own = [path for _, step in steps.with_files() for path in steps.paths(step)]
    own += inventory.paths(steps.chart)
    if left := inventory.leftovers([card.name, *(path.name for path in own)]):
        log.warning(
            "%s also holds %s, which this command did not ask for; the card and the upload "
            "command leave that out.",
            folder,
            ", ".join(left),
        )
    upload = summary.upload_command(name, folder, own, card)
    seconds = time.monotonic() - started
    return Release(name, schedule, models, seconds, evaluation.base, maker.imatrix, card, upload)


def _refuse_reading_itself(order: Order, folder: Path) -> None:
    for text in (*order.files, *order.test_files):
        if is_same_file(text, folder):
            raise OutputError(
                f"{folder} is also a folder of text, so the card would become a part of that; "
                "choose another output, such as a folder within it."
            )


def _unmade(order: Order, schedule: Schedule) -> list[ReleasedModel]:
    files = (file for file in schedule.files if file.kind == "model")
    models = []
    for wanted, file in zip(order.wanted, files, strict=True):
        parts = [str(schedule.folder / name) for name in splits.all_parts(file.name)]
        how: dict[str, Any] = {"refined": wanted.refined, "planned": wanted.size is not None}
        models.append(ReleasedModel(parts[0], file.bytes, label=wanted.label, parts=parts, **how))
    return sorted(models, key=lambda model: (model.bytes, model.label))
