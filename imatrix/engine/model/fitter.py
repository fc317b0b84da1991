"""How much of a model fits on some devices."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from imatrix.engine.abi.devices import CPU, Device
from imatrix.engine.model.footprint import MIB, Footprint
from imatrix.options.engine import EXPERTS, EngineOptions

_INPUT = re.compile(r"(per_layer_)?token_embd\.|position_embd\.|token_types\.")
_BLOCK = re.compile(r"blk\.(\d+)\.")


class Fitter:
    """Tells what each device would hold if the last n layers were offloaded."""

    def __init__(
        self,
        sizes: dict[str, int],
        measured: Footprint,
        sharing: list[Device],
        rules: list[tuple[str, Device]],
        options: EngineOptions,
        summing: bool,
    ) -> None:
        self.sharing = sharing
        self._copies = 2 if summing else 1  # Sums has intermediate results of its own.
        self.options = options
        blocks = measured.layers - 1
        cache = 0 if options.no_kv_offload else measured.cache // max(blocks, 1)
        self._whole = [cache] * blocks + [0]
        self._experts = [0] * measured.layers
        self._weights = [0] * measured.layers
        self._ruled_out = 0  # Bytes that a rule keeps on the host.
        self._without_experts = 0  # So many of the first layers leave theirs on the host.
        self.pinned: Counter[str] = Counter()
        if "output.weight" not in sizes:  # A tied head is a second copy of the embeddings.
            self._whole[-1] += sizes.get("token_embd.weight", 0)
        for name, nbytes in sizes.items():
            owner = next((owner for pattern, owner in rules if re.search(pattern, name)), None)
            if owner:
                self.pinned[owner.name] += nbytes
                if owner.kind == CPU:
                    self._ruled_out += nbytes
            elif not _INPUT.match(name):  # The input layer never leaves the CPU.
                block = _BLOCK.search(name)
                layer = min(int(block[1]), blocks) if block else blocks
                self._whole[layer] += nbytes
                self._weights[layer] += nbytes
                if re.search(EXPERTS, name):
                    self._experts[layer] += nbytes
        self.compute = [0] * len(sharing)

    @property
    def layer_bytes(self) -> list[int]:
        pairs = enumerate(zip(self._whole, self._experts, strict=True))
        return [
            size - experts if n < self._without_experts else size for n, (size, experts) in pairs
        ]

    def left_on_host(self, layers: int) -> int:
        """Bytes of the weights that are multiplied by."""
        first = len(self._weights) - layers
        experts = sum(self._experts[first : self._without_experts])
        return self._ruled_out + sum(self._weights[:first]) + experts

    def reserve(self, measured: Footprint) -> bool:
        """Keeps room for these compute buffers too, and tells whether that takes more."""
        before = self.compute
        self.compute = [
            max(kept, self._copies * measured.compute.get(device.buffer, 0))
            for kept, device in zip(before, self.sharing, strict=True)
        ]
        return self.compute != before

    def room(self) -> list[int]:
        """Bytes for layers on each device. Negative where not even the graph fits."""
        given = self.options.fit_target  # One value serves all devices; a list may end early.
        filler = given[0] if len(given) == 1 else EngineOptions().fit_target[0]
        targets = list(given) + [filler] * len(self.sharing)
        return [
            device.free
            - round(targets[index] * MIB)
            - self.compute[index]
            - self.pinned[device.name]
            for index, device in enumerate(self.sharing)
        ]

    def room_alone(self) -> list[int]:
        """What `room` would be if each device ran the whole graph, and no rule gave it a weight."""
        return [
            room + compute - max(self.compute) + self.pinned[device.name]
            for room, compute, device in zip(self.room(), self.compute, self.sharing, strict=True)
        ]

    def shares(self) -> list[float]:
        given = list(self.options.tensor_split[: len(self.sharing)])
        if any(given):
            return given + [0.0] * (len(self.sharing) - len(given))
        # Recorded, since llama.cpp would otherwise split by what is free at each load.
        rooms = [float(max(room, 0) // MIB) for room in self.room()]
        return rooms if any(rooms) else [1.0] * len(rooms)

    def packed(self, layers: int) -> list[float]:
        """Layers per device if each, from the last, takes what it can hold; the first, the rest."""
        waiting = self.layer_bytes[len(self.layer_bytes) - layers :]
        counts = [0.0] * len(self.sharing)
        for index, room in reversed(list(enumerate(self.room()))):
            while waiting and (index == 0 or waiting[-1] <= room):
                room -= waiting.pop()
                counts[index] += 1
        return counts

    def fits(self, layers: int, shares: list[float]) -> bool:
        """Divides the layers as llama.cpp does, in single precision."""
        if not layers:
            return max(self.room()) >= 0
        ends = np.cumsum(shares, dtype=np.float32)
        places = np.arange(layers, dtype=np.float32) / np.float32(layers)
        owners = np.searchsorted(ends / ends[-1], places, side="right")
        loads = np.bincount(owners, np.array(self.layer_bytes[-layers:], float), len(shares))
        return bool(np.all(loads <= np.maximum(self.room(), 0)))

    def best(self) -> EngineOptions | None:
        """The options that offload the most. None if no device holds even the graph.

        Every token meets all dense weights and few of the experts', so those give way first.
        """
        count = len(self._whole)
        giving_way = [0, *(layer + 1 for layer, nbytes in enumerate(self._experts) if nbytes)]
        trials = [(count, first) for first in giving_way]
        trials += [(layers, giving_way[-1]) for layers in reversed(range(count))]
        for layers, without_experts in trials:
            self._without_experts = without_experts
            divisions = [self.shares()]
            if layers and not any(self.options.tensor_split):
                divisions.append(self.packed(layers))
            for shares in divisions:
                if self.fits(layers, shares):
                    return self.options_for(layers, shares)
        return None

    def options_for(self, layers: int, shares: list[float]) -> EngineOptions:
        by_layer = len(self.sharing) > 1 and self.options.split_mode == "layer"
        split = shares if by_layer else self.options.tensor_split
        experts = max(self._without_experts, self.options.n_cpu_moe)
        return replace(self.options, n_gpu_layers=layers, tensor_split=split, n_cpu_moe=experts)
