"""What the quantizer is asked for, and what it chooses. Importable without the engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

from imatrix.errors import OptionError

# llama-quantize's names, with their llama_ftype. A mixture stands before its alias.
FILE_TYPES = {
    "IQ1_S": 24, "IQ1_M": 31, "IQ2_XXS": 19, "IQ2_XS": 20, "IQ2_S": 28, "IQ2_M": 29,
    "IQ3_XXS": 23, "IQ3_XS": 22, "IQ3_S": 26, "IQ3_M": 27, "IQ4_XS": 30, "IQ4_NL": 25,
    "Q2_K_S": 21, "Q2_K": 10, "Q3_K_S": 11, "Q3_K_M": 12, "Q3_K_L": 13, "Q3_K": 12,
    "Q4_K_S": 14, "Q4_K_M": 15, "Q4_K": 15, "Q5_K_S": 16, "Q5_K_M": 17, "Q5_K": 17, "Q6_K": 18,
    "Q1_0": 40, "Q2_0": 41, "Q4_0": 2, "Q4_1": 3, "Q5_0": 8, "Q5_1": 9, "Q8_0": 7,
    "TQ1_0": 36, "TQ2_0": 37, "MXFP4_MOE": 38, "F16": 1, "BF16": 32, "F32": 0, "COPY": 0,
}  # fmt: skip

# The types that ggml_quantize_chunk can write, with their ggml_type.
TENSOR_TYPES = {
    "IQ1_S": 19, "IQ1_M": 29, "IQ2_XXS": 16, "IQ2_XS": 17, "IQ2_S": 22, "IQ3_XXS": 18,
    "IQ3_S": 21, "IQ4_XS": 23, "IQ4_NL": 20,
    "Q2_K": 10, "Q3_K": 11, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14,
    "Q1_0": 41, "Q2_0": 42, "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8,
    "TQ1_0": 34, "TQ2_0": 35, "MXFP4": 39, "NVFP4": 40, "F8_E4M3": 43,
    "F16": 1, "BF16": 30, "F32": 0,
}  # fmt: skip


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
