"""How an option is declared, read and documented."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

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
    on: str  # What takes it: collect, Collector, quantize, refine, check, evaluate or doctor.
    hidden: str  # What accepts it too, but does not show it.
    llama: str | None  # If llama-imatrix has it: further spellings, and $NAME for LLAMA_ARG_NAME.
    results: bool  # Whether it changes what is computed, rather than where or in what steps.

    @property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    def serves(self, *uses: str) -> bool:
        return any(use in f"{self.on} {self.hidden}".split() for use in uses)

    def shown(self, *uses: str) -> bool:
        return any(use in self.on.split() for use in uses)


def option(
    usage: str,
    value: Value,
    help: str,
    default: Any = None,
    *,
    on: str,
    panel: str | None = None,
    hidden: str = "",
    llama: str | None = None,
    results: bool = False,
) -> Any:
    """A field of a dataclass that derives from `Declared`."""
    declared = Option(usage, value, help, panel, on, hidden, llama, results)
    return dataclasses.field(default=default, metadata={"option": declared})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Declared:
    """Options in their normal forms. Each is given as a Python value or a text, or else is None."""

    def __post_init__(self) -> None:
        for name, declared in self.declarations():
            value, default = getattr(self, name), getattr(type(self), name)
            try:
                normal = default if value is None else declared.value.read(value)
            except ValueError as expected:
                raise OptionError(f"{flag(name)} takes {expected}, not {value!r:.80}.") from None
            object.__setattr__(self, name, default if normal == () else normal)

    @classmethod
    def declarations(cls) -> Iterator[tuple[str, Option]]:
        return ((f.name, f.metadata["option"]) for f in dataclasses.fields(cls) if f.metadata)

    @classmethod
    def take(cls, keywords: dict[str, Any], **others: Any) -> Self:
        """Removes this class's options from `keywords`, and makes an instance of them."""
        names = [name for name, _ in cls.declarations() if name in keywords]
        return cls(**{name: keywords.pop(name) for name in names}, **others)

    def given(self) -> dict[str, Any]:
        """What differs from the defaults, as JSON holds it: keywords that give equal options."""
        return {
            name: _as_lists(value)
            for name, _ in self.declarations()
            if (value := getattr(self, name)) != getattr(type(self), name)
        }

    def affecting_results(self) -> dict[str, Any]:
        return {n: _as_lists(getattr(self, n)) for n, each in self.declarations() if each.results}


def document(function: Function, options: dict[str, Option]) -> Function:
    """Spells out a function's `**options` for help() and `inspect.signature`."""
    signature = inspect.signature(function)
    parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    lines, kind = [inspect.getdoc(function) or "", "", "Options:"], inspect.Parameter.KEYWORD_ONLY
    for name, each in options.items():
        annotation = f"{each.value.python} | None"
        parameters.append(inspect.Parameter(name, kind, default=None, annotation=annotation))
        lines.append(f"    {name}: {each.help}")
    function.__doc__ = "\n".join(lines)
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value
