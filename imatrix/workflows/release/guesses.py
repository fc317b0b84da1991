"""A release's sizes from config.json, for a quantized source of which there can be no stand-in."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from imatrix import families
from imatrix.formats import names
from imatrix.formats.model import read_model
from imatrix.ggml_types import DERIVED_TYPES, TENSOR_TYPES
from imatrix.stages.allocate import sizes
from imatrix.workflows.release import file_names, projectors
from imatrix.workflows.release.file_names import Wanted
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.results import ScheduledFile
from imatrix.workflows.release.sources import Source

# The commonest type in the mixtures whose names do not say it.
_MOSTLY = {"IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S", "MXFP4_MOE": "MXFP4"}
_BITS_FOR_THE_REST = 0.5  # A mixture gives some tensors a larger type.


def files(order: Order, source: Source, projectors: Sequence[Path]) -> list[ScheduledFile]:
    name = file_names.prefix(source.name)
    found = [ScheduledFile(file_names.imatrix_name(name), "imatrix", 0)]
    if planned := [each for each in order.wanted if each.size]:
        found.append(ScheduledFile(file_names.sensitivities_name(name), "sensitivities", 0))
        for each in planned:
            found.append(ScheduledFile(file_names.recipe_name(name, each), "recipe", 0))
    wanted = sorted(order.wanted, key=lambda each: bool(each.size))
    for each, file in zip(wanted, file_names.foreseen(wanted, name), strict=True):
        found.append(ScheduledFile(file, "model", _model_bytes(each, source)))
    return [*found, *_projectors(name, projectors, order.options.mmproj_types)]


def converted_bytes(source: Source) -> int:
    assert source.configuration
    return source.nbytes if source.configuration.is_fp4 else 2 * _weights(source)


def _weights(source: Source) -> int:
    assert source.configuration
    return int(8 * source.nbytes / source.configuration.stored_bits)


def _model_bytes(wanted: Wanted, source: Source) -> int:
    assert source.configuration
    size = wanted.size
    if size and not size.mixture:
        return size.file_bytes or size.memory or int(_weights(source) * (size.bits or 0) / 8)
    kind = size.mixture if size and size.mixture else wanted.recipe.type
    kind = DERIVED_TYPES.get(kind, kind)
    mostly = _MOSTLY.get(kind) or re.sub(r"(?<=_K)_[SML]$", "", kind)
    is_kept = source.configuration.is_fp4 and not wanted.recipe.allow_requantize
    if is_kept or mostly not in TENSOR_TYPES:
        return converted_bytes(source)
    bits = families.bits(mostly)
    if bits < 8:
        bits += _BITS_FOR_THE_REST
    return int(_weights(source) * bits / 8)


def _projectors(
    name: str, sources: Sequence[Path], asked: Sequence[str]
) -> Iterator[ScheduledFile]:
    if not sources:
        return
    own = [path.name for path in sources]
    for path in sources:
        if not asked or names.of_type([path.name], asked):
            yield ScheduledFile(path.name, "projector", path.stat().st_size)
    weights = sizes.weights(read_model(sources[0]))
    for kind in asked or projectors.USUAL_TYPES:
        if not names.of_type(own, [kind]):
            nbytes = families.nbytes(kind, weights)
            yield ScheduledFile(projectors.file_name(name, kind), "projector", nbytes)
