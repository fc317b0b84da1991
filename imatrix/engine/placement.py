"""Decides which layers go to which device, before the model loads."""

import os
import platform
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from imatrix.engine import devices, footprint
from imatrix.engine.devices import Device
from imatrix.engine.footprint import MIB, Footprint
from imatrix.engine.options import ALL_LAYERS, EngineOptions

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
    available = devices.available(options)
    sharing = devices.chosen(available, options)
    rules = devices.tensor_rules(available, options)
    on_cpu = replace(options, n_gpu_layers=0, device=("none",))
    if not sharing:
        silent = devices.gpus(available) or "none" in options.device or options.n_gpu_layers == 0
        return Placement(on_cpu, False, () if silent else _why_no_gpu(options))
    pinned = devices.besides_cpu([owner for _, owner in rules])
    if options.n_gpu_layers == 0 and not (options.op_offload or pinned):
        return Placement(on_cpu, False, ())

    asked = ALL_LAYERS if options.n_gpu_layers is None else options.n_gpu_layers
    first = footprint.measure(path, replace(options, n_gpu_layers=asked), size, nextn)
    fitter = Fitter(footprint.tensor_sizes(path), first, sharing, rules, options)
    # Row and tensor splits cut each weight across the devices, which the Fitter does not model.
    fitting = options.n_gpu_layers is None and options.split_mode in ("none", "layer")
    if fitting:
        layers = fitter.most_layers()
        if layers is not None and layers < first.layers:
            # Weights left on the CPU pass through a device's compute buffer, which then grows.
            fitter.reserve(footprint.measure(path, fitter.options_for(layers), size, nextn))
            layers = fitter.most_layers()
        if layers is None or not (layers or options.op_offload or pinned):
            free = ", ".join(f"{device.name} has {_gib(device.free)}" for device in sharing)
            note = f"Running on the CPU: too little memory is free ({free}); see --fit-target."
            return Placement(on_cpu, False, (note,))
    else:
        layers = first.layers if asked == ALL_LAYERS else min(asked, first.layers)

    where = " and ".join(f"{d.name} ({d.description}, {_gib(d.free)} free)" for d in sharing)
    why = ", as many as fit" if fitting and layers < first.layers else ""
    note = f"Offloading {layers} of {first.layers} layers to {where}{why}."
    if not layers and options.op_offload:
        note += " It may still multiply the CPU's weights; --device none prevents that."
    return Placement(fitter.options_for(layers), True, (note,))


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
        cache = measured.cache // max(blocks, 1) if options.kv_offload else 0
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
        self.reserve(measured)

    def reserve(self, measured: Footprint) -> None:
        """Keeps room for these compute buffers too."""
        for index, device in enumerate(self.sharing):
            self.compute[index] = max(self.compute[index], measured.compute.get(device.buffer, 0))

    def room(self) -> list[int]:
        """Bytes for layers on each device. Negative where not even the graph fits."""
        targets = self.options.fit_target
        return [
            device.free
            - round(targets[min(index, len(targets) - 1)] * MIB)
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

    def loads(self, layers: int) -> list[int]:
        """Bytes of layers on each device, divided as llama.cpp does it, in single precision."""
        ends = np.cumsum(self.shares(), dtype=np.float32)
        places = np.arange(layers, dtype=np.float32) / np.float32(max(layers, 1))
        owners = np.searchsorted(ends / ends[-1], places, side="right")
        offloaded = self.layer_bytes[len(self.layer_bytes) - layers :]
        totals = np.bincount(owners, np.array(offloaded, float), len(self.sharing))
        return [int(total) for total in totals]

    def most_layers(self) -> int | None:
        """None if no device has room even for the graph."""
        rooms = self.room()
        if max(rooms) < 0:
            return None
        return next(
            layers
            for layers in range(len(self.layer_bytes), -1, -1)
            if all(
                load <= max(room, 0) for load, room in zip(self.loads(layers), rooms, strict=True)
            )
        )

    def options_for(self, layers: int) -> EngineOptions:
        by_layer = len(self.sharing) > 1 and self.options.split_mode == "layer"
        shares = self.shares() if by_layer else self.options.tensor_split
        return replace(self.options, n_gpu_layers=layers, tensor_split=shares)


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB"


def _why_no_gpu(options: EngineOptions) -> tuple[str, ...]:
    found = [(gpu, flag) for gpu, flag, sign in _DRIVERS if Path(os.path.expandvars(sign)).exists()]
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        found.append(("an Apple GPU", "-DGGML_METAL=on"))
    if found:
        gpu, flag = found[0]
        return (
            f"Running on the CPU: this machine has {gpu}, but the engine does not see it. If "
            f"llama-cpp-python was built without it, reinstall that with CMAKE_ARGS={flag}.",
        )
    return ("Running on the CPU: the engine has no GPU.",) if options.n_gpu_layers else ()
