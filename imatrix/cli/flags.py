"""Gives commands their flags, from the options' declarations."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from imatrix.cli import sources
from imatrix.cli.common import printable
from imatrix.options.catalog import options_of
from imatrix.options.engine import EngineOptions
from imatrix.options.run import Launch

if TYPE_CHECKING:
    from imatrix.engine.inspector import Inspector

Command = Callable[..., None]

Files = Annotated[
    list[str] | None,
    typer.Option(
        "-f",
        "--file",
        metavar="TEXT",
        help="Calibration text: a file, a folder, - or hf://datasets/OWNER/REPO[/FILE]; "
        "repeatable, each with its own text options after it. Default: the built-in corpus.",
        show_default=False,
    ),
]


def with_options(name: str, **settings: dict[str, Any]) -> Callable[[Command], Command]:
    """Replaces a command's parameter `options` by the flags of its groups.

    It then receives the keywords of those that were given, so defaults live in the library alone.
    `settings` holds further arguments of `typer.Option`, by keyword.
    """
    flags = dict(_flags(name, settings))

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathering(command_context: typer.Context, **values: Any) -> None:
            taken = {keyword: values.pop(keyword) for keyword in flags}
            options = {keyword: value for keyword, value in taken.items() if value is not None}
            sources.attach(command_context, values, options)
            command(**values, options=options)

        kind = inspect.Parameter.KEYWORD_ONLY
        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [each.replace(kind=kind) for each in own if each.name != "options"]
        parameters.append(inspect.Parameter("command_context", kind, annotation=typer.Context))
        for keyword, annotation in flags.items():
            parameters.append(inspect.Parameter(keyword, kind, default=None, annotation=annotation))
        gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathering.__annotations__ = {each.name: each.annotation for each in parameters}
        return gathering

    return decorate


def _flags(command: str, settings: dict[str, dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    for keyword, declared in options_of(command).items():
        if not declared.usage:
            continue
        more: dict[str, Any] = {"help": declared.help, **settings.get(keyword, {})}
        option = typer.Option(
            *declared.flags,
            metavar=next((w for w in declared.usage.split() if w not in declared.flags), None),
            show_default=False,
            rich_help_panel=declared.panel,
            # Eager options are read first, in the order given, so --list-devices needs no model.
            is_eager=keyword in ("rpc", "llama_cpp"),
            **more,
        )
        yield keyword, Annotated[declared.value.cli | None, option]


def _list_devices(context: typer.Context, wanted: bool) -> None:
    if not wanted:
        return
    from imatrix.workers.process import Remote

    options = EngineOptions(rpc=context.params.get("rpc") or ())
    launch = Launch(llama_cpp=context.params.get("llama_cpp"))
    engine: Remote[Inspector] = Remote("imatrix.engine.inspector:Inspector", launch)
    with engine:
        for line in engine.call(lambda it: it.device_lines(options)):
            typer.echo(printable(line))
    raise typer.Exit


ListDevices = Annotated[
    bool,
    typer.Option(
        "--list-devices",
        help="Show the devices that the engine sees, with those of an earlier --rpc, and exit.",
        callback=_list_devices,
        is_eager=True,
    ),
]
