"""Turns the headers of older checkpoints into today's. Their arrays and files stay as they are."""

import json
from pathlib import Path
from typing import Any

REFINING_1 = "refining.json"
EARLIER_1 = "earlier.gguf"

_NO_SUMS = {part: {"chunks": 0, "entries": []} for part in ("matrix", "even", "odd")}


def upgraded(header: dict[str, Any]) -> dict[str, Any]:
    """Version 1 of state.npz was collecting's alone."""
    if header["version"] != 1:
        return header
    files = {"earlier": EARLIER_1} if header["earlier"] else {}
    sizes = dict.fromkeys(files.values())  # That one was not recorded.
    if pending := header["pending"]:
        pending["stats"] = pending.pop("tally")
        sizes[pending["carry"]] = header["carry_bytes"]
    changes = {"version": 2, "total": header["tally"], "files": files, "notes": {}, "sizes": sizes}
    return header | changes


def from_refining_1(folder: Path) -> dict[str, Any]:
    old = json.loads((folder / REFINING_1).read_bytes())
    if old["version"] != 1:
        raise ValueError(f"{REFINING_1} has the version {old['version']!r}")
    identity = old["identity"]
    left_out = [(int(number), name) for number, name in old["left_out"].items()]
    pending = {
        "chunks": 0,
        "digest": identity.pop("tokenized text", ""),
        "graph": identity.pop("engine", ""),
        "cut": old["cut"],
        "carry": old["carry"],
        "stats": _NO_SUMS | {"left_out": left_out},
    }
    files = {f"part {index}": name for index, name in enumerate(old["parts"])}
    files |= {f"inputs of {weight}": name for weight, name in old["waiting"].items()}
    return {
        "version": 2,
        "identity": identity,
        "settings": {"offload": {"n_gpu_layers": 0}},  # It ran on the CPU alone.
        "total": _NO_SUMS | {"left_out": []},
        "pending": pending,
        "files": files,
        "notes": {"outcomes": {name: dict(kept) for name, kept in old["outcomes"].items()}},
        "sizes": old["sizes"],
    }
