"""The engine's options, declared once for all commands that run a model."""

from typing import Annotated

import typer

from imatrix.cli.common import printable
from imatrix.cli.groups import Group, panel


def _list_devices(context: typer.Context, wanted: bool | None) -> None:
    if not wanted:
        return
    from imatrix.engine.options import EngineOptions
    from imatrix.engine.process import Remote

    options = EngineOptions(rpc=context.params.get("rpc") or ())
    with Remote("imatrix.engine.model.devices:Listing", options) as listing:
        for line in listing.call("lines"):
            typer.echo(printable(line))
    raise typer.Exit


_GPU = panel(
    "GPU",
    ("--n-gpu-layers -ngl N", str, "Layers to offload, or all. Default: auto, as many as fit."),
    ("--cpu-moe -cmoe", bool, "Keep all experts' weights in the CPU's memory."),
    ("--n-cpu-moe -ncmoe N", int, "Keep the experts of the first N layers there."),
    ("--n-cpu-ffn -ncffn N", int, "Keep the dense feed-forward weights of N layers there."),
    ("--override-tensor -ot RULE", list[str], "PATTERN=BUFFER: where matching tensors go."),
    ("--device -dev NAMES", str, "Devices to use, such as CUDA0,CUDA1, or none."),
    ("--split-mode -sm MODE", str, "How devices share: layer (default), none, row or tensor."),
    ("--tensor-split -ts SHARES", str, "Each device's share of the model, such as 3,1."),
    ("--main-gpu -mg N", int, "The one device of split mode none, from 0."),
    ("--fit-target -fitt MIB", str, "Memory that auto leaves free on each device. Default: 1024."),
    ("--no-op-offload", bool, "Multiply the CPU's weights on the CPU, even with a GPU."),
    ("--no-kv-offload -nkvo", bool, "Keep the attention cache in the CPU's memory."),
    ("--no-host", bool, "Keep no weights in a GPU's pinned host memory."),
)

_RUNNING = panel(
    "Engine",
    ("--flash-attn -fa MODE", str, "Flash attention: auto (default), on or off."),
    ("--ubatch-size -ub N", int, "Tokens computed at a time. Default: a whole chunk."),
    ("--batch-size -b N", int, "An upper limit on --ubatch-size."),
    ("--cache-type-k -ctk TYPE", str, "Type of the cached keys. Default: f16."),
    ("--cache-type-v -ctv TYPE", str, "Type of the cached values. Default: f16."),
    ("--override-kv RULE", list[str], "KEY=TYPE:VALUE, in place of the model's own value."),
    ("--load-mode -lm MODE", str, "auto (a memory map), none, mmap, mlock, mmap+mlock or dio."),
    ("--lazy-mode -lzm MODE", str, "Read huge embeddings on demand: auto (default), on or off."),
    ("--numa MODE", str, "NUMA strategy: distribute, isolate or numactl."),
    ("--check-tensors", bool, "Refuse a model whose weights hold invalid values."),
)

_POSITIONS = panel(
    "Positions (default: as the model says)",
    ("--rope-scaling MODE", str, "none, linear or yarn."),
    ("--rope-freq-base X", float, "RoPE's base frequency."),
    ("--rope-freq-scale X", float, "RoPE's frequency factor: the context grows by 1/X."),
    ("--yarn-orig-ctx N", int, "YaRN's original context size."),
    ("--yarn-ext-factor X", float, "YaRN's share of extrapolation."),
    ("--yarn-attn-factor X", float, "YaRN's factor on attention."),
    ("--yarn-beta-fast X", float, "YaRN's low correction dimension."),
    ("--yarn-beta-slow X", float, "YaRN's high correction dimension."),
)

# Eager options are read first, in the order given, so --list-devices needs no model.
_RPC = typer.Option(
    "--rpc",
    metavar="SERVER",
    help="HOST:PORT of a llama.cpp RPC server to use as a device.",
    is_eager=True,
    show_default=False,
    rich_help_panel="GPU",
)
_LIST = typer.Option(
    "--list-devices",
    help="Show the devices that the engine sees, with those of an earlier --rpc, and exit.",
    callback=_list_devices,
    is_eager=True,
    show_default=False,
    rich_help_panel="GPU",
)

ENGINE: Group = {
    **_GPU,
    "rpc": Annotated[list[str] | None, _RPC],
    "list_devices": Annotated[bool | None, _LIST],
    **_RUNNING,
    **_POSITIONS,
}
