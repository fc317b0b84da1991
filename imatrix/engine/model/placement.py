"""Decides which layers go to which device, before the model loads."""

import itertools
import os
import platform
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from imatrix.engine.abi.devices import Device, available
from imatrix.engine.abi.library import llama
from imatrix.engine.model import devices, footprint
from imatrix.engine.model.fitter import Fitter
from imatrix.engine.model.footprint import Demand
from imatrix.engine.placed import Card, Placement, Windows
from imatrix.options.engine import EngineOptions
from imatrix.options.engine_values import ALL_LAYERS

# A device file or library that a GPU's driver brings, and the build flag that would use that GPU.
_DRIVERS = (
    ("an NVIDIA GPU", "-DGGML_CUDA=on", "/dev/nvidia0"),
    ("an NVIDIA GPU", "-DGGML_CUDA=on", "/usr/lib/wsl/lib/libcuda.so"),
    ("an NVIDIA GPU", "-DGGML_CUDA=on", "%SystemRoot%/System32/nvcuda.dll"),
    ("an AMD GPU", "-DGGML_HIP=on", "/dev/kfd"),
)

# Tokens in a batch. Weights in host memory cross the bus once a batch, and without any, the calls
# to our hook still cost the same for each batch.
_ACROSS_THE_BUS = 4096
_ON_THE_CARD = 2048
_MOST_CHUNKS = 8


def resolve(
    path: str | os.PathLike[str], options: EngineOptions, demand: Demand, draft: str | None = None
) -> Placement:
    path = os.fspath(path)
    found = available(options.rpc)
    sharing = devices.chosen(found, options)
    rules = devices.tensor_rules(found, options)
    if not sharing:
        silent = "none" in options.device or options.n_gpu_layers == 0 or devices.gpus(found)
        return Placement(options.on_cpu(), notes=() if silent else _why_no_gpu(options))
    devices.refuse_split_mode(sharing, options, demand.summing)
    placer = _Placer(path, draft, found, sharing, rules, demand)
    narrow = placer.place(options)
    if options.ubatch_size or not (demand.summing and narrow.offloading):
        return narrow
    tokens = _ACROSS_THE_BUS if narrow.host_bytes else _ON_THE_CARD
    tokens = min(tokens, options.batch_size or tokens)
    # A power of two, so that tasks are whole batches.
    most = min(tokens // demand.size, _MOST_CHUNKS, demand.chunks or _MOST_CHUNKS)
    for chunks in (count for count in (8, 4, 2) if count <= most):
        wide = placer.place(replace(options, ubatch_size=chunks * demand.size))
        if placer.sequences == 1:
            break
        # Not at the price of a layer, nor of a model that was wholly on the device.
        same = wide.options.n_gpu_layers == narrow.options.n_gpu_layers
        if wide.offloading and placer.fits and same and (narrow.host_bytes or not wide.host_bytes):
            return replace(wide, windows=narrow.windows)
    return narrow


@dataclass
class _Placer:
    path: str
    draft: str | None
    found: list[Device]
    sharing: list[Device]
    rules: list[tuple[str, Device]]
    demand: Demand
    # Of the last placement.
    sequences: int = 1
    fits: bool = True

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return footprint.tensor_sizes(self.path)

    @cached_property
    def _draft_bytes(self) -> int:
        return sum(footprint.tensor_sizes(self.draft).values()) if self.draft else 0

    def place(self, options: EngineOptions) -> Placement:
        where = " and ".join(map(str, self.sharing))  # Before planning takes any memory.
        asked = ALL_LAYERS if options.n_gpu_layers is None else options.n_gpu_layers
        measured = footprint.measure(self.path, replace(options, n_gpu_layers=asked), self.demand)
        total = measured.layers
        summing = self.demand.summing
        # A draft goes where the output layer goes, and its context has logits as the model's has.
        draft_graph = max(measured.compute.values(), default=0) if self.draft else 0
        sizes = self._sizes | {"draft": self._draft_bytes + draft_graph}
        fitter = Fitter(sizes, measured, self.sharing, self.rules, options, summing)
        fitter.reserve(measured)
        cards = self._cards(fitter, measured.cache + draft_graph)
        # Row and tensor splits cut each weight across the devices, which the Fitter does not model.
        fitting = options.n_gpu_layers is None and options.split_mode in ("none", "layer")
        if fitting:
            # The compute buffers follow the placement: any logits go with the output layer, and
            # the CPU's weights pass through them. So plan, measure, and repeat until it holds.
            measured_as = replace(options, n_gpu_layers=total)
            fitter.compute = [0] * len(self.sharing)
            while placed := fitter.best():
                if placed != measured_as:
                    measured = footprint.measure(self.path, placed, self.demand)
                    measured_as = placed
                if not fitter.reserve(measured):
                    break
        else:
            count = total if asked == ALL_LAYERS else min(asked, total)
            placed = fitter.options_for(count, fitter.shares())
        layers = (placed and placed.n_gpu_layers) or 0
        self.sequences = measured.sequences
        self.fits = fitting or fitter.fits(layers, fitter.shares())

        allowed = fitting and not options.tensor_rules()
        preferred = allowed and summing and layers < total
        unified = self.sharing[0].unified
        windows = (
            Windows(_for_windows(options), cards, unified, allowed, preferred) if asked else None
        )
        # Even with no layers a device may hold single tensors, or multiply the CPU's weights.
        computing = any(measured.compute.get(device.buffer) for device in self.sharing)
        if not placed or not (layers or computing):
            note = f"Running on the CPU: too little is free on {where}; see -ub and --fit-target."
            return Placement(options.on_cpu(), notes=(note,) if fitting else (), windows=windows)
        why = ", as many as fit" if fitting and layers < total else ""
        note = f"Offloading {layers} of {total} layers to {where}{why}."
        if placed.n_cpu_moe > options.n_cpu_moe:
            note += f" The experts of the first {placed.n_cpu_moe} stay in the CPU's memory."
        if not layers:
            note += " It still does some of the computing; --device none prevents that."
        on_host = fitter.left_on_host(layers)
        # With the tables, which an integrated GPU has llama.cpp read whole.
        moved = sum(self._sizes.values()) + self._draft_bytes - on_host
        if summing:  # Its intermediate results, which are about as large as the graph's.
            moved += sum(fitter.compute) // 2
        taken = devices.taken_from_host(self.found, self.sharing, moved)
        return Placement(placed, True, (note,), on_host, windows, unified_bytes=taken)

    def _cards(self, fitter: Fitter, beside: int) -> tuple[Card, ...]:
        """With the room that each would have if it ran the whole graph, and held `beside` too."""
        rooms = dict(zip(self.sharing, fitter.room_alone(), strict=True))
        wanted = self.sharing
        if any(fitter.options.tensor_split):
            wanted = list(itertools.compress(self.sharing, fitter.shares())) or wanted
        cards = [Card(d.name, rooms[d] - beside, str(d)) for d in devices.alike(wanted)]
        return tuple(sorted(cards, key=lambda card: -card.room))


def _for_windows(options: EngineOptions) -> EngineOptions:
    """The layers belong to a worker's device, and `Residence` brings their weights there."""
    return replace(
        options,
        n_gpu_layers=ALL_LAYERS,
        split_mode="layer",
        override_tensor=(".*=CPU",),
        no_op_offload=True,
        tensor_split=(),
        load_mode="mmap",  # With auto, an integrated GPU has llama.cpp read the whole model.
    )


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
    asked = any(options.declarations()[name].panel == "GPU" for name in options.given())
    return ("Running on the CPU: the engine has no GPU.",) if asked else ()
