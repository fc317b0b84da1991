"""In a worker: encodes tensors from a model's file into their places in others."""

import collections
import functools
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np

from imatrix.encode import jobs
from imatrix.encode.jobs import Conversion, Encode, Job, Rounding, Spot, Tools, Written
from imatrix.engine.abi import blocks, container, library
from imatrix.engine.abi.blocks import Blocks
from imatrix.engine.compute.gram import Gram
from imatrix.engine.compute.k_quants import codec
from imatrix.errors import ModelError, OutputError, WeightError
from imatrix.formats.binary import opened
from imatrix.workers.serving import report

Ways = Sequence[tuple[Conversion, Encode | None]]  # Of one tensor. Without `Encode`, a copy.


class Encoder:
    def __init__(self) -> None:
        library.start()
        self._grams: dict[tuple[str, str | None], Gram] = {}

    def headers(
        self, model: Path, file_type: int | str, parts: Sequence[container.Listing]
    ) -> list[bytes]:
        number = blocks.file_type_number(file_type) if isinstance(file_type, str) else file_type
        return container.headers(model, number, parts)

    def encode(self, given: Sequence[Job], threads: int) -> Written:
        """Reports the bytes of the source as it gets through them."""
        work = [(job, m) for job in given for m in range(job.conversions[0].source.matrices)]
        outcomes: Written = {}
        fitted = (job.conversions[0].source for job in given if job.rounding)
        at_once = min((jobs.fitted_at_once(tensor, threads) for tensor in fitted), default=threads)
        # Each pool has work that waits for the one before.
        with (
            ThreadPoolExecutor(threads) as self._slabs,
            ThreadPoolExecutor(at_once) as self._beside,
            ThreadPoolExecutor(at_once) as matrices,
        ):
            for reasons in matrices.map(lambda item: self._matrix(*item), work):
                for spot, reason in reasons.items():
                    counts = outcomes.setdefault(spot, {})
                    if reason:
                        counts[reason] = counts.get(reason, 0) + 1
        return outcomes

    def device_failure(self) -> str | None:
        """Why products that were meant for a device are summed on the host, if they are."""
        return next((gram.failure for gram in self._grams.values() if gram.failure), None)

    def _tools(self, rounding: Rounding) -> Tools:
        def spread(*arguments: Any) -> Iterable[None]:
            return self._slabs.map(*arguments)

        key = rounding.matmul, rounding.device
        if key not in self._grams:
            self._grams.setdefault(key, Gram(spread, *key))  # Another thread may be quicker.
        gram = self._grams[key]
        return Tools(gram, gram.subtract, self._beside.submit)

    def _matrix(self, job: Job, matrix: int) -> dict[Spot, str | None]:
        """Does one matrix of each tensor. For those converted: why by the standard way, if so."""
        reasons: dict[Spot, str | None] = {}
        by_size = collections.defaultdict(list)
        standard = collections.defaultdict(list)
        for conversion in job.conversions:
            if conversion.source.type == conversion.type:
                standard[conversion.source].append(conversion)
            else:
                by_size[Blocks(conversion.type).size].append(conversion)
        for size, conversions in by_size.items():
            found = self._rounded(job, matrix, size, conversions)
            for conversion, reason in zip(conversions, found, strict=True):
                reasons |= dict.fromkeys(conversion.places, reason)
                if reason:
                    standard[conversion.source].append(conversion)
        for conversions in standard.values():
            self._standard(conversions, matrix)
        return reasons

    def _rounded(
        self, job: Job, matrix: int, size: int, conversions: Sequence[Conversion]
    ) -> list[str | None]:
        """Encodes them by the job's rounding. Gives the reason for each that it could not."""
        if size == 1:
            return [jobs.NO_BLOCKS] * len(conversions)
        if not job.rounding:
            return [jobs.NO_INPUT] * len(conversions)
        kinds = {conversion.type for conversion in conversions}
        try:
            encode = job.rounding.prepare(matrix, size, kinds, self._tools(job.rounding))
        except (FloatingPointError, np.linalg.LinAlgError):
            encode = jobs.FAILED
        if isinstance(encode, str):
            return [encode] * len(conversions)
        reasons: list[str | None] = []
        started = [self._start([(c, encode)], matrix, jobs.FITTED_ROWS) for c in conversions]
        for slabs in started:
            try:
                _finish(slabs)
                reasons.append(None)
            except FloatingPointError:
                reasons.append(jobs.FAILED)
        return reasons

    def _standard(self, conversions: Sequence[Conversion], matrix: int) -> None:
        """One tensor in any number of types, as llama-quantize does it."""
        source = conversions[0].source
        given = conversions[0].importances
        importance = None if given is None else given[matrix]
        encode: Encode = lambda values, to, _: to.encode(values, importance)  # noqa: E731
        ways = [(each, None if each.type == source.type else encode) for each in conversions]
        try:
            _finish(self._start(ways, matrix, jobs.slab_rows(source.shape[0])))
        except FloatingPointError as error:
            raise WeightError(
                f"{source.path} cannot be quantized: in {source.name}, {error}; "
                "keep it in BF16, with --tensor-type under a quantized --type, or with --type BF16."
            ) from None

    def _start(self, ways: Ways, matrix: int, step: int) -> list[Future[None]]:
        rows = ways[0][0].source.shape[1]
        everything = range(matrix * rows, (matrix + 1) * rows)
        slabs = (everything[first : first + step] for first in range(0, rows, step))
        return [self._slabs.submit(_convert, ways, slab) for slab in slabs]


def _finish(slabs: Sequence[Future[None]]) -> None:
    wait(slabs)  # For all, so that none writes after its matrix has been begun again.
    for slab in slabs:
        slab.result()


def _convert(ways: Ways, rows: range) -> None:
    """Reads and decodes the rows once for all of their types."""
    source = ways[0][0].source
    row_bytes = blocks.row_bytes(source.type, source.shape[0])
    with opened(source.path, ModelError) as file:
        file.position = source.offset + rows.start * row_bytes
        raw = file.take(len(rows) * row_bytes, f"the tensor {source.name!r}")
    data = np.frombuffer(raw, np.uint8).reshape(len(rows), -1)
    if not blocks.is_finite(source.type, data):
        raise WeightError(
            f"{source.path} has NaN or infinity in {source.name}; fetch or convert it again."
        )
    values = functools.cache(lambda: Blocks(source.type).decode(data))
    first = rows.start % source.shape[1]
    within = slice(first, first + len(rows))
    for conversion, encode in ways:
        encoded = data
        if encode:
            encoded = encode(values(), codec(conversion.type), within)
        elif conversion.change:
            encoded = codec(conversion.type).encode(conversion.change(values()), None)
        _store(conversion, encoded, rows)
        report(len(raw))


def _store(conversion: Conversion, data: jobs.Bytes, rows: range) -> None:
    for path, offset in conversion.places:
        try:
            with path.open("r+b") as output:
                output.seek(offset + rows.start * data.shape[1])
                output.write(data.data)
        except OSError as error:
            message = f"{path.parent} cannot be written to: {error.strerror}; make room there."
            raise OutputError(message) from None
