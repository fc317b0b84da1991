"""Projectors for images or sound: their names, their types, and whose they are."""

import collections
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from imatrix.errors import ModelError
from imatrix.formats import names
from imatrix.formats.model import ModelHeader, read_model
from imatrix.ggml_types import TENSOR_TYPES

USUAL_TYPES = ("F16", "Q8_0")

_OWN_AND_BASE_NAMES = re.compile(r"general\.(base_model\.\d+\.)?name")


class Owner(NamedTuple):
    """What a projector must fit."""

    names: list[str]
    width: object
    deepstack_layers: object = None
    """Each widens the model's input by its width again. None if that is not known."""

    @classmethod
    def of(cls, model: ModelHeader, name: str) -> "Owner":
        keys = model.metadata
        prefix = model.architecture
        known = [str(value) for key, value in keys.items() if _OWN_AND_BASE_NAMES.fullmatch(key)]
        width = keys.get(f"{prefix}.embedding_length")
        return cls([name, *known], width, keys.get(f"{prefix}.n_deepstack_layers", 0))


def file_name(model: str, kind: str) -> str:
    return names.file_name(f"{names.PROJECTOR}-{model}", kind)


def largest(paths: Iterable[Path]) -> Path | None:
    """Of one model's projectors, the most precise, which also takes the most memory."""
    return max(paths, key=lambda path: path.stat().st_size, default=None)


def type_of(header: ModelHeader) -> str:
    """That of most of its bytes, since not every converter states one."""
    nbytes = collections.Counter[int]()
    for tensor in header.tensors.values():
        nbytes[tensor.type] += tensor.nbytes
    [(number, _)] = nbytes.most_common(1)
    return next((name for name, known in TENSOR_TYPES.items() if known == number), "")


def is_needed(model: ModelHeader) -> bool:
    """A model's header does not say that it takes images or sound, but its chat template does."""
    template = str(model.metadata.get("tokenizer.chat_template", ""))
    return bool(re.search(r"\b(image|audio)\b", template))


def named_among(files: Iterable[str], model_file: str) -> list[str]:
    """Those that go by a projector's name, beside or above the model."""
    return [
        str(file)
        for file in map(PurePosixPath, filter(names.is_whole, files))
        if names.PROJECTOR in file.name.lower() and file.parent in PurePosixPath(model_file).parents
    ]


def may_be_for(file: str, name: str) -> bool:
    """By the file's name, which may tell of no model at all."""
    its = _model_in(file)
    ours = _plain(name)
    return its == "model" or its in ours or ours in its


def misfit(path: Path, owner: Owner, published_together: bool) -> str | None:
    """Why it is not the owner's projector, if it is not."""
    try:
        projector = read_model(path)
    except ModelError as error:
        return "it " + str(error).removeprefix(f"{path} ").partition(";")[0].rstrip(".")
    keys = projector.metadata
    tensors = projector.tensors
    if projector.architecture != "clip":
        return "it is no projector"
    modern = keys.get("general.type") == "mmproj"
    if modern:
        widths = {value for key, value in keys.items() if key.endswith(".projection_dim")}
    else:  # LLaVA's and MiniCPM's own scripts put the encoder's width in that key, and its name.
        last = (tensors[name] for name in tensors if name.startswith(("mm.", "resampler.")))
        widths = {size for tensor in last for size in tensor.shape[:2]}
    stacked = {name.split(".")[2] for name in tensors if name.startswith("v.deepstack.")}
    if owner.width not in widths or owner.deepstack_layers not in (None, len(stacked)):
        return "it does not project to the width of the model's input"

    # Many models have one width, so something must also name this one.
    ours = set(map(_plain, owner.names)) - {""}
    its = str(keys.get("general.name", ""))
    if _plain(its) in ours:
        return None
    if modern and its:
        return f"its header says that it is for {its[:80]!r}"
    if published_together or _model_in(path.name) in ours:
        return None
    return "nothing says which model it is for"


def _model_in(file: str) -> str:
    rest = re.sub(r"(?i)[-._]?mmproj|[-._]model\b", "", PurePosixPath(file).name)
    return _plain(names.model_name(rest))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
