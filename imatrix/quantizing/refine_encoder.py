"""In a worker: encodes tensors from a model's file into their places in another."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

from imatrix.analysis.coverage import RARE_ROWS
from imatrix.engine.abi import blocks, container, library
from imatrix.engine.abi.blocks import Blocks, Bytes, Floats
from imatrix.engine.process import report
from imatrix.errors import ModelError
from imatrix.formats.header import TensorInfo
from imatrix.formats.reading import opened
from imatrix.formats.writing import on_disk
from imatrix.matrix import Entry
from imatrix.quantizing import feedback, refine_jobs
from imatrix.quantizing.choosing import at_the_ends
from imatrix.quantizing.encoding import as_read
from imatrix.quantizing.refine_jobs import Conversion, Job, Outcomes


class Encoder:
    def __init__(self, threads: int) -> None:
        library.start()
        # Two pools, since a matrix waits for its slabs.
        self._matrices, self._slabs = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)

    def headers(
        self,
        model: Path,
        file_type: int,
        parts: Sequence[container.Listing],
        keys: Mapping[str, bytes | int],
    ) -> list[bytes]:
        return container.headers(model, file_type, parts, keys)

    def encode(self, jobs: Sequence[Job]) -> Outcomes:
        """Reports the bytes of the source as it gets through them."""
        work = [(job, m) for job in jobs for m in range(job.conversions[0].source.matrices)]
        outcomes: Outcomes = {}
        for reasons in self._matrices.map(lambda item: self._matrix(*item), work):
            for name, reason in reasons.items():
                counts = outcomes.setdefault(name, {})
                if reason:
                    counts[reason] = counts.get(reason, 0) + 1
        return outcomes

    def _matrix(self, job: Job, matrix: int) -> dict[str, str | None]:
        """Does one matrix of each tensor. For those converted: why it was not refined, if not."""
        reasons: dict[str, str | None] = {}
        by_size = collections.defaultdict(list)
        for conversion in job.conversions:
            if conversion.source.type == conversion.target.type:
                _finish(self._start(conversion, matrix, None))
            else:
                by_size[Blocks(conversion.target.type).size].append(conversion)
        for size, conversions in by_size.items():
            obstacle = _obstacle(job, matrix, size)
            refined = [] if obstacle else self._refine(job, matrix, size, conversions)
            for conversion in conversions:
                name = conversion.source.name
                reasons[name] = None if conversion in refined else obstacle or refine_jobs.FAILED
                if reasons[name]:
                    self._standard(job, matrix, conversion)
        return reasons

    def _refine(
        self, job: Job, matrix: int, size: int, conversions: Sequence[Conversion]
    ) -> list[Conversion]:
        """Those whose numbers held."""
        assert job.inputs
        products, rows = job.inputs.products[matrix], int(job.inputs.counts[matrix])
        try:
            prepared = feedback.prepare(products, rows, size, self._slabs.map)
        except (FloatingPointError, np.linalg.LinAlgError):
            return []
        started = [
            self._start(each, matrix, lambda w, codec: feedback.quantize(w, prepared, codec))
            for each in conversions
        ]
        refined = []
        for conversion, slabs in zip(conversions, started, strict=True):
            with contextlib.suppress(FloatingPointError):
                _finish(slabs)
                refined.append(conversion)
        return refined

    def _standard(self, job: Job, matrix: int, conversion: Conversion) -> None:
        """As llama-quantize would, given the imatrix of the same run."""
        source, importance = conversion.source, None
        if not at_the_ends(source.name):
            importance = np.ones(source.shape[0], np.float32)
            if inputs := job.inputs:
                one = slice(matrix, matrix + 1)
                importance = as_read(Entry(inputs.squares[one], None, inputs.counts[one]))
        try:
            _finish(self._start(conversion, matrix, lambda w, codec: codec.encode(w, importance)))
        except FloatingPointError as error:
            raise ModelError(
                f"{source.path} cannot be quantized: in {source.name}, {error}; "
                "give it another type with --tensor-type."
            ) from None

    def _start(
        self, conversion: Conversion, matrix: int, encode: Callable[[Floats, Blocks], Bytes] | None
    ) -> list[Future[None]]:
        columns, rows = conversion.source.shape[:2]
        everything = range(matrix * rows, (matrix + 1) * rows)
        step = refine_jobs.slab_rows(columns)
        slabs = (everything[first : first + step] for first in range(0, rows, step))
        return [self._slabs.submit(_convert, conversion, encode, slab) for slab in slabs]


def _obstacle(job: Job, matrix: int, size: int) -> str | None:
    if size == 1:
        return refine_jobs.NO_BLOCKS
    if job.inputs is None:
        return refine_jobs.NO_INPUT
    return refine_jobs.FEW_ROWS if job.inputs.counts[matrix] < RARE_ROWS else None


def _finish(slabs: Sequence[Future[None]]) -> None:
    wait(slabs)  # For all, so that none writes after its matrix has been begun again.
    for slab in slabs:
        slab.result()


def _convert(
    conversion: Conversion, encode: Callable[[Floats, Blocks], Bytes] | None, rows: range
) -> None:
    """Without `encode`, a copy."""
    source, target = conversion
    with opened(source.path, ModelError) as file:
        file.position = _offset(source, rows.start)
        raw = file.take(_offset(source, rows.stop) - file.position, f"the tensor {source.name!r}")
    data = np.frombuffer(raw, np.uint8).reshape(len(rows), -1)
    if not blocks.is_finite(source.type, data):
        raise ModelError(
            f"{source.path} has NaN or infinity in {source.name}; fetch or convert it again."
        )
    if encode:
        data = encode(Blocks(source.type).decode(data), Blocks(target.type))
    with on_disk(target.path.parent), target.path.open("r+b") as output:
        output.seek(_offset(target, rows.start))
        output.write(data.data)
    report(len(raw))


def _offset(tensor: TensorInfo, row: int) -> int:
    return tensor.offset + row * tensor.nbytes // (tensor.shape[1] * tensor.matrices)
