"""`imatrix doctor`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import imatrix
from imatrix.cli.common import Json, print_json, say
from imatrix.cli.flags import with_options
from imatrix.errors import EngineError
from imatrix.units import byte_size

if TYPE_CHECKING:
    from imatrix.tools.doctor import Diagnosis


@with_options("doctor")
def doctor(options: dict[str, Any], as_json: Json = False) -> None:
    """Show which llama.cpp is used, and test that imatrix can run on it."""

    found = imatrix.doctor(**options)
    if as_json:
        print_json({"ok": found.ok, **vars(found)})
    else:
        for label, value in _lines(found):
            if value:
                say(f"{label:<13}{value}", indent=13)
        if found.ok:
            say("imatrix can run on this build.")
    if found.error:
        raise EngineError(found.error)


def _lines(found: "Diagnosis") -> Iterator[tuple[str, object]]:
    yield "Package", found.package
    yield "Libraries", found.libraries
    yield "Headers", ", ".join(map(str, found.headers))
    yield "Build", found.build
    results = (f"{name} {'ok' if held else 'FAILED'}" for name, held in found.proofs.items())
    yield "Proofs", ", ".join(results)
    yield "Too old for", ", ".join(found.lacking)
    for device in found.devices:
        free = byte_size(int(device["free_bytes"]))
        yield "Device", f"{device['name']} ({device['description']}, {free} free)"
    yield "Kernel", found.compiler and f"works, compiled by {found.compiler}"
    yield "Kernel", found.kernel_error and f"none, so runs are slower: {found.kernel_error}"
