"""How text is read, from all sources or from one."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any, Self

from imatrix.errors import OptionError
from imatrix.options.declaring import Group, Value, option
from imatrix.options.values import SWITCH, FilePath, as_given, integer, real

ROLES = ("system", "user", "reasoning", "assistant", "tools")
#: The two ways to say where a record's text is. Either takes the other's place.
LOCATING = ("field", "column")
#: What no source can have for itself.
SHARED = ("mmproj",)

_text = partial(option, panel="Text", results=True)


def _fields(value: Any) -> str | tuple[str, ...]:
    """Checkpoints hold this, so each choice has one spelling."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ValueError("a name or a list of names")
    distinct = tuple(dict.fromkeys(names))
    return distinct[0] if len(distinct) == 1 else distinct


def _columns(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        lists = {k: v if isinstance(v, list | tuple) else [v] for k, v in value.items()}
        value = [f"{role}={name}" for role, names in lists.items() for name in names]
    pairs = value if isinstance(value, list | tuple) else [value]
    for role, _, name in (str(pair).partition("=") for pair in pairs):
        if role not in ROLES or not name:
            raise ValueError(f"ROLE=NAME, where ROLE is one of {', '.join(ROLES)}")
    return tuple(dict.fromkeys(pairs))


def _weight(value: Any) -> float:
    if not 1e-6 <= (weight := float(real().read(value))) <= 1e6:
        raise ValueError("a number from 0.000001 to 1,000,000")
    return weight


def _share(value: Any) -> float:
    if not 0 <= (share := float(real().read(value))) <= 1:
        raise ValueError("a share from 0 to 1")
    return share


def _seed(value: Any) -> int | None:
    if isinstance(value, bool) or value == "auto":
        return 0 if value else None
    return int(integer(0, 1 << 64).read(value))


def _file(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a file")
    return str(os.fspath(value))


class TokenOptions(Group):
    """How any text becomes tokens."""

    # fmt: off
    parse_special: bool = _text(
        "--parse-special", SWITCH, "Read special tokens, such as <|im_start|>, in the text.", False,
        llama="")
    chat_template_file: str | None = _text(
        "--chat-template-file FILE", Value(_file, "FilePath"),
        "A Jinja chat template to use in place of the model's own. A model that is made gets it.")
    mmproj: str | None = _text(
        "--mmproj FILE", Value(_file, "FilePath"),
        "The model's projector, with which it takes the images and sound in the records.")
    # fmt: on


class TextOptions(TokenOptions):
    """With how a source's records are found."""

    # fmt: off
    field: str | tuple[str, ...] | None = _text(
        "--field NAME", Value(_fields, "str | Sequence[str]", list[str]),
        "The field with a record's text, if not obvious; repeatable.")
    encoding: str | None = _text(
        "--encoding NAME", Value(as_given, "str"),
        "Of text without a byte order mark. Default: utf-8.")
    column: tuple[str, ...] | None = _text(
        "--column ROLE=NAME",
        Value(_columns, "str | Sequence[str] | Mapping[str, str | Sequence[str]]", list[str]),
        f"The column that holds a part of a conversation ({', '.join(ROLES)}), if its name is not "
        "a usual one; repeatable.")
    weight: float | None = _text(
        "--weight N", Value(_weight, "float", float),
        "The share of the chunks for the -f before it, where the others have 1.")
    shuffle: int | None = _text(
        "--shuffle [SEED]", Value(_seed, "bool | int"),
        "Take a source's documents in a random order. Default seed: 0.")
    max_faulty: float | None = _text(
        "--max-faulty SHARE", Value(_share, "float", float),
        "The share of a source's first records that may be unusable. Default: 0.2.")
    # fmt: on

    #: Whether `field` and `column` were meant for another source, so that this one may lack them.
    borrowed: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.field and self.column:
            raise OptionError(
                "--field reads documents and --column a conversation, so a source takes only one "
                "of them; put each after the -f that it belongs to."
            )

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,) if isinstance(self.field, str) else self.field or ()

    @property
    def columns(self) -> list[tuple[str, str]]:
        """Pairs of a role and a column."""
        return [pair.partition("=")[::2] for pair in self.column or ()]

    def affecting_results(self) -> dict[str, Any]:
        values = super().affecting_results()
        if self.chat_template_file:  # Settings are published, so they name no folder.
            values["chat_template_file"] = PurePath(self.chat_template_file).name
        if mmproj := values.pop("mmproj"):
            values["mmproj"] = PurePath(mmproj).name
        return values

    def with_own(self, own: Mapping[str, Any]) -> Self:
        """These options as those of a source that has some of its `own`."""
        replaced = dict.fromkeys(LOCATING) if own.keys() & LOCATING else {}
        return dataclasses.replace(self, **{**replaced, **own})


class TextSource(os.PathLike[str]):
    """A file, a folder or a dataset with options of its own, to give wherever a path to text goes.

    The options are `weight`, `shuffle`, `field`, `column`, `encoding`, `parse_special`,
    `max_faulty` and `chat_template_file`. Each takes the place of the function's own keyword.
    """

    def __init__(self, path: FilePath, **options: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"Expected a file's path, not {path!r:.60}; for text, use texts=.")
        if unknown := options.keys() - (TextOptions.declarations().keys() - SHARED):
            raise OptionError(f"TextSource has no option {min(unknown)!r}; see its help().")
        self.path = os.fspath(path)
        normal = TextOptions(**options)
        self.options = {n: getattr(normal, n) for n, given in options.items() if given is not None}

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"TextSource({self.path!r}{options})"
