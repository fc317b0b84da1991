"""`plan`: a model and a size -> a recipe for llama-quantize."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

from imatrix.encode import families
from imatrix.formats import file_kinds
from imatrix.formats.imatrices import ImatrixSource
from imatrix.formats.model import ModelHeader, read_model
from imatrix.options.catalog import accepted, documented
from imatrix.options.keywords import PlanKeywords
from imatrix.options.recipe import Recipe
from imatrix.options.run import Launch
from imatrix.options.values import FilePath, as_paths
from imatrix.stages.allocate.planner import Planner
from imatrix.stages.allocate.plans import Plan
from imatrix.stages.allocate.sizes import Size
from imatrix.store.outputs import replacing
from imatrix.text.chunks import Corpus
from imatrix.workflows.planning import Planning, Wish

log = logging.getLogger(__name__)


@documented("plan")
def plan(
    model: FilePath,
    output: FilePath | None,
    size: str | int,
    *,
    sensitivities: FilePath | None = None,
    only_types: str | Iterable[str] | None = None,
    refine: bool = False,
    check: bool | None = None,
    imatrix: ImatrixSource | None = None,
    html: FilePath | None = None,
    files: FilePath | Sequence[FilePath] | None = None,
    texts: Iterable[Any] | None = None,
    **options: Unpack[PlanKeywords],
) -> Plan:
    """Chooses a type for each tensor, for the best model of at most `size`.

    `size` is a number of bytes, or a text such as "22G", "4.5bpw" or "Q4_K_M". The recipe goes to
    `output`, for llama-quantize's --tensor-type-file. `sensitivities` is read if it exists.
    Otherwise the model is measured on `files` and `texts`, or on the built-in corpus, and that file
    is written. `refine` plans for a model that will be refined.

    `check` makes the planned and the stock model, with `imatrix` if it is given, and compares them
    on held-out text. By default that is done only in a call that measures.
    """
    keywords = accepted(options, "plan")
    wish = Wish.of(size, only_types, refine, output, keywords)
    corpus = Corpus(as_paths(files or ()), texts, wish.options.text, reread=True)
    header = read_model(model, wish.options.progress)
    planning = Planning(header, wish, corpus, sensitivities, imatrix)
    checks = planning.measures if check is None else check
    if imatrix is not None or not checks:
        planning.refuse_idle_options()
    outputs = [(output, file_kinds.RECIPE), (html, file_kinds.PAGE)]
    with planning.working(outputs, as_paths(keywords.get("tensor_type_file", ()))):
        result = planning.plan()
        if output is not None:
            with replacing(output) as file:
                file.write_text(result.text, "ascii", newline="")
        if checks:
            result = planning.checked(result)
        for warning in result.warnings():
            log.warning("%s", warning)
        if html is not None:
            from imatrix.stages.allocate.page import page  # Plotly is slow to import.

            with replacing(html) as file:
                text = page(header, result, planning.planner, planning.sensitivities())
                file.write_text(text, "utf-8")
    return result


def foreseen_bytes(model: ModelHeader, sizes: Sequence[str | int], launch: Launch) -> list[int]:
    """The most that a file of each size takes. One that cannot be reached is refused."""
    asked = list(map(Size.of, sizes))
    planner = Planner(model, Recipe(families.PROBE), families.ALL, asked, launch)
    for size in asked:
        planner.require_reachable(size)
    return [planner.file_bytes(min(planner.budget(size), model.nbytes)) for size in asked]
