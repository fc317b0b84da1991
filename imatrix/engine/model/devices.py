"""Which of the engine's devices a model will use."""

from imatrix.engine.abi.devices import CPU, GPU, INTEGRATED, Device
from imatrix.errors import OptionError
from imatrix.options.engine import EngineOptions


def besides_cpu(devices: list[Device]) -> list[Device]:
    return [device for device in devices if device.kind != CPU]


def gpus(devices: list[Device]) -> list[Device]:
    """What llama.cpp uses, in its order: remote devices, then cards or else integrated GPUs."""
    remote = [device for device in devices if device.backend == "RPC"]
    cards: dict[str, Device] = {}
    for device in devices:
        if device.kind == GPU and device not in remote:
            cards.setdefault(device.identity or device.name, device)
    integrated = [device for device in devices if device.kind == INTEGRATED]
    integrated = [device for device in integrated if device.backend == integrated[0].backend]
    return remote + (list(cards.values()) or integrated)


def chosen(devices: list[Device], options: EngineOptions) -> list[Device]:
    """Those of `devices` that share the model's layers, in the order of --tensor-split."""
    if "none" in options.device:
        return []
    named = {device.name: device for device in besides_cpu(devices)}
    for name in options.device:
        if name not in named:
            raise OptionError(
                f"--device: there is no device {name}; choose from {', '.join([*named, 'none'])}."
            )
    sharing = [named[name] for name in dict.fromkeys(options.device)] or gpus(devices)
    if options.split_mode != "none" or not sharing:
        return sharing
    if options.main_gpu >= len(sharing):
        raise OptionError(f"--main-gpu counts from 0 to {len(sharing) - 1} with these devices.")
    return [sharing[options.main_gpu]] if options.main_gpu >= 0 else []


def alike(sharing: list[Device]) -> list[Device]:
    """The first device and the others of its make, which round as it does.

    An RPC server serves one process at a time, so its devices cannot have a worker each.
    """
    first = sharing[0]
    if first.backend == "RPC":
        return [first]
    return [d for d in sharing if (d.backend, d.description) == (first.backend, first.description)]


def taken_from_host(devices: list[Device], sharing: list[Device], nbytes: int) -> int:
    """How much of the host's memory it takes to put so many bytes on the `sharing` devices."""
    unified = [device.total for device in sharing if device.unified]
    if not unified:
        return 0
    # The firmware may have set memory aside for the GPU, which the system does not count.
    host = max(device.total for device in devices if device.kind == CPU)
    return max(0, nbytes - max(0, max(unified) - host))


def tensor_rules(devices: list[Device], options: EngineOptions) -> list[tuple[str, Device]]:
    """The options' rules, each with the device that owns its buffer."""
    cpu = [device for device in devices if device.kind == CPU]
    rules = options.tensor_rules()
    # Asking a GPU for its buffer opens it.
    owners = {d.buffer: d for d in (cpu if all(to == "CPU" for _, to in rules) else devices)}
    for _, buffer in rules:
        if buffer not in owners:
            raise OptionError(
                f"--override-tensor: there is no buffer {buffer}; choose from {', '.join(owners)}."
            )
    return [(pattern, owners[buffer]) for pattern, buffer in rules]


def refuse_split_mode(sharing: list[Device], options: EngineOptions, hooked: bool) -> None:
    if options.split_mode == "tensor" and hooked:
        # The engine raises no error, but a graph that stops at nodes then computes nonsense.
        raise OptionError("Activations cannot be read with --split-mode tensor; use layer.")
    for device in sharing:
        if options.split_mode == "row" and not device.splits_rows:
            raise OptionError(
                f"--split-mode row cannot work, since this build's {device.backend} backend does "
                "not cut weights by rows; use layer."
            )
