"""Decides which layers go to which device, before the model loads."""

import os
import platform
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from imatrix.engine.abi.devices import Device, available
from imatrix.engine.abi.library import llama
from imatrix.engine.model import devices, footprint
from imatrix.engine.model.footprint import MIB, Footprint
from imatrix.options.catalog import OPTIONS
from imatrix.options.engine import EngineOptions
from imatrix.options.engine_values import ALL_LAYERS

# A device file or library that a GPU's driver brings, and the build flag that would use that GPU.
_DRIVERS = (
    ("an NVIDIA GPU", "-DGGML_CUDA=on", "/dev/nvidia0"),
    ("an NVIDIA GPU", "-DGGML_CUDA=on", "/usr/lib/wsl/lib/libcuda.so"),
    ("an NVIDIA GPU", "-DGGML_CUDA=on", "%SystemRoot%/System32/nvcuda.dll"),
    ("an AMD GPU", "-DGGML_HIP=on", "/dev/kfd"),
)
_INPUT = re.compile(r"(per_layer_)?token_embd\.|position_embd\.|token_types\.")
_BLOCK = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True)
class Placement:
    options: EngineOptions  # With nothing left to choose: they place the model the same way again.
    offloading: bool  # Whether a device other than the CPU takes part.
    notes: tuple[str, ...]


def resolve(
    path: str | os.PathLike[str], options: EngineOptions, size: int, *, nextn: bool = False
) -> Placement:
    """Places a model that will run `size` tokens at a time."""
    path = os.fspath(path)
    found = available(options.rpc)
    sharing = devices.chosen(found, options)
    rules = devices.tensor_rules(found, options)
    on_cpu = replace(options, n_gpu_layers=0, device=("none",))
    if not sharing:
        silent = devices.gpus(found) or "none" in options.device or options.n_gpu_layers == 0
        return Placement(on_cpu, False, () if silent else _why_no_gpu(options))

    where = " and ".join(map(str, sharing))
    asked = ALL_LAYERS if options.n_gpu_layers is None else options.n_gpu_layers
    measured = footprint.measure(path, replace(options, n_gpu_layers=asked), size, nextn)
    fitter = Fitter(footprint.tensor_sizes(path), measured, sharing, rules, options)
    # Row and tensor splits cut each weight across the devices, which the Fitter does not model.
    fitting = options.n_gpu_layers is None and options.split_mode in ("none", "layer")
    if fitting:
        # The compute buffers follow the placement: the logits go with the output layer, and weights
        # left on the CPU pass through them. So plan, measure that plan, and repeat until it holds.
        measured_as = replace(options, n_gpu_layers=measured.layers)
        while placed := fitter.best():
            if placed != measured_as:
                measured, measured_as = footprint.measure(path, placed, size, nextn), placed
            if not fitter.reserve(measured):
                break
    else:
        fitter.reserve(measured)
        count = measured.layers if asked == ALL_LAYERS else min(asked, measured.layers)
        placed = fitter.options_for(count, fitter.shares())

    # Even with no layers a device may hold single tensors, or multiply the CPU's weights.
    computing = any(measured.compute.get(device.buffer) for device in sharing)
    if not placed or not (placed.n_gpu_layers or computing):
        note = f"Running on the CPU: too little is free on {where}; see -ub and --fit-target."
        return Placement(on_cpu, False, (note,) if fitting else ())
    layers = placed.n_gpu_layers or 0
    why = ", as many as fit" if fitting and layers < measured.layers else ""
    note = f"Offloading {layers} of {measured.layers} layers to {where}{why}."
    if not layers:
        note += " It still does some of the computing; --device none prevents that."
    return Placement(placed, True, (note,))


class Fitter:
    """Tells what each device would hold if the last n layers were offloaded."""

    def __init__(
        self,
        sizes: dict[str, int],
        measured: Footprint,
        sharing: list[Device],
        rules: list[tuple[str, Device]],
        options: EngineOptions,
    ) -> None:
        self.sharing = sharing
        self.options = options
        blocks = measured.layers - 1
        cache = 0 if options.no_kv_offload else measured.cache // max(blocks, 1)
        self.layer_bytes = [cache] * blocks + [0]
        self.pinned: Counter[str] = Counter()
        if "output.weight" not in sizes:  # A tied head is a second copy of the embeddings.
            self.layer_bytes[-1] += sizes.get("token_embd.weight", 0)
        for name, nbytes in sizes.items():
            owner = next((owner for pattern, owner in rules if re.search(pattern, name)), None)
            if owner:
                self.pinned[owner.name] += nbytes
            elif not _INPUT.match(name):  # The input layer never leaves the CPU.
                block = _BLOCK.search(name)
                self.layer_bytes[min(int(block[1]), blocks) if block else blocks] += nbytes
        self.compute = [0] * len(sharing)

    def reserve(self, measured: Footprint) -> bool:
        """Keeps room for these compute buffers too, and tells whether that takes more."""
        before = self.compute
        self.compute = [
            max(kept, measured.compute.get(device.buffer, 0))
            for kept, device in zip(before, self.sharing, strict=True)
        ]
        return self.compute != before

    def room(self) -> list[int]:
        """Bytes for layers on each device. Negative where not even the graph fits."""
        given = self.options.fit_target  # One value serves all devices; a list may end early.
        filler = given[0] if len(given) == 1 else EngineOptions().fit_target[0]
        targets = [*given, *[filler] * len(self.sharing)]
        return [
            device.free
            - round(targets[index] * MIB)
            - self.compute[index]
            - self.pinned[device.name]
            for index, device in enumerate(self.sharing)
        ]

    def shares(self) -> list[float]:
        given = [*self.options.tensor_split, *[0.0] * len(self.sharing)][: len(self.sharing)]
        if any(given):
            return given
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
        ends = np.cumsum(shares, dtype=np.float32)
        places = np.arange(layers, dtype=np.float32) / np.float32(layers)
        owners = np.searchsorted(ends / ends[-1], places, side="right")
        loads = np.bincount(owners, np.array(self.layer_bytes[-layers:], float), len(shares))
        return bool(np.all(loads <= np.maximum(self.room(), 0)))

    def best(self) -> EngineOptions | None:
        """The options that offload the most layers. None if no device holds even the graph."""
        if max(self.room()) < 0:
            return None
        for layers in range(len(self.layer_bytes), 0, -1):
            own_choice = [] if any(self.options.tensor_split) else [self.packed(layers)]
            for shares in (self.shares(), *own_choice):
                if self.fits(layers, shares):
                    return self.options_for(layers, shares)
        return self.options_for(0, self.shares())

    def options_for(self, layers: int, shares: list[float]) -> EngineOptions:
        by_layer = len(self.sharing) > 1 and self.options.split_mode == "layer"
        split = shares if by_layer else self.options.tensor_split
        return replace(self.options, n_gpu_layers=layers, tensor_split=split)


def _why_no_gpu(options: EngineOptions) -> tuple[str, ...]:
    found = [(gpu, flag) for gpu, flag, sign in _DRIVERS if Path(os.path.expandvars(sign)).exists()]
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        found.append(("an Apple GPU", "-DGGML_METAL=on"))
    if found:
        gpu, flag = found[0]
        return (
            f"Running on the CPU: this machine has {gpu}, but the engine does not see it. If "
            f"it was built without it, build it again: {llama.build.rebuilding(flag)}",
        )
    asked = any(OPTIONS[name].panel == "GPU" for name in options.given())
    return ("Running on the CPU: the engine has no GPU.",) if asked else ()
