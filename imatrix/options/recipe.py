"""What the quantizer is asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from imatrix.errors import OptionError
from imatrix.ggml_types import FILE_TYPES, TENSOR_TYPES, UNCONVERTIBLE
from imatrix.options.declaring import Declared, Value, option
from imatrix.options.values import SWITCH, several


def _file_type(given: str | int) -> str:
    """Takes a name in any case, an alias or a number. A name may be one only the engine knows."""
    wanted = str(given).strip().upper()
    number = FILE_TYPES.get(wanted, int(wanted) if wanted.isdecimal() else None)
    for name, known in FILE_TYPES.items():
        if known == number:
            return wanted if wanted == "COPY" else name
    if wanted.isidentifier():
        return wanted
    raise OptionError(f"'{given}' is no quantization type; use one of {', '.join(FILE_TYPES)}.")


def _tensor_type(text: Any) -> str | None:
    name = str(text).strip().upper()
    mixture = name in FILE_TYPES and name not in TENSOR_TYPES
    if text and (mixture or name in UNCONVERTIBLE or not name.isidentifier()):
        raise ValueError(f"a type for a single tensor ({', '.join(TENSOR_TYPES)})")
    return name if text else None


def _rule(rule: Any) -> tuple[str, str | None]:
    pattern, name = rule if isinstance(rule, tuple) else str(rule).rpartition("=")[::2]
    if not pattern or not name:
        raise ValueError("PATTERN=TYPE, such as attn_q=q8_0")
    return pattern.lower(), _tensor_type(name)  # Lowered by llama-quantize too.


def _rules(value: Any) -> tuple[Any, ...]:
    rules = value.items() if isinstance(value, Mapping) else value
    return several(_rule, lambda text: [text], 1 << 20)(rules)


_RULES = Value(_rules, "str | Iterable[str] | Mapping[str, str]", list[str])
_TYPE = Value(_tensor_type, "str")
_tensors = partial(option, on="quantize check", panel="Single tensors", results=True)
_whole = partial(option, on="quantize", hidden="check", results=True)


@dataclass(frozen=True)
class Recipe(Declared):
    """A file type, and llama-quantize's options for single tensors."""

    type: str
    # fmt: off
    pure: bool = _tensors(
        "--pure", SWITCH, "Give every tensor the type itself, not a mixture.", False)
    tensor_type: Sequence[tuple[str, str]] = _tensors(
        "--tensor-type PATTERN=TYPE", _RULES, "A type for matching tensors, as attn_q=q8_0.", ())
    output_tensor_type: str | None = _tensors(
        "--output-tensor-type TYPE", _TYPE, "The output head's type.")
    token_embedding_type: str | None = _tensors(
        "--token-embedding-type TYPE", _TYPE, "The embeddings' type.")
    leave_output_tensor: bool = _tensors(
        "--leave-output-tensor", SWITCH, "Keep the output head as it is.", False)
    allow_requantize: bool = _whole(
        "--allow-requantize", SWITCH, "Accept a model that is quantized already.", False)
    keep_split: bool = _whole(
        "--keep-split", SWITCH, "Write as many parts as the model has.", False)
    # fmt: on

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", _file_type(self.type))
        super().__post_init__()

    def affecting_results(self) -> dict[str, Any]:
        rules = " ".join(map("=".join, self.tensor_type)) or None
        return super().affecting_results() | {"type": self.type, "tensor_type": rules}

    def has_new_types(self) -> bool:
        """Whether it names a type that is either misspelt, or known to the engine alone."""
        single = self.output_tensor_type, self.token_embedding_type
        names = {*single, *(name for _, name in self.tensor_type)} - {None}
        return self.type not in FILE_TYPES or not names <= TENSOR_TYPES.keys()
