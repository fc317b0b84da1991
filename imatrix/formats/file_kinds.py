"""The kinds of files that imatrix writes, each told by its content."""

import codecs
import re
from pathlib import Path

from imatrix.errors import FormatError
from imatrix.formats import header
from imatrix.formats.binary import opened
from imatrix.store.outputs import Kind

_OPENING_BYTES = 4096
_BOM = rb"(\xef\xbb\xbf)?"
# A count of entries, a name's length, and the start of that name.
_DAT = re.compile(rb"..\0\0.[\0-\4]\0\0[^\0]", re.DOTALL)


def _opening(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_OPENING_BYTES)


def _opening_with(name: str, pattern: bytes) -> Kind:
    return Kind(name, lambda path: bool(re.match(_BOM + pattern, _opening(path), re.DOTALL)))


def _gguf_type(path: Path) -> object:
    """None for another format, and for a file whose header cannot be read."""
    try:
        with opened(path, FormatError) as source:
            if source.data[: len(header.MAGIC)] != header.MAGIC:
                return None
            values = header.read_keys(source).values
    except FormatError:
        return None
    if "imatrix.chunk_count" in values:
        return "imatrix"
    if values.get("general.architecture") == "clip":
        return "mmproj"
    return values.get("general.type", "model")


def _is_imatrix(path: Path) -> bool:
    return bool(_DAT.match(_opening(path))) or _gguf_type(path) == "imatrix"


def _is_plain_text(path: Path) -> bool:
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(_opening(path))
    except UnicodeDecodeError:
        return False
    records = re.match(r'\s*(\[\s*)?\{\s*"', text) and path.suffix.startswith(".json")
    return "\0" not in text and not records and not any(kind.recognizes(path) for kind in _TEXTS)


IMATRIX = Kind("an imatrix", _is_imatrix)
MODEL = Kind("a model", lambda path: _gguf_type(path) == "model")
PROJECTOR = Kind("a projector", lambda path: _gguf_type(path) == "mmproj")
SAVED_BASE = _opening_with("a saved base", rb"IMXEVAL\0")
SENSITIVITIES = _opening_with("a file of sensitivities", rb'\s*\{\s*"format": "imatrix sens')
RECIPE = _opening_with("a recipe", rb"\^\S+\$=\w+\s")
PAGE = _opening_with("a page of ours", rb"<!doctype html>.*default-src 'none'; script-src")
CHART = _opening_with("an SVG chart", rb"<svg ")
MARKDOWN = _opening_with("a table of ours", rb"\| Model \| Size \|")
CSV = _opening_with("a table of ours", rb"model,role,source,")
TEXT = Kind("plain text", _is_plain_text)

_TEXTS = (SENSITIVITIES, RECIPE, PAGE, CHART, MARKDOWN, CSV)
