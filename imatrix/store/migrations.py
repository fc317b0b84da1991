"""What earlier releases stored, in today's terms. Nothing outside this door knows of them."""

import dataclasses
import hashlib
import json
import re
import tokenize
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from imatrix.store import digests, documents
from imatrix.store.documents import Damaged
from imatrix.store.keys import Key, as_flags
from imatrix.store.workdir import MANIFEST, Checksums, Record

if TYPE_CHECKING:
    from imatrix.formats.model import ModelHeader

RUN = "run"  # The name of a checkpoint's one record.

_STATE = "state.npz"
_REFINING_STATE = "refining.json"
_LISTABLE = re.compile(r"(carry|earlier|inputs|part)-[0-9a-f]+|earlier\.gguf")
_NO_SUMS = {part: {"chunks": 0, "entries": []} for part in ("matrix", "even", "odd")}
_OF_THE_TEXT = (
    "text", "piped text", "edition", "chunks", "until_converged", "parse_special", "field",
    "encoding", "column", "weight", "shuffle", "max_faulty", "chat_template_file",
)  # fmt: skip
# Those releases recorded these options even where they were not given.
_UNSET = {
    "chunks": None, "until_converged": None, "shard": None, "nextn": False, "ppl": False,
    "parse_special": False, "field": None, "encoding": None,
}  # fmt: skip
UNSET_IN_RECIPES = {
    "pure": False, "tensor_type": None, "output_tensor_type": None, "token_embedding_type": None,
    "leave_output_tensor": False, "allow_requantize": False, "keep_split": False,
}  # fmt: skip
_NO_FILES = hashlib.sha256().hexdigest()[:32]
# The built-in corpus before and after it gained its reasoning traces.
_SAME_CORPUS = {"4a6cd22a46a6bfb61a6d4f12ce28c4c4": "73898f8a67f799c9e4b5fe985dd8d59a"}


def is_model(recorded: object, model: "ModelHeader") -> bool:
    """Whether a stored fingerprint is this model's. Earlier ones covered only samples of it."""
    return recorded == model.fingerprint or recorded in _sampled_fingerprints(model)


def is_run(recorded: object, key: Key, models: Sequence["ModelHeader"]) -> bool:
    """Whether an output's mark is of a run with this key, though perhaps on another text."""
    if recorded == key.without_text().digest():
        return True
    if key.method not in ("collect 1", "refine 1"):
        return False
    unset = UNSET_IN_RECIPES if key.method == "refine 1" else {"process_output": False}
    facts: dict[str, Any] = {"--in-file": [], "options": _UNSET | unset}
    for name, value in {**key.options, **key.text}.items():
        if name.startswith("--"):
            facts["options"][name[2:].replace("-", "_")] = value
        elif name == "imatrix to add to":
            facts["--in-file"] = value
        elif name in ("text", "text's name"):
            facts[name] = value
    for prints in zip(*map(_sampled_fingerprints, models), strict=True):
        facts["model"] = prints[0]
        facts["draft model"] = prints[1] if models[1:] else None
        if recorded in (_digest(facts, _OF_THE_TEXT), _digest(facts, ())):
            return True
    return False


def has_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / _STATE).is_file()


def checkpoint(folder: Path, key: Key, models: Sequence["ModelHeader"]) -> dict[str, Record] | None:
    """A checkpoint of version 1 or 2, for a run with this key. Its files stay as they are."""
    if (folder / MANIFEST).exists():
        return None
    if (folder / _STATE).exists():
        header = _header(folder)
    elif (folder / _REFINING_STATE).exists():
        header = _refining_header(folder)
    else:
        return None
    if not all(map(_LISTABLE.fullmatch, header["sizes"])):
        raise Damaged("it lists a file that is not its own")
    identity = header["identity"]
    saved = _key(identity, key, models)
    facts = {part: header[part] for part in ("settings", "total", "pending", "files", "notes")}
    if saved.options.get("--shard"):
        ignored = "shard", "matmul", "ppl", "edition", "max_faulty"
        facts["notes"]["shards"] = _digest(identity, ignored)
    if "edition" not in identity:
        saved = _from_first_edition(facts, saved, key)
    sizes = dict(header["sizes"])
    for state in (_STATE, _REFINING_STATE):
        if (folder / state).exists():
            sizes[state] = None
    facts["sums"] = _STATE if _STATE in sizes else None
    files = {name: unchecked(folder / name, size) for name, size in sizes.items()}
    return {RUN: Record(saved, facts, files)}


def sensitivities(
    document: Mapping[str, Any], key: Key, datasets: list[str], model: "ModelHeader"
) -> dict[str, Any] | None:
    """Version 1 had no key, so it is taken for this run's in all that it does not record."""
    if (document.get("format"), document.get("version")) != ("imatrix sensitivities", 1):
        return None
    saved = dataclasses.asdict(key)
    saved["method"] = "measure 1"
    saved["options"]["--ctx-size"] = document["chunk_size"]
    saved["text"]["--chunks"] = document["chunks"]
    if document["datasets"] != datasets:
        saved["text"]["text"] = document["datasets"]
    if not is_model(document["model"]["fingerprint"], model):
        saved["model"] = ""
    return {**document, "key": saved}


def unchecked(path: Path, size: int | None = None) -> Checksums:
    """For a file that was stored without checksums."""
    return Checksums(path.stat().st_size if size is None else size, [])


def _header(folder: Path) -> dict[str, Any]:
    try:
        with (folder / _STATE).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            header: dict[str, Any] = json.loads(arrays["header"].tobytes())
    except (EOFError, RuntimeError, zipfile.BadZipFile, tokenize.TokenError) as error:
        raise Damaged(error) from None
    if header["version"] == 2:
        return header
    if header["version"] != 1:
        raise Damaged(f"{_STATE} has the version {header['version']!r:.20}")
    files = {"earlier": "earlier.gguf"} if header["earlier"] else {}
    sizes = dict.fromkeys(files.values())
    if pending := header["pending"]:
        pending["stats"] = pending.pop("tally")
        sizes[pending["carry"]] = header["carry_bytes"]
    return header | {"total": header["tally"], "files": files, "notes": {}, "sizes": sizes}


def _refining_header(folder: Path) -> dict[str, Any]:
    old = documents.parse(folder / _REFINING_STATE)
    if old["version"] != 1:
        raise Damaged(f"{_REFINING_STATE} has the version {old['version']!r:.20}")
    identity = dict(old["identity"])
    left_out = [(int(number), name) for number, name in old["left_out"].items()]
    pending = {
        "chunks": 0,
        "digest": identity.pop("tokenized text", ""),
        "graph": identity.pop("engine", ""),
        "stats": _NO_SUMS | {"left_out": left_out},
    }
    return {
        "identity": identity,
        "settings": {},
        "total": _NO_SUMS | {"left_out": []},
        "pending": pending,
        "files": {f"part {index}": name for index, name in enumerate(old["parts"])},
        "notes": {"outcomes": {name: dict(kept) for name, kept in old["outcomes"].items()}},
        "sizes": old["sizes"],
    }


def _key(identity: Mapping[str, Any], key: Key, models: Sequence["ModelHeader"]) -> Key:
    facts = {name: value for name, value in identity.items() if name not in ("model", "options")}
    facts["imatrix to add to"] = facts.pop("--in-file", None)
    if models[1:] and is_model(facts.get("draft model"), models[1]):
        facts["draft model"] = models[1].fingerprint
    options: dict[str, Any] = {}
    text: dict[str, Any] = {}
    for name, value in facts.items():
        (text if name in _OF_THE_TEXT else options)[name] = value
    for name, value in identity["options"].items():
        (text if name in _OF_THE_TEXT else options).update(as_flags({name: value}))
    method = "collect 1"
    if "--type" in options:
        method = "refine 1"
    elif "list of types" in options:
        method = "measure 1"
        options |= {"--process-output": None, "--ppl": None}  # They follow from the method.
    same = bool(models) and is_model(identity["model"], models[0])
    return Key(method, key.model if same else identity["model"], options, text)


def _from_first_edition(facts: dict[str, Any], saved: Key, key: Key) -> Key:
    """The first release cut some texts into other tokens, and refined by another method.

    Its sums and its encoded tensors are kept, and the rest is done today's way.
    """
    text = saved.text.get("text", "")
    today = {"text": _SAME_CORPUS.get(text, text), "edition": key.text.get("edition")}
    saved = dataclasses.replace(saved, text={**saved.text, **today})
    # Where the files vouch for the text, any tokens will do.
    vouched = saved.text == key.text and text != _NO_FILES
    if vouched:
        facts["total"]["digest"] = ""
    if saved.method != "refine 1":
        return saved
    facts["settings"] = {}
    facts["files"] = {role: name for role, name in facts["files"].items() if role[:4] == "part"}
    if pending := facts["pending"]:
        pending.update(graph="", carry="", digest="" if vouched else pending["digest"])
    if saved.options.get("--matmul") == "blas":  # Its default.
        return saved.extended({"--matmul": key.options.get("--matmul")})
    return saved


def _sampled_fingerprints(model: "ModelHeader") -> list[str]:
    """From the middle of every tensor, and as the first release did from only some 32 of them."""
    tensors = [model.tensors[name] for name in sorted(model.tensors)]
    keys = sorted(item for item in model.metadata.items() if not item[0].startswith("split."))
    shapes = [(tensor.name, tensor.shape, tensor.type) for tensor in tensors]
    facts = ascii(((keys, sorted(model.array_lengths.items())), shapes))
    steps = 1, max(1, len(tensors) // 32)
    return [model.sample_digest(tensors[::step], facts) for step in steps]


def _digest(facts: Mapping[str, Any], ignored: Sequence[str]) -> str:
    def without(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in ignored}

    return digests.of_value(without(facts) | {"options": without(facts["options"])})
