"""`quantize --size`: measures, plans, collects or refines, quantizes and checks."""

import dataclasses
import logging
import time
from collections.abc import Sequence

from imatrix.errors import OptionError
from imatrix.formats import file_kinds
from imatrix.formats.imatrices import ImatrixSource
from imatrix.formats.model import read_model
from imatrix.options.values import FilePath
from imatrix.store.outputs import claiming
from imatrix.text.chunks import Corpus
from imatrix.workflows.batch import Quantized, Request, quantize_all, require_refinable
from imatrix.workflows.planning import Planning, Wish

__all__ = ["Wish", "quantize_to_size"]

log = logging.getLogger(__name__)


def quantize_to_size(
    model: FilePath,
    wish: Wish,
    corpus: Corpus,
    sensitivities: FilePath | None,
    imatrix: ImatrixSource | None,
    check: bool | None,
    rule_files: Sequence[FilePath],
) -> Quantized:
    """A wish without an output is a dry run."""
    started, options, output = time.monotonic(), wish.options, wish.options.output
    if wish.refine:
        require_refinable([Request(wish.pins, output)])
    header = read_model(model, options.progress)
    planning = Planning(header, wish, corpus, sensitivities, imatrix)
    inputs = [*planning.inputs, *rule_files]
    if output is None and planning.measures:
        raise OptionError(
            "A --dry-run of --size needs --sensitivities that exist; `imatrix plan` makes them."
        )
    if imatrix is not None or output is None:
        planning.refuse_idle_options()
    with planning.working(inputs=rule_files):
        if output is not None:
            with claiming(
                output, file_kinds.MODEL, inputs
            ):  # To refuse it early. Writing claims it again.
                pass
        plan = planning.plan()
        if output is not None and not wish.refine:
            imatrix = planning.imatrix()
        [result] = quantize_all(
            header,
            [Request(plan.recipe, output, plan.keys)],
            options,
            imatrix=imatrix,
            corpus=corpus if wish.refine or imatrix is None else None,
            dry_run=output is None,
            inputs=inputs,
        )
        if result.outputs and check is not False:
            plan = planning.checked(plan, result.outputs[0])
    for warning in plan.warnings():
        log.warning("%s", warning)
    return dataclasses.replace(result, plan=plan, seconds=time.monotonic() - started)
