"""What an imatrix and a quantized model record of their calibration text.

A model has llama-quantize's keys for the names, and one of our own for each name's content.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import TypedDict

from imatrix.formats.model import ModelHeader
from imatrix.formats.names import bare_name
from imatrix.matrix import Imatrix

_PREFIX = "quantize.imatrix."
_DATASET = _PREFIX + "dataset"
_CONTENT = "quantize.source.content"
ENTRIES = _PREFIX + "entries_count"
CHUNKS = _PREFIX + "chunks_count"
REFINED = "quantize.refined.run"  # Our own: tells --resume that an output is finished.
BUILD = "quantize.refined.build"  # Our own too: the llama.cpp on which refining began.
_MAX_BYTES = 127  # The room for a text in llama_model_kv_override.
DIGESTED_CHARACTERS = 65536
_DIGEST_VERSION = "1:"
#: What is recorded in place of a name that must not be published.
PRIVATE_DATASET = "a private dataset"
PRIVATE_FOLDER = "a folder"
# Names that say nothing of a text: ours for what has none, and the Hub's for any dataset's parts.
_NAMELESS = re.compile(
    rf"stdin|texts|{PRIVATE_DATASET}|{PRIVATE_FOLDER}|\w+-\d{{5}}-of-\d{{5}}\b.*"
)


class SourceRecord(TypedDict):
    """One source of text, as the metadata's "sources" list it."""

    name: str
    #: The `digest` of each of its first files. Empty if it could be read only once.
    content: list[str]


def digest(pieces: Iterable[str]) -> str:
    """Of the start of a text, where every run begins. It is the same however the text is saved."""
    text = ""
    for piece in pieces:
        text += piece
        if len(text) >= DIGESTED_CHARACTERS:
            break
    data = text[:DIGESTED_CHARACTERS].encode(errors="replace")
    return _DIGEST_VERSION + hashlib.sha256(data).hexdigest()[:16]


def joined(*lists: Iterable[SourceRecord]) -> list[SourceRecord]:
    """The sources of several imatrices, each once."""
    return list({(r["name"], *r["content"]): r for records in lists for r in records}.values())


def keys(matrix: Imatrix, imatrix_name: str | None) -> dict[str, bytes | int]:
    found: dict[str, bytes | int] = {}
    if imatrix_name:
        found[_PREFIX + "file"] = _bare(imatrix_name).encode()
    sources: list[SourceRecord] = matrix.metadata.get("sources", [])
    # llama-quantize records only the first.
    for index, name in enumerate(map(_bare, matrix.datasets)):
        suffix = f".{index}" if index else ""
        found[_DATASET + suffix] = name.encode()
        content = [each for s in sources if _bare(s["name"]) == name for each in s["content"]]
        if content:
            found[_CONTENT + suffix] = " ".join(dict.fromkeys(content)).encode(errors="replace")
    found[ENTRIES] = len(matrix)
    if matrix.chunk_count:
        found[CHUNKS] = matrix.chunk_count
    return found


def calibrated_on(
    model: ModelHeader, names: Iterable[str], sources: Iterable[SourceRecord] = ()
) -> list[str]:
    """The names of the texts that `model` records as its calibration text.

    `sources` go by their content. A name decides only where one side has no content to go by.
    """
    sources = list(sources)
    contents: set[str] = set()
    named: set[str] = set()
    for key, value in model.metadata.items():
        if key.startswith(_DATASET):
            recorded = str(model.metadata.get(key.replace(_DATASET, _CONTENT), "")).split()
            digests = [each for each in recorded if each.startswith(_DIGEST_VERSION)]
            contents.update(digests)
            if not (digests and sources):  # A .dat file joins several names with commas.
                named.update(map(_bare, (str(value), *str(value).split(", "))))
    found = [source["name"] for source in sources if contents.intersection(source["content"])]
    found += [
        name for name in names if _bare(name) in named and not _NAMELESS.fullmatch(_bare(name))
    ]
    return list(dict.fromkeys(found))


def _bare(name: str) -> str:
    """As a model's header holds it: without folders, and cut at a whole character."""
    return bare_name(name).encode()[:_MAX_BYTES].decode(errors="ignore")
