"""Gives a model's own projector to those of a release's texts that have images or sound."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from imatrix.errors import ModelError, TextError
from imatrix.options.text import TextOptions
from imatrix.options.values import FilePath
from imatrix.pipeline.projector import Projector
from imatrix.text import sources
from imatrix.workflows.release import projectors
from imatrix.workflows.release.order import Order

log = logging.getLogger(__name__)


def with_projector(order: Order, model: Path, own: Sequence[Path]) -> Order:
    """A text without any is read as if there were none. --mmproj takes the place of its `own`."""
    best = projectors.largest(own)
    name = order.mmproj or (str(best.absolute()) if best else None)
    if not name:
        return order
    reading = order.reading
    of_calibration = replace(reading.of_calibration, mmproj=name)
    of_test = replace(reading.of_test, mmproj=name)
    if order.mmproj or _has_media(order.options.files, order.texts, of_calibration):
        reading = replace(reading, of_calibration=of_calibration)
    if _has_media(order.options.test_files, None, of_test):
        reading = replace(reading, of_test=of_test)
    if reading == order.reading or not (order.mmproj or _is_fit(order, model, name)):
        return order
    text = reading.of_calibration
    run = replace(order.run, text=text)
    return replace(order, reading=reading, run=run, collecting=replace(order.collecting, text=text))


def _has_media(files: Sequence[FilePath], texts: Any, options: TextOptions) -> bool:
    """Among the first records. What is wrong with a text is told when it is opened for use."""
    lenient = replace(options, max_faulty=1)
    with contextlib.ExitStack() as stack, contextlib.suppress(TextError):
        notices = logging.getLogger("imatrix.text")
        stack.callback(notices.setLevel, notices.level)
        notices.setLevel(logging.ERROR)
        found = sources.from_names(files, lenient)
        if texts is not None:
            found.append(sources.from_texts(texts, lenient, reread=False))
        return any(source.clip_digests for source in found)
    return False


def _is_fit(order: Order, model: Path, name: str) -> bool:
    try:
        projector = Projector.of(model, replace(order.scoring, text=TextOptions(mmproj=name)))
    except ModelError as error:
        cause = str(error).rpartition(";")[0]  # Its remedy is for one who has given --mmproj.
        log.warning("%s; only the words of the records can be used.", cause)
        return False
    assert projector
    projector.close()
    return True
