"""In a worker: how much a tensor errs in each type, from a sample of its rows and its inputs."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from imatrix import families
from imatrix.analysis.coverage import RARE_ROWS
from imatrix.encode import gptq
from imatrix.encode.jobs import Floats
from imatrix.engine.abi import library
from imatrix.engine.abi.blocks import Blocks
from imatrix.engine.compute.gram import Gram
from imatrix.engine.compute.k_quants import codec
from imatrix.engine.gathered import Gathered
from imatrix.errors import ModelError
from imatrix.formats.header import TensorInfo
from imatrix.ggml_types import BLOCKS, TENSOR_TYPES
from imatrix.pipeline.observations import Observations, lengths_of, shortening
from imatrix.stages.sensitivity.errors import Errors, Subject

_WEIGHTS = 1 << 15
_LEAST_ROWS = 16
_CODEBOOK_SHARE = 4  # Those types are slow to encode, and get a part of the rows.
_MATRICES = 2  # The busiest experts or heads stand for all.
_JUDGED = 256  # Inputs. The others give the correlations.
_MOST_INPUTS = 8192
_TELLING = "Q8_0", "Q4_0"  # They show the rounding of inputs, outliers and correlations.
_ALIKE = 1.5
# For these types llama.cpp sums each 32 inputs in half precision, which ends at 65,504.
_SUMMED_IN_HALF = "Q4_1", "Q5_1"
_MOST_IN_HALF = 1 << 15


class _Inputs:
    """One matrix's. A table has none, and its rows count as they are."""

    def __init__(self, seen: Observations | None, matrix: int, on_gpu: bool, gram: Gram) -> None:
        self.judged: Floats | None = None
        #: By a type's block size, once that is prepared: `judged` as the engine rounds it.
        self.rounded: dict[int, Floats] = {}
        self.feedback: dict[int, gptq.Feedback] = {}
        self._on_gpu = on_gpu
        self._gram = gram
        self._products: Floats | None = None
        if seen is None:
            return
        self.judged, rest = _divided(seen, matrix)
        self._count = len(rest)
        if len(rest) >= RARE_ROWS and rest.any():
            rows = Gathered.of(rest)
            self._products = gram(lambda: [(rows, rows)])

    def prepare(self, sizes: Iterable[int]) -> None:
        """Factoring is most of the work for a wide weight, and each size needs its own."""
        for size in sizes:
            if self.judged is None or size in self.rounded:
                continue
            self.rounded[size] = _in_bytes(self.judged, 32 if self._on_gpu else size)
            if self._products is not None:
                subtract = self._gram.subtract
                self.feedback[size] = gptq.prepare(self._products, self._count, size, subtract)


class Sampler:
    def __init__(self) -> None:
        library.start()

    def start(self, threads: int, on_gpu: bool, device: str | None) -> None:
        """The `device` sums and factors the correlations."""
        self._pool = ThreadPoolExecutor(threads)
        self._gram = Gram(self._pool.map, "narrow", device)
        self._on_gpu = on_gpu

    def device_failure(self) -> str | None:
        return self._gram.failure

    def errors(self, subjects: Sequence[Subject]) -> list[Errors]:
        """For tensors that share an input."""
        first = subjects[0]
        types = [kind for kind in families.ALL if families.fits(kind, first.tensor.shape[0])]
        if first.inputs and first.inputs.largest() > _MOST_IN_HALF:
            types = [kind for kind in types if kind not in _SUMMED_IN_HALF]
        counts = [
            first.inputs.count(m) if first.inputs else 1 for m in range(first.tensor.matrices)
        ]
        matrices = [
            int(m) for m in np.argsort(counts, kind="stable")[::-1][:_MATRICES] if counts[m]
        ]
        inputs = {m: _Inputs(first.inputs, m, self._on_gpu, self._gram) for m in matrices}
        telling = [kind for kind in types if kind in _TELLING]
        found = []
        for subject in subjects:
            errors = _errors(subject, telling, inputs, self._pool)
            if subject.like and _resemble(errors, subject.like):
                errors = subject.like
            else:
                others = [kind for kind in types if kind not in telling]
                errors |= _errors(subject, others, inputs, self._pool)
            found.append({kind: errors[kind] for kind in types if kind in errors})
        return found


def _errors(
    subject: Subject, types: Sequence[str], inputs: Mapping[int, _Inputs], pool: ThreadPoolExecutor
) -> Errors:
    def total(kind: str) -> Floats:
        parts = (_squares(m, len(inputs), seen, subject, kind) for m, seen in inputs.items())
        return sum(parts, np.zeros(3, np.float32))

    for seen in inputs.values():
        seen.prepare(BLOCKS[TENSOR_TYPES[kind]][0] for kind in types)
    totals = dict(zip(types, pool.map(total, types), strict=True))
    # Without errors it would pass for idle.
    if families.PROBE in totals and not np.isfinite(totals[families.PROBE]).all():
        raise ModelError(
            f"{subject.tensor.path} has values in or before {subject.tensor.name} that are "
            "too large to measure; quantize it with --type, and evaluate the result."
        )
    return {kind: (each[:2] / each[2]).tolist() for kind, each in totals.items() if _sound(each)}


def _resemble(some: Errors, others: Errors) -> bool:
    if some.keys() != others.keys() & set(_TELLING):
        return False
    pairs = (pair for kind in some for pair in zip(some[kind], others[kind], strict=True))
    return all(other / _ALIKE <= own <= other * _ALIKE for own, other in pairs)


def _sound(total: Floats) -> bool:
    """A plan gives no tensor a type that is left out, unless the tensor has no error at all."""
    return bool(np.isfinite(total).all() and total[2] > 0)


def _divided(seen: Observations, matrix: int) -> tuple[Floats, Floats]:
    """The inputs that are judged, and the others."""
    parts = []
    for batch, _ in seen.batches(matrix):
        parts.append(batch.values())
        if sum(map(len, parts)) >= _MOST_INPUTS:
            break
    x = np.concatenate(parts)
    apart = np.zeros(len(x), bool)
    apart[1 :: max(2, len(x) // _JUDGED) | 1] = True  # An odd step meets few first tokens.
    judged = x[apart if apart.any() else ~apart]
    judged *= shortening(lengths_of(judged))[:, None]
    return judged, x[~apart]


def _in_bytes(x: Floats, size: int) -> Floats:
    """llama.cpp rounds inputs to 8 bits, on the CPU with one scale for each block of the weight."""
    blocks = x.reshape(-1, size)
    step = np.maximum(np.abs(blocks).max(axis=1, keepdims=True) / 127, np.float32(1e-30))
    return np.asarray(np.rint(blocks / step) * step).reshape(x.shape)


def _rows(tensor: TensorInfo, matrix: int, count: int) -> Floats:
    height = tensor.shape[1]
    shape = (tensor.matrices, tensor.shape[1], -1)
    data = np.memmap(tensor.path, np.uint8, "r", tensor.offset, tensor.nbytes).reshape(shape)
    chosen = np.random.default_rng(0).permutation(height)[:count]
    return Blocks(tensor.type).decode(data[matrix, chosen])


def _squares(matrix: int, among: int, inputs: _Inputs, subject: Subject, kind: str) -> Floats:
    """The output's squared error: encoded the standard way, refined, and as the probe was."""
    count = max(_LEAST_ROWS, _WEIGHTS // subject.tensor.shape[0]) // among
    count //= _CODEBOOK_SHARE if kind in families.CODEBOOKS else 1
    weights = _rows(subject.tensor, matrix, count)
    to = codec(TENSOR_TYPES[kind])
    probe = Blocks(TENSOR_TYPES[families.PROBE])
    importance = None if subject.importances is None else subject.importances[matrix]
    if importance is None and kind in families.NEEDING_ENTRIES:
        return np.full(3, np.nan, np.float32)

    def error(values: Floats, x: Floats | None) -> float:
        if inputs.judged is None or x is None:
            return float(np.square(values - weights).sum())
        return float(np.square(x @ values.T - inputs.judged @ weights.T).sum())

    try:
        standard = refined = error(
            to.decode(to.encode(weights, importance)), inputs.rounded.get(to.size)
        )
        if feedback := inputs.feedback.get(to.size):
            data = gptq.quantize(weights, feedback, to, gptq.diagonal_blocks(feedback, to.kind))
            refined = error(to.decode(data), inputs.rounded[to.size])
        probed = error(probe.decode(probe.encode(weights, None)), inputs.judged)
    except FloatingPointError:  # The type cannot hold these values.
        return np.full(3, np.nan, np.float32)
    return np.array([standard, refined, probed], np.float32)
