"""How an option is declared, read and documented."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

from imatrix.errors import OptionError

Function = TypeVar("Function", bound=Callable[..., Any])


class Value(NamedTuple):
    """A kind of value, with its type in the library and on the command line.

    `read` takes what a user may give and returns its one normal form, which it accepts too. Its
    ValueError says what was expected.
    """

    read: Callable[[Any], Any]
    python: str
    cli: Any = str


class Option(NamedTuple):
    usage: str  # Its flags and a name for their value. Empty for a keyword that has no flag.
    value: Value
    help: str
    panel: str | None  # Its heading in --help.
    llama: str | None  # If llama-imatrix has it: further spellings, and $NAME for LLAMA_ARG_NAME.
    results: bool  # Whether it changes what is computed, rather than where or in what steps.

    @property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def long_flag(self) -> str | None:
        return next((flag.partition("/")[0] for flag in self.flags if flag[:2] == "--"), None)


def option(
    usage: str,
    value: Value,
    help: str,
    default: Any = None,
    *,
    panel: str | None = None,
    llama: str | None = None,
    results: bool = False,
) -> Any:
    """A field of a `Group`."""
    declared = Option(usage, value, help, panel, llama, results)
    return dataclasses.field(default=default, metadata={"option": declared})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass_transform(
    frozen_default=True, kw_only_default=True, field_specifiers=(dataclasses.field,)
)
class Group:
    """Options in their normal forms. Each is given as a Python value or a text, or else is None.

    A subclass is a frozen dataclass. One that derives from several groups has all their options.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for name in self.declarations():
            object.__setattr__(self, name, self.normal(name, getattr(self, name)))

    @classmethod
    def normal(cls, name: str, value: Any) -> Any:
        declared = cls.declarations()[name]
        try:
            normal = None if value is None else declared.value.read(value)
        except ValueError as expected:
            shown = declared.long_flag or flag(name)
            raise OptionError(f"{shown} takes {expected}, not {value!r:.80}.") from None
        return getattr(cls, name) if normal is None or normal == () else normal

    @classmethod
    @functools.cache
    def declarations(cls) -> dict[str, Option]:
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        return {field.name: field.metadata["option"] for field in fields if field.metadata}

    @classmethod
    def of(cls, keywords: Mapping[str, Any], **others: Any) -> Self:
        """From those of a command's keywords that are this group's."""
        own = {name: keywords[name] for name in cls.declarations() if name in keywords}
        return cls(**own | others)

    def given(self) -> dict[str, Any]:
        """What differs from the defaults, as JSON holds it: keywords that give equal options."""
        values = {name: getattr(self, name) for name in self.declarations()}
        return {n: _as_lists(v) for n, v in values.items() if v != getattr(type(self), n)}

    def affecting_results(self) -> dict[str, Any]:
        names = [name for name, declared in self.declarations().items() if declared.results]
        return {name: _as_lists(getattr(self, name)) for name in names}


def document(function: Function, options: dict[str, Option]) -> Function:
    """Spells out a function's `**options` for help() and `inspect.signature`."""
    signature = inspect.signature(function)
    parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    lines = [inspect.getdoc(function) or "", "", "Options:"]
    kind = inspect.Parameter.KEYWORD_ONLY
    for name, each in options.items():
        if name in signature.parameters:
            continue
        annotation = f"{each.value.python} | None"
        parameters.append(inspect.Parameter(name, kind, default=None, annotation=annotation))
        lines.append(f"    {name}: {each.help}")
    function.__doc__ = "\n".join(lines)
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value
