"""The names of GGUF files as the Hub has them: Model-Q4_K_M.gguf, and what lies beside that."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath, PureWindowsPath

from imatrix.formats import splits
from imatrix.ggml_types import TENSOR_TYPES, TYPE_NAMES

PROJECTOR = "mmproj"
ROTATED = "rotated"

_TYPES = "|".join([*TYPE_NAMES, *TENSOR_TYPES, "FP16", "FP32"])
_TYPE_AT_END = re.compile(rf"(?:^|[-._])(?:{_TYPES})$", re.IGNORECASE)
NO_MODELS = ("imatrix", PROJECTOR, "mtp-", "dflash-", "eagle3-", "dspark-")


def model_name(file_name: str) -> str:
    """`Model` for Model-BF16.gguf, Model.f16.gguf and Model-BF16-00001-of-00002.gguf."""
    return _TYPE_AT_END.sub("", splits.stem(file_name)) or "model"


def file_name(model: str, label: str) -> str:
    """`label` is a type, or whatever else tells a model's files apart."""
    return f"{model}-{label}.gguf"


def bare_name(path: str) -> str:
    """Without its owner's folders, by either system's rules, for a file that gets published."""
    return PureWindowsPath(path).name.encode(errors="replace").decode()


def is_whole(path: str) -> bool:
    """Whether it is a GGUF file that is not split, or else the first part."""
    return path.endswith(".gguf") and splits.all_parts(path)[0] == path


def models_among(paths: Iterable[str]) -> list[str]:
    """Without imatrices, projectors, drafts and later parts, by the words that llama.cpp uses."""
    return [
        path
        for path in filter(is_whole, paths)
        if not any(word in PurePosixPath(path).name for word in NO_MODELS)
    ]


def of_type(paths: Sequence[str], types: Iterable[str]) -> list[str]:
    """Those of the first of `types` that any has. It must be a whole word: F16 is not BF16."""
    for kind in types:
        word = re.compile(rf"(^|[-./]){re.escape(kind)}[.-]", re.IGNORECASE)
        if found := list(filter(word.search, paths)):
            return found
    return []
