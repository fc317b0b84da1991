"""What the quantizer is asked for."""

import hashlib
import logging
import os
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import webencodings

from imatrix.errors import OptionError
from imatrix.ggml_types import DERIVED_TYPES, FILE_TYPES, TENSOR_TYPES, TYPE_NAMES, UNCONVERTIBLE
from imatrix.options.declaring import Group, Value, flag, option
from imatrix.options.engine_values import KV_RULES, kv_override
from imatrix.options.values import PATHS, SWITCH, FilePath, integer, several
from imatrix.units import parse_size

log = logging.getLogger(__name__)

CHAT_TEMPLATE = "tokenizer.chat_template"

_TOOL_TEMPLATE = f"{CHAT_TEMPLATE}.tool_use"
_OPTION_FILE_BYTES = 1 << 20  # Room for a rule for each of 20,000 tensors.


def _file_type(given: str | int) -> str:
    """Takes a name in any case, an alias or a number. A name may be one only the engine knows."""
    wanted = str(given).strip().upper()
    number = FILE_TYPES.get(wanted, int(wanted) if wanted.isdecimal() else None)
    for name, known in FILE_TYPES.items():
        if known == number:
            return wanted if wanted == "COPY" else name
    if wanted.isidentifier():
        return wanted
    raise OptionError(f"'{given}' is no quantization type; use one of {', '.join(TYPE_NAMES)}.")


def _tensor_type(text: Any) -> str | None:
    name = str(text).strip().upper()
    mixture = name in TYPE_NAMES and name not in TENSOR_TYPES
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


def read_option_file(path: FilePath) -> bytes:
    """Raises ValueError for one that is too large, such as a text or a model given by mistake."""
    with Path(path).open("rb") as file:
        data = file.read(_OPTION_FILE_BYTES + 1)
    if len(data) > _OPTION_FILE_BYTES:
        raise ValueError("it is larger than the limit of 1 MiB; check the path, or shorten it")
    return data


def read_option_text(option: str, path: FilePath, errors: str = "strict") -> str:
    """Of the file that `option` names. It is in UTF-8, unless it begins with a byte order mark."""
    try:
        text: str = webencodings.decode(read_option_file(path), "utf-8", errors)[0]
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OptionError(f"{option} {os.fspath(path)} cannot be read: {cause}.") from None
    return text


def read_rules(path: FilePath) -> list[tuple[str, str | None]]:
    """The rules in a file for --tensor-type-file, where white space separates them."""
    name = os.fspath(path)
    text = read_option_text("--tensor-type-file", path, errors="replace")
    rules = []
    for number, line in enumerate(text.splitlines(), 1):
        for word in re.sub(r"(^|\s)#.*", "", line).split():
            try:
                # No tensor's name has such a character, so the rule would be ignored.
                if not (word.isascii() and word.isprintable()):
                    raise ValueError("PATTERN=TYPE in plain ASCII")
                if re.search(r"=\w+[,;]", word):  # It would pass for one pattern.
                    raise ValueError("spaces or new lines between rules")
                rules.append(_rule(word))
            except ValueError as expected:
                raise OptionError(
                    f"{name}, line {number}: expected {expected}, not {word!a:.80}."
                ) from None
    if not rules:
        log.warning("--tensor-type-file %s holds no rule.", name)
    return rules


def _names(value: Any) -> tuple[Any, ...]:
    return several(str, lambda text: [text])(value)


def _layers(value: Any) -> tuple[Any, ...]:
    try:
        return tuple(sorted(set(several(integer(0).read, lambda text: text.split(","))(value))))
    except ValueError:
        raise ValueError("layers' numbers with commas between them, such as 20,21") from None


def _keys(value: Any) -> tuple[Any, ...]:
    """Unlike llama.cpp's other tools, llama-quantize takes a comma for a part of the value."""
    pairs = value.items() if isinstance(value, Mapping) else value
    overrides = several(kv_override, lambda text: [text])(pairs)
    for key, given in overrides:
        if key == "general.alignment" or key.startswith("split."):
            raise ValueError("a key that does not describe the file's layout")
        if isinstance(given, int) and not 0 <= given < 1 << 32:
            raise ValueError("an int from 0 to 4294967295, since it is stored unsigned")
    return overrides


_NAMES = Value(_names, "str | Sequence[str]", list[str])
_LAYERS = Value(_layers, "int | str | Sequence[int]", list[str])
_RULES = Value(_rules, "str | Iterable[str] | Mapping[str, str]", list[str])
_TYPE = Value(_tensor_type, "str")
_PART_SIZE = Value(partial(parse_size, bare=1000), "int | str")  # As for llama-gguf-split.
_tensors = partial(option, panel="Single tensors", results=True)
_whole = partial(option, panel="Files", results=True)


class TensorOptions(Group):
    """The types that the user pins."""

    # fmt: off
    tensor_type: Sequence[tuple[str, str]] = _tensors(
        "--tensor-type PATTERN=TYPE", _RULES, "A type for matching tensors, as attn_q=q8_0.", ())
    tensor_type_file: Sequence[FilePath] = _tensors(
        "--tensor-type-file FILE", PATHS, "A file of such rules.", (), results=False)
    output_tensor_type: str | None = _tensors(
        "--output-tensor-type TYPE", _TYPE, "The output head's type.")
    token_embedding_type: str | None = _tensors(
        "--token-embedding-type TYPE", _TYPE, "The embeddings' type.")
    leave_output_tensor: bool = _tensors(
        "--leave-output-tensor", SWITCH, "Keep the output head as it is.", False)
    allow_requantize: bool = _tensors(
        "--allow-requantize", SWITCH, "Accept a model that is quantized already.", False)
    # fmt: on


class MixtureOptions(Group):
    """What else llama.cpp's choice of types takes into account."""

    pure: bool = _tensors("--pure", SWITCH, "Give every tensor the type, not a mixture.", False)
    keep_split: bool = _whole("--keep-split", SWITCH, "Keep the model's parts.", False)


class FileOptions(Group):
    # fmt: off
    rotate: bool = _whole(
        "--rotate", SWITCH,
        "With --refine, make a better model whose inputs llama.cpp turns as it runs. Only recent "
        "builds load it, and only for Llama and Qwen 3.", False)
    split_max_size: int | None = _whole(
        "--split-max-size SIZE", _PART_SIZE,
        "Write a larger model in parts with at most SIZE of tensors each, such as 48G.")
    include_weights: Sequence[str] = _whole(
        "--include-weights TEXT", _NAMES,
        "Use the imatrix only for tensors with TEXT in their names; repeatable.", ())
    exclude_weights: Sequence[str] = _whole(
        "--exclude-weights TEXT", _NAMES, "Use it for all tensors but those; repeatable.", ())
    prune_layers: Sequence[int] = _whole(
        "--prune-layers N,N", _LAYERS, "Leave out these layers, and renumber the others.", ())
    max_buffer_size: int | None = _whole(
        "--max-buffer-size MIB", integer(1),
        "Encode with fewer threads if their rows would take more memory.", results=False)
    # fmt: on


class Recipe(FileOptions, MixtureOptions, TensorOptions):
    """A file type, and llama-quantize's options.

    Files of rules are read at once, and their rules follow those of `tensor_type`.
    """

    type: str = field(kw_only=False)
    # `EngineOptions` has its flag and its help.
    override_kv: Sequence[tuple[str, Any]] = _whole("", KV_RULES._replace(read=_keys), "", ())
    #: The text of --chat-template-file.
    chat_template: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", _file_type(self.type))
        super().__post_init__()
        read = [rule for path in self.tensor_type_file for rule in read_rules(path)]
        object.__setattr__(self, "tensor_type", (*self.tensor_type, *read))
        object.__setattr__(self, "tensor_type_file", ())
        if self.include_weights and self.exclude_weights:
            raise OptionError("Give --include-weights or --exclude-weights, not both.")
        if self.keep_split and self.split_max_size:
            raise OptionError("Give --keep-split or --split-max-size, not both.")
        if self.keep_split and self.rotate:
            raise OptionError("--rotate takes no --keep-split; give --split-max-size instead.")

    def keys(self, existing: Container[str]) -> list[tuple[str, Any]]:
        """All that it sets in a header with these keys."""
        templates = []
        if self.chat_template:
            templates = [(CHAT_TEMPLATE, self.chat_template)]
            if _TOOL_TEMPLATE in existing:  # llama.cpp takes that one for a call with tools.
                templates.append((_TOOL_TEMPLATE, self.chat_template))
        return [*templates, *self.override_kv]

    def for_engine(self) -> Self:
        """A derived type is spelled out as llama-quantize takes it. The user's own pins win."""
        if self.type not in DERIVED_TYPES:
            return self
        return replace(
            self,
            type=DERIVED_TYPES[self.type],
            token_embedding_type=self.token_embedding_type or "Q8_0",
            output_tensor_type=self.output_tensor_type or "Q8_0",
        )

    def plain(self) -> Self:
        """For one file that is only measured, as llama-quantize would make it."""
        return replace(self, split_max_size=None, keep_split=False, rotate=False)

    def takes_entry(self, name: str) -> bool:
        """Whether this tensor's entry of an imatrix is to be used."""
        if self.include_weights:
            return any(text in name for text in self.include_weights)
        return not any(text in name for text in self.exclude_weights)

    def affecting_results(self) -> dict[str, Any]:
        rules = " ".join(map("=".join, self.tensor_type)) or None
        given = self.given()
        values = {n: value for n, value in super().affecting_results().items() if n in given}
        if self.chat_template:
            values["chat_template"] = hashlib.sha256(self.chat_template.encode()).hexdigest()[:32]
        return values | {"type": self.type, "tensor_type": rules}

    def has_new_types(self) -> bool:
        """Whether it names a type that is either misspelt, or known to the engine alone."""
        single = self.output_tensor_type, self.token_embedding_type
        names = {*single, *(name for _, name in self.tensor_type)} - {None}
        return self.type not in TYPE_NAMES or not names <= TENSOR_TYPES.keys()

    def refuse(self, reasons: Mapping[str, str], culprit: str) -> None:
        """Those of these options that are given, since `culprit` cannot go with them."""
        for name in self.given():
            if name in reasons:
                raise OptionError(f"{culprit} takes no {flag(name)}: {reasons[name]}.")
