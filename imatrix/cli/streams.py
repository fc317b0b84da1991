"""Standard output and error that may be full, closed or unread, without costing any work."""

import contextlib
import io
import logging
import os
import sys
from pathlib import Path
from typing import Any, NoReturn, TextIO

from imatrix.cli.common import printable


class Forgiving:
    """A stream that keeps its first failure to itself, and drops all that comes after."""

    def __init__(self, stream: TextIO | None) -> None:
        self.failure: OSError | None = None if stream else OSError(0, "it is closed")
        self._stream = stream or Path(os.devnull).open("w")  # noqa: SIM115
        if isinstance(self._stream, io.TextIOWrapper):  # A Windows pipe cannot encode every name.
            self._stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            self.failure = self.failure or error
            with contextlib.suppress(OSError), Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class LogPrinter(logging.Handler):
    """The library's notes and warnings, a line each, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


def fail(message: str, status: int = 1) -> NoReturn:
    """Ends the command. The status for wrong usage is 2, as with typer."""
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
