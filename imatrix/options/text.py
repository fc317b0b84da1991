"""How text is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from imatrix.options.declaring import Declared, Value, option
from imatrix.options.values import SWITCH, as_given

_text = partial(option, on="collect refine evaluate", panel="Text", results=True)


def _fields(value: Any) -> str | tuple[str, ...]:
    """Checkpoints hold this, so each choice has one spelling."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ValueError("a name or a list of names")
    distinct = tuple(dict.fromkeys(names))
    return distinct[0] if len(distinct) == 1 else distinct


@dataclass(frozen=True)
class TextOptions(Declared):
    # fmt: off
    parse_special: bool = _text(
        "--parse-special", SWITCH, "Read special tokens, such as <|im_start|>, in the text.", False,
        on="collect Collector refine evaluate", llama="")
    field: str | tuple[str, ...] | None = _text(
        "--field NAME", Value(_fields, "str | Sequence[str]", list[str]),
        "The field with a record's text, if not obvious; repeatable.")
    encoding: str | None = _text(
        "--encoding NAME", Value(as_given, "str"),
        "Of text without a byte order mark. Default: utf-8.")
    # fmt: on

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,) if isinstance(self.field, str) else self.field or ()
