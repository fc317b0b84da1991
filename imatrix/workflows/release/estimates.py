"""How long each step of a release takes on this machine: countable work, times measured rates.

A pass takes one token through the model, and costs a multiply-add for each weight that it meets.

    collect   tokens × a pass
    measure   tokens × MEASURING_PASSES, and for each tensor a sample in some types or all
    check     for each plan, making it and its stock mixture, and scoring both and the base
    quantize  each weight once in each of its types, and writing the files
    refine    tokens × a pass of the original, and the correlations and encodings of the weights
              that are not shifted, which the files share; for each file tokens × REFINING_PASSES,
              and the correlations, shifts and encodings of the weights that end a block
    evaluate  for the base and each file, the test's tokens × a pass, and for each prompt
              reading it, writing an answer, and reading the base's
    compare   quantizing and evaluating the standard files that are only held against others

`scripts/benchmark estimate` shows how well these constants fit.
"""

import collections
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from imatrix import families
from imatrix.engine.choice import Choice
from imatrix.formats.header import TensorInfo
from imatrix.formats.model import EMBEDDINGS
from imatrix.ggml_types import TENSOR_NAMES
from imatrix.matrix import holds_experts
from imatrix.pipeline import effects
from imatrix.pipeline.model import ModelSpec
from imatrix.stages.allocate import sizes
from imatrix.stages.sensitivity import run as sensitivity
from imatrix.workers.machine import Machine
from imatrix.workflows.plan import CHECKED_TOKENS
from imatrix.workflows.release import rates
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.rates import TypeRates
from imatrix.workflows.release.results import Workload
from imatrix.workflows.release.steps import ModelSteps, Steps
from imatrix.workflows.release.timetable import Piece

REFINING_PASSES = 1.4  # For each file.
MEASURING_PASSES = 12
MEASURING_HEADS = 15  # The streams that reach the logits.
SAMPLED_WEIGHTS = 1 << 15  # Of each tensor, in each type.
SCREENING = 0.2  # The share of that time in a layer that tries only some types.
SAMPLING_PRODUCTS = 800  # Multiply-adds for each of those weights.
PLAN_BITS = 0.6  # A plan takes types within so many bits of those of the nearest stock mixture.
ANSWER_TOKENS = 25
DIFFERING = 0.5  # The share of answers that are unlike the base's, which must then be read too.
WRITING_PASSES = 4  # For a token that goes through the model alone.

# In multiply-adds of float32.
ACTIVATION = 60  # All else that happens to a value that enters or leaves a weight.
LOGIT = 300  # Its softmax, and comparing it.
ATTENTION = 1.5  # For each of a chunk's tokens, and each of a layer's columns.
CORRELATION = 0.35  # For each token, times the columns squared.
SHIFT = 0.6  # For each token and weight.
FACTORING = 1.5  # Times the columns cubed, with solving for the shift.
FEEDBACK = 0.7  # For each weight, times the columns.

UNPACKING = 16  # A matrix costs as much as so many more tokens in each chunk.
DEVICE_BATCH = 2048  # Tokens for which the weights that stay on the host cross the bus.
#: The processes that each kind of work waits for, with opening the model counted as some.
STARTS = {"collect": 3, "measure": 5, "quantize": 2, "refine": 4, "evaluate": 1.5}
#: Against IQ3_XXS, which alone is timed: encoding a weight, and building the table.
CODEBOOKS = {
    "IQ1_S": (0.45, 100), "IQ1_M": (1, 0), "IQ2_XXS": (0.4, 10), "IQ2_XS": (0.6, 22),
    "IQ2_S": (0.35, 45), "IQ3_XXS": (1, 1), "IQ3_S": (0.7, 2),
}  # fmt: skip

_SHARING_AN_INPUT = re.compile(r"attn_[kv]\.|ffn_up")  # With attn_q, and with ffn_gate.
_ENDING_A_BLOCK = re.compile(r"attn_output|ffn_down|ssm_out|^output\.")
_OUR_CODEBOOKS = CODEBOOKS.keys() - {"IQ1_S", "IQ1_M"}  # Refining needs no table for these.


def of_missing_work(order: Order, steps: Steps, workload: Workload) -> dict[Piece, float]:
    """Seconds, in the order of the work. What several files share is divided among them."""
    costs = _Costs(order, steps, workload)
    found = {}
    measured = 0
    if order.sizes and not (steps.measured or steps.is_done(steps.sensitivities)):
        found["measure", steps.sensitivities.name] = costs.measuring()
        measured = sensitivity.CHUNKS
    if not steps.is_done(steps.imatrix) and steps.given is None:
        found["collect", steps.imatrix.name] = costs.collecting(measured)
    for model in steps.models:
        if model.planning and not steps.is_done(model.planning):
            found["check", model.planning.name] = costs.checking(model)
    missing = [model for model in steps.models if not steps.is_done(model.making)]
    standard = [model for model in missing if not model.wanted.refined]
    for model, seconds in zip(standard, costs.quantizing(standard), strict=True):
        found["quantize", model.making.name] = seconds
    refined = [model for model in missing if model.wanted.refined]
    for model, seconds in zip(refined, costs.refining(refined), strict=True):
        found["refine", model.making.name] = seconds
    prompts = workload.prompt_lengths
    if not steps.is_done(steps.base):
        found["evaluate", steps.base.name] = costs.evaluating([], prompts)
    for model in steps.models:
        if model in missing or not steps.is_done(model.scoring):
            found["evaluate", model.making.name] = costs.evaluating(model.tensors, prompts)
    compared = [model for model in steps.models if steps.lacks_standard(model)]
    for model, seconds in zip(compared, costs.quantizing(compared), strict=True):
        found["compare", model.making.name] = seconds + costs.evaluating(model.tensors)
    return found


def by_kind(pieces: Mapping[Piece, float]) -> dict[str, float]:
    totals: dict[str, float] = collections.defaultdict(float)
    for (kind, _), seconds in pieces.items():
        totals[kind] += seconds
    return dict(totals)


class _Encoding(NamedTuple):
    tensor: str
    type: str
    weights: float


class _Costs:
    """In seconds."""

    def __init__(self, order: Order, steps: Steps, workload: Workload) -> None:
        run = order.run
        model = ModelSpec(steps.header, run)
        self._header = header = steps.header
        self._workload = workload
        self._size = model.size
        self._tokens = workload.calibration_chunks * model.size
        self._by_engine = run.matmul == "ggml"
        self._heads = [header.tensors[name] for name in header.head_names]
        self._body = [header.tensors[name] for name in header.needing_entries()]
        self._inputs = [each for each in self._body if not _SHARING_AN_INPUT.search(each.name)]
        cores = Machine.here().cores
        self._cores = min(run.threads or cores, cores)
        device = run.engine if workload.placement.offloading else None
        self._rates = rates.measured(steps.build, run.launch, self._cores, device, order.folder)

    def collecting(self, measured: int) -> float:
        """Of the chunks after those that are `measured`."""
        tokens = max(0, self._tokens - measured * self._size)
        return self._starting("collect") + tokens * self._pass()

    def measuring(self) -> float:
        tokens = min(self._tokens, sensitivity.CHUNKS * self._size)
        judged = min(0.5, effects.JUDGED_TOKENS / self._size)
        running = MEASURING_PASSES * self._pass() + MEASURING_HEADS * judged * self._logits()
        fully = min(1, sensitivity.SAMPLED_LAYERS / (self._header.number("block_count") or 1))
        sampled = SAMPLED_WEIGHTS * (fully + (1 - fully) * SCREENING)
        sampling = self._tables(families.ALL)
        for tensor in self._body:
            kinds = [kind for kind in families.ALL if families.fits(kind, tensor.shape[0])]
            for each in map(self._of, kinds):
                weight = each.encoding + each.refining
                weight += SAMPLING_PRODUCTS * self._rates.float_product
                sampling += sampled * weight / self._cores
        probes = sum(map(_weights, self._body)) * self._of(families.PROBE).encoding / self._cores
        squares = sum(self._rows(each) * each.shape[0] ** 2 for each in self._inputs)
        cubes = sum(min(each.matrices, 2) * each.shape[0] ** 3 for each in self._inputs)
        correlating = self._floats(CORRELATION * tokens * squares + FACTORING / 2 * cubes)
        return self._starting("measure") + tokens * running + sampling + probes + correlating

    def checking(self, model: ModelSteps) -> float:
        types = {choice.name: choice.type for choice in model.tensors}
        token = sum(self._pass(each) + self._logits(each) for each in ({}, types, types))
        scoring = 3 * self._starting("evaluate") + CHECKED_TOKENS * token
        if model.wanted.refined:
            return 2 * self.refining([model], sensitivity.CHUNKS)[0] + scoring
        return 2 * self.quantizing([model])[0] + scoring

    def quantizing(self, models: Sequence[ModelSteps]) -> list[float]:
        """For each, when they are made together."""
        encodings = [list(self._encodings(model)) for model in models]
        users = collections.Counter(each for own in encodings for each in own)
        shared = self._starting("quantize") + self._tables(each.type for each in users)
        shared += self._reading()
        found = []
        for model, own in zip(models, encodings, strict=True):
            encoding = sum(e.weights * self._of(e.type).encoding / users[e] for e in own)
            writing = model.making.nbytes * self._rates.written_byte
            found.append(shared / len(models) + encoding / self._cores + writing)
        return found

    def refining(self, models: Sequence[ModelSteps], chunks: int | None = None) -> list[float]:
        """For each, when they are made together, on at most so many chunks."""
        tokens = min(self._tokens, chunks * self._size) if chunks else self._tokens
        encodings = [list(self._encodings(model)) for model in models]
        users = collections.Counter(each for own in encodings for each in own)
        inputs = [*self._inputs, *self._heads]
        shifted = [each for each in inputs if _ENDING_A_BLOCK.search(each.name)]
        shared = self._starting("refine") + tokens * self._pass()
        shared += self._tables(each.type for each in users if each.type not in _OUR_CODEBOOKS)
        shared += self._correlating([each for each in inputs if each not in shifted], tokens)
        if any(model.wanted.recipe.rotate for model in models):
            shared += 3 * self._reading() + self._header.nbytes * self._rates.written_byte
        shifts = SHIFT * sum(self._rows(each) * math.prod(each.shape[:2]) for each in shifted)
        token = REFINING_PASSES * self._pass() + self._floats(shifts, may_offload=True)
        running = tokens * token + self._correlating(shifted, tokens)
        found = []
        for model, own in zip(models, encodings, strict=True):
            fitting = sum(
                self._fitting(each) / (1 if _ENDING_A_BLOCK.search(each.tensor) else users[each])
                for each in own
            )
            writing = 2 * model.making.nbytes * self._rates.written_byte
            found.append(shared / len(models) + running + fitting + writing)
        return found

    def _correlating(self, inputs: Sequence[TensorInfo], tokens: int) -> float:
        squares = sum(self._rows(each) * each.shape[0] ** 2 for each in inputs)
        cubes = sum(each.matrices * each.shape[0] ** 3 for each in inputs)
        summing = self._floats(CORRELATION * tokens * squares, may_offload=True)
        return summing + self._floats(FACTORING * cubes)

    def _fitting(self, encoding: _Encoding) -> float:
        tensor = self._header.tensors[encoding.tensor]
        rates = self._of(encoding.type)
        if encoding.tensor in EMBEDDINGS and tensor not in self._heads:
            return encoding.weights * rates.encoding / self._cores
        feedback = self._floats(FEEDBACK * tensor.shape[0])
        return encoding.weights * (rates.refining / self._cores + feedback)

    def evaluating(self, tensors: Sequence[Choice], prompts: Sequence[int] = ()) -> float:
        """Without any `tensors`, for the base. The `prompts` are given by their lengths."""
        types = {choice.name: choice.type for choice in tensors}
        answering = len(prompts) * ANSWER_TOKENS * (WRITING_PASSES + DIFFERING)
        passes = self._workload.test_tokens + (1 + DIFFERING) * sum(prompts) + answering
        logits = self._workload.test_predictions + answering
        nbytes = sum(choice.nbytes for choice in tensors) or self._header.nbytes
        loading = self._starting("evaluate") + nbytes * self._rates.device_byte
        return loading + passes * self._pass(types) + logits * self._logits(types)

    def _encodings(self, model: ModelSteps) -> Iterator[_Encoding]:
        """A planned tensor counts in equal parts for each type that it is likely to get."""
        for choice in model.tensors:
            if not choice.converted:
                continue
            tensor = self._header.tensors[choice.name]
            weights = _weights(tensor)
            bits = 8 * choice.nbytes / weights
            likely = [
                kind
                for kind in (model.wanted.only_types if model.planning else ())
                if families.fits(kind, tensor.shape[0])
                and abs(families.bits(kind) - bits) <= PLAN_BITS
            ]
            kinds = likely or [choice.type]
            yield from (_Encoding(choice.name, kind, weights / len(kinds)) for kind in kinds)

    def _pass(self, types: Mapping[str, str] | None = None) -> float:
        """For one token, without the head. With `types`, as a file of them is evaluated."""
        values = sum(self._rows(each) * sum(each.shape[:2]) for each in self._body)
        columns = self._header.number("block_count") * self._header.number("embedding_length")
        others = ACTIVATION * values + ATTENTION * self._size * columns
        sending = self._workload.placement.host_bytes * self._rates.device_byte / DEVICE_BATCH
        return self._products(self._body, types) + self._floats(others, may_offload=True) + sending

    def _logits(self, types: Mapping[str, str] | None = None) -> float:
        vocabulary = sum(each.shape[1] for each in self._heads)
        return self._products(self._heads, types) + self._floats(LOGIT * vocabulary)

    def _products(self, tensors: Iterable[TensorInfo], types: Mapping[str, str] | None) -> float:
        seconds = 0.0
        for tensor in tensors:
            kind = (types or {}).get(tensor.name) or TENSOR_NAMES.get(tensor.type, "")
            each = self._of(kind)
            by_engine = self._by_engine
            if types is not None:  # Evaluating leaves these to llama.cpp.
                by_engine = not types or kind in CODEBOOKS or holds_experts(tensor.name)
            rate = (each.engine_product if by_engine else each.product) / self._cores
            rows = self._rows(tensor) + UNPACKING * tensor.matrices / self._size
            seconds += rows * math.prod(tensor.shape[:2]) * (self._rates.device_product or rate)
        return seconds

    def _floats(self, products: float, may_offload: bool = False) -> float:
        if may_offload and self._rates.device_product:
            return products * self._rates.device_product
        return products * self._rates.float_product / self._cores

    def _rows(self, tensor: TensorInfo) -> int:
        """How many of its matrices a token meets."""
        if holds_experts(tensor.name):
            return min(self._header.number("expert_used_count") or 1, tensor.matrices)
        return tensor.matrices

    def _of(self, kind: str) -> TypeRates:
        types = self._rates.types
        if kind not in CODEBOOKS:
            return types.get(kind, types["Q4_K"])
        timed = types["IQ3_XXS"]
        factor, _ = CODEBOOKS[kind]
        encoding = factor * timed.encoding
        refining = timed.refining if kind in _OUR_CODEBOOKS else encoding
        return timed._replace(encoding=encoding, refining=refining)

    def _tables(self, kinds: Iterable[str]) -> float:
        return self._rates.table * sum(CODEBOOKS[kind][1] for kind in CODEBOOKS.keys() & kinds)

    def _reading(self) -> float:
        """Decoding the source costs about as much as encoding it."""
        return sizes.weights(self._header) * self._of("BF16").encoding / self._cores

    def _starting(self, kind: str) -> float:
        return STARTS[kind] * self._rates.process


def _weights(tensor: TensorInfo) -> int:
    return math.prod(tensor.shape)
