"""The `imatrix` command: its subcommands, and how errors, signals and notes reach the user."""

import atexit
import copy
import gc
import importlib
import itertools
import logging
import os
import sys
from typing import Annotated, Any

import typer

import imatrix
from imatrix import interrupts
from imatrix.cli.llama_flags import LlamaCommand
from imatrix.cli.sources import WORDS
from imatrix.cli.streams import Forgiving, LogPrinter, fail
from imatrix.errors import ImatrixError

COMMANDS = (
    "collect",
    "corpus",
    "merge",
    "convert",
    "inspect",
    "compare",
    "check",
    "plan",
    "quantize",
    "evaluate",
    "release",
    "doctor",
)
_OWN_OPTIONS = ("-h", "--help", "--version")


class _Command(LlamaCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """The arguments as they are named, which releases of typer decorate in different ways."""
        arguments = (p for p in self.params if p.param_type_name == "argument")
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Group options by `rich_help_panel`, without the tenth of a second that rich costs."""
        panels: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                default = "Options"
                if parameter.param_type_name == "argument":  # Without its Python type.
                    default = "Arguments"
                    record = (record[0].split(" <")[0], record[1])
                panel = getattr(parameter, "rich_help_panel", None) or default
                panels.setdefault(panel, []).append(record)
        for title, records in panels.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer has no optional values, so an option whose value is in brackets gets "auto"."""
        flags = {f for p in self.params if (p.metavar or "").startswith("[") for f in p.opts}
        words = []
        for word, following in itertools.pairwise([*args, "-"]):
            is_bare = word in flags and word.startswith("-") and following.startswith("-")
            words.append(f"{word}=auto" if is_bare else word)
        ctx.meta[WORDS] = tuple(words)
        return super().parse_args(ctx, words)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except interrupts.Terminated:  # Typer would take it for Ctrl-C.
            raise typer.Exit(143) from None


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"imatrix {imatrix.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Importance matrices for quantizing GGUF models.

    Without a command, takes llama-imatrix's command line: imatrix -m MODEL -f TEXT ...
    """


for _name in COMMANDS:
    _module = importlib.import_module(f"{__name__}.{_name}")
    _function = getattr(_module, _name)
    # Left to itself, typer cuts the line off to fit the list of commands.
    app.command(_name, cls=_Command, short_help=_function.__doc__.partition("\n")[0])(_function)


def _app_for(arguments: list[str]) -> typer.Typer:
    """With only the command that is named, since typer takes 40 ms to prepare all of them."""
    named = [each for each in app.registered_commands if [each.name] == arguments[:1]]
    narrowed = copy.copy(app)
    narrowed.registered_commands = named or app.registered_commands
    return narrowed


def _spare_the_start() -> None:
    """Settings of the whole process, which the library leaves to the program that calls it."""
    # Each of OpenBLAS's threads would spin for a tenth of a second once NumPy is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # Typer's pydantic would read every installed package's entry points.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    # Imports make many objects and no garbage. The last collections would only take them apart.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)


def main() -> None:
    _spare_the_start()
    output = sys.stdout = Forgiving(sys.stdout)
    sys.stderr = Forgiving(sys.stderr)
    logger = logging.getLogger("imatrix")
    logger.addHandler(LogPrinter())
    logger.setLevel(logging.INFO)
    arguments = sys.argv[1:]
    try:
        interrupts.install()
        if arguments and arguments[0].startswith("-") and arguments[0] not in _OWN_OPTIONS:
            words = importlib.import_module(f"{__name__}.dropin").translate(arguments)
            _app_for(words)(words, "imatrix")
        else:
            # Left to read sys.argv, typer expands wildcards on Windows.
            _app_for(arguments)(prog_name="imatrix")
    except ImatrixError as error:
        fail(str(error))
    except MemoryError:
        fail("There is not enough memory; close other programs, or use a larger machine.")
    except KeyboardInterrupt as interrupt:
        sys.exit(143 if isinstance(interrupt, interrupts.Terminated) else 130)
    except SystemExit as end:
        if end.code or not output.failure:
            raise
        if isinstance(output.failure, BrokenPipeError):  # As after `| head`, which needs no word.
            sys.exit(1)
        fail(f"Standard output cannot be written: {output.failure.strerror}; the work is done.")
