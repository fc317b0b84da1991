"""The memory that a reader's llama.cpp takes for a model, beside the model's file."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from imatrix.errors import doing
from imatrix.formats.model import ModelHeader, read_model
from imatrix.options.run import Launch
from imatrix.options.values import FilePath
from imatrix.store.outputs import on_disk, scratch_folder
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.engine.model.footprint import Gauge

_USUAL_CONTEXT = 8192


def usual_context(model: ModelHeader) -> int:
    limit = model.number("context_length")
    return min(limit, _USUAL_CONTEXT) if limit > 0 else _USUAL_CONTEXT


def bytes_beside(
    model: ModelHeader,
    contexts: Sequence[int],
    launch: Launch,
    *,
    projector: FilePath | None = None,
    types: Mapping[str, str] | None = None,
    override_kv: Sequence[tuple[str, Any]] = (),
) -> dict[int, int]:
    """For each context, the bytes of the cache, the buffers and the projector with its own.

    `types`, by tensor, are those of a file that is still to be made from `model`.
    """
    [found] = bytes_beside_each(model, [types], contexts, launch, projector, override_kv)
    return found


def bytes_beside_each(
    model: ModelHeader,
    files: Sequence[Mapping[str, str] | None],
    contexts: Sequence[int],
    launch: Launch,
    projector: FilePath | None,
    override_kv: Sequence[tuple[str, Any]],
) -> list[dict[int, int]]:
    """As `bytes_beside`, for the types of several files. None of the model's weights is read."""
    path = model.paths[0]
    parts = read_model(projector).paths if projector is not None else []
    extra = sum(part.stat().st_size for part in parts)
    gauge: Remote[Gauge] = Remote("imatrix.engine.model.footprint:Gauge", launch)
    with (
        tempfile.TemporaryDirectory(prefix="imatrix-", dir=scratch_folder()) as folder,
        gauge,
        doing(f"counting the memory of {path}"),
    ):
        if parts:
            extra += gauge.call(lambda it: it.projector_buffers(parts[0], path))

        def count(types: Mapping[str, str] | None) -> dict[int, int]:
            counted = path
            if types:
                counted = Path(folder) / path.name
                with on_disk(Path(folder)):
                    gauge.call(lambda it: it.hollow_copy(path, types, counted))
            found = gauge.call(lambda it: it.buffers(counted, contexts, override_kv))
            return {size: nbytes + extra for size, nbytes in zip(contexts, found, strict=True)}

        return list(map(count, files))
