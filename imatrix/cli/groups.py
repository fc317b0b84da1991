"""Groups of options, declared once and given to several commands."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

# The annotation of each option, by its keyword in the library. None stands for "not given", so
# that a default lives in the library alone.
Group = Mapping[str, Any]


def with_options(**groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command whole groups of options.

    With `@with_options(engine=ENGINE)`, the command's parameter `engine` is replaced by the group's
    options, and receives a dict of those that were given.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def gathering(**values: Any) -> None:
            for name, group in groups.items():
                taken = {keyword: values.pop(keyword) for keyword in group}
                values[name] = {key: value for key, value in taken.items() if value is not None}
            command(**values)

        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = []
        for own in inspect.signature(command, eval_str=True).parameters.values():
            if own.name not in groups:
                parameters.append(own.replace(kind=kind))
                continue
            for keyword, annotation in groups[own.name].items():
                parameters.append(
                    inspect.Parameter(keyword, kind, default=None, annotation=annotation)
                )
        gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathering.__annotations__ = {each.name: each.annotation for each in parameters}
        return gathering

    return decorate


def panel(title: str, *options: tuple[str, Any, str]) -> Group:
    """A group under one heading of the help, from (spellings, type, help text).

    The spellings may end with a name for the value: "--main-gpu -mg N". The first spelling gives
    the keyword.
    """
    group = {}
    for usage, kind, text in options:
        flags = [word for word in usage.split() if word.startswith("-")]
        value = next((word for word in usage.split() if word not in flags), None)
        option = typer.Option(
            *flags, metavar=value, help=text, show_default=False, rich_help_panel=title
        )
        keyword = flags[0].removeprefix("--").replace("-", "_")
        group[keyword] = Annotated[kind | None, option]
    return group
