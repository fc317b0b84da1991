"""What the quantizer is asked for, and what it chooses. Importable without the engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

from imatrix.errors import OptionError
from imatrix.ggml_types import FILE_TYPES, TENSOR_TYPES


@dataclass(frozen=True)
class Recipe:
    """A file type, and llama-quantize's options for single tensors. Built by `Recipe.of`."""

    type: str
    pure: bool = False
    tensor_types: tuple[tuple[str, str], ...] = ()
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    leave_output_tensor: bool = False
    allow_requantize: bool = False
    keep_split: bool = False

    @classmethod
    def of(
        cls,
        type: str | int,
        *,
        tensor_type: str | Iterable[str] | Mapping[str, str] = (),
        output_tensor_type: str | None = None,
        token_embedding_type: str | None = None,
        **flags: bool,
    ) -> "Recipe":
        """Takes names in any case, a file type's number, and rules as `PATTERN=TYPE`."""
        switches = {field.name for field in fields(cls) if field.type is bool}
        if unknown := sorted(flags.keys() - switches):
            raise OptionError(f"Quantizing has no option {unknown[0]!r}; check its spelling.")
        if isinstance(tensor_type, Mapping):
            tensor_type = [f"{pattern}={name}" for pattern, name in tensor_type.items()]
        rules = [tensor_type] if isinstance(tensor_type, str) else tensor_type
        return cls(
            _file_type(str(type)),
            tensor_types=tuple(map(_rule, rules)),
            output_tensor_type=output_tensor_type and _tensor_type(output_tensor_type),
            token_embedding_type=token_embedding_type and _tensor_type(token_embedding_type),
            **flags,
        )


@dataclass(frozen=True)
class Choice:
    """The type that the quantizer gives one tensor."""

    name: str
    source: str
    type: str
    nbytes: int
    block_size: int
    fallback_from: str | None  # The type intended, if its blocks do not divide the rows.
    requantized: bool

    @property
    def converted(self) -> bool:
        return self.type != self.source


def _file_type(text: str) -> str:
    wanted = text.strip().upper()
    for name, number in FILE_TYPES.items():
        if wanted in (name, str(number)):
            return name if name == "COPY" else _first_name(number)
    raise OptionError(f"{text!r} is no quantization type; use one of {', '.join(FILE_TYPES)}.")


def _first_name(number: int) -> str:
    return next(name for name, known in FILE_TYPES.items() if known == number)


def _tensor_type(text: str) -> str:
    name = text.strip().upper()
    if name not in TENSOR_TYPES:
        known = ", ".join(TENSOR_TYPES)
        raise OptionError(f"{text!r} is no type for a single tensor; use one of {known}.")
    return name


def _rule(text: str) -> tuple[str, str]:
    pattern, _, name = text.rpartition("=")
    if not pattern or not name:
        raise OptionError(f"--tensor-type takes PATTERN=TYPE, such as attn_q=q8_0, not {text!r}.")
    return pattern.lower(), _tensor_type(name)  # Lowered by llama-quantize too.
