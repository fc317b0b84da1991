"""The memory that each of a release's models takes beside its file, as --fit-in counts it."""

import logging
import re

from imatrix.builds import without_digest
from imatrix.encode.rotation import Rotation
from imatrix.errors import EngineError, ModelError
from imatrix.formats.model import ModelHeader
from imatrix.options.recipe import read_rules
from imatrix.stages.allocate import memory
from imatrix.store import digests
from imatrix.store.keys import Key
from imatrix.store.workdir import Record
from imatrix.workflows.release import file_names
from imatrix.workflows.release.inventory import Inventory, Step
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.steps import ModelSteps, Steps

log = logging.getLogger(__name__)

CONTEXTS = (4096, 8192, 32768, 131072)


def beside(order: Order, steps: Steps, inventory: Inventory) -> dict[str, dict[int, int]]:
    """By tag and context. It needs none of the files, and is empty if llama.cpp cannot count."""
    header = steps.header
    overrides = order.common.override_kv
    limit = {**header.metadata, **dict(overrides)}.get(f"{header.architecture}.context_length")
    contexts = [memory.usual_context(header)]
    if isinstance(limit, int) and limit > 0:
        contexts = [size for size in CONTEXTS if size <= limit] or [limit]
    files = [_types(model, inventory) for model in steps.models]
    facts = {
        "files": digests.of_value([files, contexts, ascii(overrides)]),
        "rotated": [n for n, model in enumerate(steps.models) if model.wanted.recipe.rotate],
        "projector": inventory.digest(steps.projector) if steps.projector else None,
        "build of llama.cpp": without_digest(steps.build),
    }
    step = Step(f"{steps.name} memory", lambda: Key("memory 1", header.fingerprint, facts))
    if not inventory.is_done(step):
        try:
            found = memory.bytes_beside_each(
                header, files, contexts, order.run.launch, steps.projector, overrides
            )
        except (EngineError, ModelError) as error:
            log.warning("The card has no table of memories: %s", error)
            return {}
        rows = [
            [nbytes + _for_rotating(model, header) for nbytes in each.values()]
            for model, each in zip(steps.models, found, strict=True)
        ]
        inventory.work.commit(step.name, Record(step.key, {"beside": rows}))
    return {
        file_names.tag_of(model.making.files[0]): dict(zip(contexts, row, strict=True))
        for model, row in zip(steps.models, inventory.facts(step)["beside"], strict=True)
    }


def _for_rotating(model: ModelSteps, header: ModelHeader) -> int:
    return Rotation.of(header).added_memory if model.wanted.recipe.rotate else 0


def _types(model: ModelSteps, inventory: Inventory) -> dict[str, str]:
    """A plan's recipe has a rule for each tensor that it chose a type for."""
    listed = read_rules(inventory.paths(model.planning)[0]) if model.planning else []
    rules = {pattern: kind for pattern, kind in listed if kind}
    return {each.name: rules.get(f"^{re.escape(each.name)}$", each.type) for each in model.tensors}
