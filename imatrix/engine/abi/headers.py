"""What a build's own headers declare, as plain data. No compiler is needed, and nothing is loaded.

A type is written as the name of a ctypes type, or as one of these lists:
`["array", type, length]`, `["function", result, parameters]`, `["named", name]` for a structure,
and `["struct" or "union", [[field, type], ...]]`.
"""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from imatrix.builds import Build
from imatrix.store import cache

_PARSER = Path(__file__).with_name("parsing.py")
_FIRST = {"llama": "llama.h", "mtmd": "mtmd-helper.h"}  # Each includes all that its library has.


class Declarations(NamedTuple):
    constants: dict[str, int]  # Enumerators, and macros that are plain numbers.
    types: dict[str, Any]  # Structures, and the types of callbacks.
    functions: dict[str, Any]


def read(build: Build, library: str = "llama") -> Declarations:
    """Parsed once for each set of headers, since that takes half a second."""
    texts = {
        path.name: path.read_text(encoding="utf-8", errors="replace")
        for folder in build.headers_of(library)
        for pattern in ("llama*.h", "gg*.h", f"{library}*.h")
        for path in sorted(folder.glob(pattern))
    }
    digest = hashlib.sha256("".join([library, *texts.values()]).encode() + _PARSER.read_bytes())
    path = cache.entry("headers", digest.hexdigest())
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Declarations(**json.loads(path.read_bytes()))

    from imatrix.engine.abi import parsing  # Its libraries are slow to import.

    try:
        declared = Declarations(*parsing.parse(texts, _FIRST[library]))
    except LookupError as missing:
        raise build.unusable(
            f"lacks the header {missing}", f"put that release's own in {build.headers[-1]}"
        ) from None
    except SyntaxError as error:
        raise build.unusable(
            f"has headers that cannot be read ({error})", "restore them, upgrade imatrix"
        ) from None
    with contextlib.suppress(OSError), cache.filling(path) as file:
        file.write_text(json.dumps(declared._asdict()))
    return declared
