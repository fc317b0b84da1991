"""What a chunk's graphs do, written down once: each node's reads, its write and its weight."""

import collections
import dataclasses
import enum
import math
import re
import struct
from collections.abc import Mapping
from typing import NamedTuple

from imatrix.engine.abi import paging
from imatrix.engine.abi.tensor import COMPUTE, OUTPUT, Tensor, at, op_name, type_name
from imatrix.engine.compute import attention, matmul

_VIEWS = {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"}
_COPY = re.compile(r"[^#]+#(.*?)(#\d*)?")  # BACKEND#name#0, unless the name's end was cut off.


class WeightUse(NamedTuple):
    """A multiplication by one of the model's weights."""

    weight: str
    kind: str
    experts: bool
    replaceable: bool  # Whether it can be done in the engine's place.
    matrices: tuple[int, ...]  # For each matrix multiplied, which of the header's it lies in.
    input: tuple[object, ...]  # Equal where two multiplications take the same rows the same way.
    layout: tuple[int, ...] = ()  # The first row that it multiplies by, and its strides in rows.
    on_device: bool = False


class Role(enum.Enum):
    """What a node does to a row that passes through it on its way to the residual stream."""

    LINEAR = enum.auto()  # Adds a bias, multiplies by a constant, or takes all rows in order.
    SUM = enum.auto()  # Adds a row of the same shape.
    GATE = enum.auto()  # Multiplies each row by a number of its own.
    NORM = enum.auto()
    LOOKUP = enum.auto()  # Takes rows from a weight, and so begins the stream.


@dataclasses.dataclass
class Node:
    """Storage is named by a number: a node's index if a node made it, else a negative one."""

    op: int
    stage: int
    reads: set[int] = dataclasses.field(default_factory=set)
    writes: int | None = None
    size: int = 0  # Of the whole storage that it writes.
    width: int = 0  # Of its result's rows.
    output: bool = False
    input_values: int = 0  # Of a weight's use.
    input_shape: tuple[int, ...] = ()
    weights: set[str] = dataclasses.field(default_factory=set)
    use: WeightUse | None = None
    spans: attention.Spans | None = None  # Of attention that can be done in the engine's place.
    weighting: bool = False  # Whether it is a product that `Multiplier.scale_rows` can do.
    role: Role | None = None
    factor: float = 1.0  # Of a node that is LINEAR.


def weight_kind(kind: int, experts: bool) -> str:
    """Weights of one kind are multiplied the same way."""
    return f"{type_name(kind)} experts" if experts else type_name(kind)


def _role(node: Tensor, op: str, reads_weight: bool) -> Role | None:
    if op in ("NORM", "RMS_NORM"):
        return Role.NORM
    if op == "GET_ROWS" and reads_weight:
        return Role.LOOKUP
    if op == "ADD" and node.source(1).shape == node.shape and not reads_weight:
        return Role.SUM
    if op == "MUL" and node.source(1).shape == (1, *node.shape[1:]):
        return Role.GATE
    whole = op == "GET_ROWS" and node.source(0).shape == node.shape
    return Role.LINEAR if whole or op in ("ADD", "ADD_ID", "SCALE") else None


class Recorder:
    """Takes the nodes in the order in which the engine asks about them.

    A chunk may take several stages, such as an encoder and a decoder, and each several graphs.
    """

    def __init__(self, weights: Mapping[str, tuple[int, ...]]) -> None:
        self.nodes: list[Node] = []
        self.mapped: dict[str, tuple[int, int]] = {}  # The weights that lie in a map of the file.
        self.maps: set[tuple[int, int]] = set()
        self._weights = weights
        self._stage = 0
        self._made: dict[int, int] = {}  # By address, which later graphs use again.
        self._named: dict[str, set[int]] = collections.defaultdict(set)
        self._readers: dict[str, list[int]] = collections.defaultdict(list)  # By a copy's name.
        self._views: dict[str, Tensor] = {}
        self._written: dict[int, int] = {}
        self._outputs: set[int] = set()
        self._handed_on: set[int] = set()

    def next_stage(self) -> None:
        # The host carries a stage's outputs to the next one, which the graphs do not show.
        self._stage += 1
        self._handed_on = self._outputs
        self._outputs = set()

    def record(self, tensor: Tensor) -> None:
        index = len(self.nodes)
        node = Node(tensor.op, self._stage)
        self.nodes.append(node)
        if not tensor.view_src:
            self._made[tensor.address] = index
        storage = self._storage(tensor)
        op = op_name(tensor.op)
        self._named[tensor.label] |= self._sources(tensor)
        if not tensor.flags & COMPUTE:  # A branch that this batch does not take.
            return
        if tensor.flags & OUTPUT:
            node.output = True
            if tensor.label != "result_output":
                self._outputs.add(storage)
        if op in _VIEWS:
            self._tell_earlier_readers(tensor)
            node.reads = {storage} if node.output else set()
            if tensor.storage().label in self._weights:
                self._views[tensor.label] = Tensor.from_buffer_copy(tensor)
            return
        for source in map(at, filter(None, tensor.src)):
            node.reads |= self._sources(source)
            owner = source.storage()
            if not owner.op and (copy := _COPY.fullmatch(owner.label)):
                self._readers[copy[1]].append(index)
            weight = self._original(source).storage()
            if weight.label in self._weights:
                node.weights.add(weight.label)
                if paging.is_mapped(weight):
                    self.mapped[weight.label] = weight.data, weight.nbytes
                    self.maps.add(paging.mapping(weight))
        node.reads |= self._handed_on
        node.writes = storage
        node.size = tensor.storage().nbytes
        node.width = tensor.ne[0]
        if tensor.view_src:  # It changes a part, and the rest must be there.
            node.reads.add(storage)
        if op in ("MUL_MAT", "MUL_MAT_ID") and min(tensor.ne):
            node.use = self._use(tensor, op == "MUL_MAT_ID")
            node.input_values = math.prod(tensor.source(1).ne)
            node.input_shape = tensor.source(1).shape
        if op == "FLASH_ATTN_EXT":
            node.spans = attention.spans(tensor)
        node.weighting = op == "MUL" and matmul.can_scale_rows(tensor)
        node.role = _role(tensor, op, bool(node.weights))
        if op == "SCALE":
            [node.factor] = struct.unpack_from("f", tensor.op_params)
        self._written[storage] = index

    def _tell_earlier_readers(self, view: Tensor) -> None:
        """A backend may reorder the graph, and put a view after a node that reads a copy of it."""
        for name in filter(view.label.startswith, self._readers):  # Its end may be cut off.
            for reader in self._readers[name]:
                self.nodes[reader].reads |= {s for s in self._sources(view) if 0 <= s < reader}

    def _storage(self, tensor: Tensor) -> int:
        owner = tensor.storage()
        return self._made.get(owner.address, -owner.address) if owner.op else -owner.address

    def _sources(self, tensor: Tensor) -> set[int]:
        """The storage behind a tensor, and behind whatever it may be another backend's copy of."""
        found = {self._storage(tensor)}
        if not tensor.op and (copy := _COPY.fullmatch(tensor.label)):
            # Only its name leads back, and names repeat: too many sources do no harm.
            names = [copy[1]] if copy[2] else [n for n in self._named if n.startswith(copy[1])]
            found = found.union(*(self._named.get(name, ()) for name in names))
        return found

    def _original(self, tensor: Tensor) -> Tensor:
        """A weight, or a view of one, in place of its copy on another backend."""
        if tensor.op or not (copy := _COPY.fullmatch(tensor.label)):
            return tensor
        if copy[1] in self._views:
            return self._views[copy[1]]
        renamed = Tensor.from_buffer_copy(tensor)
        renamed.name = copy[1].encode()
        return renamed

    def _use(self, node: Tensor, experts: bool) -> WeightUse | None:
        view = self._original(node.source(0))
        weight = view.storage()
        shape = self._weights.get(weight.label)
        # The quantizer wants a value for each column in the header, so rows must be whole.
        if not shape or view.ne[0] != shape[0] or view.nb[0] != weight.nb[0]:
            return None
        matrix_bytes = weight.nb[1] * shape[1]
        matrices = tuple(
            (view.view_offs + i3 * view.nb[3] + i2 * view.nb[2]) // matrix_bytes
            for i3 in range(view.ne[3])
            for i2 in range(view.ne[2])
        )
        inputs = [at(address) for address in node.src[1 : 3 if experts else 2]]
        versions = [self._written.get(storage) for t in inputs for storage in self._sources(t)]
        layouts = [(t.storage().address, t.data, t.shape, tuple(t.nb)) for t in inputs]
        identity = (*versions, *layouts, view.shape[2:], matrices, shape[2:])
        kind = weight_kind(view.type, experts)
        layout = tuple(nbytes // weight.nb[1] for nbytes in (view.view_offs, *view.nb[1:]))
        replaceable = matmul.can_replace(node)
        on_device = not node.source(0).on_host
        return WeightUse(
            weight.label, kind, experts, replaceable, matrices, identity, layout, on_device
        )
