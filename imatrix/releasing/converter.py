"""llama.cpp's own script for turning safetensors into GGUF: finding it, and running it."""

import collections
import contextlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imatrix import builds
from imatrix.errors import EngineError, ModelError
from imatrix.options.run import Launch

SCRIPT = "convert_hf_to_gguf.py"

_REQUIREMENTS = Path("requirements/requirements-convert_hf_to_gguf.txt")
_PYTHON = Path("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
_CLONE = "git", "clone", "--depth", "1", "https://github.com/ggml-org/llama.cpp"


@dataclass(frozen=True)
class Converter:
    script: Path
    python: Path
    verbose: bool = False

    @classmethod
    def find(cls, launch: Launch) -> "Converter | None":
        """In the build's checkout or prefix. It runs in a .venv there, or else in our Python."""
        if not (given := launch.llama_cpp or os.environ.get(builds.VARIABLE)):
            return None
        folders = [Path(given).absolute()]
        with contextlib.suppress(EngineError):  # A checkout has the script before it is built.
            build = builds.find(given)
            folders += [build.headers[0].parent, build.headers[0].parent / "bin", build.libraries]
        for folder in folders:
            if (folder / SCRIPT).is_file():
                own = (folder / name / _PYTHON for name in (".venv", "venv"))
                python = next(filter(Path.is_file, own), Path(sys.executable))
                return cls(folder / SCRIPT, python, launch.verbose)
        return None

    def require_packages(self) -> None:
        """Refuses, before anything is downloaded, if the script cannot even start."""
        if cause := self._run("--help"):
            raise EngineError(
                f"{self.script} cannot start under {self.python} ({cause}); give it its packages "
                f"with: {one_line(_installing(self.script.parent))}"
            )

    def convert(self, folder: Path, output: Path, name: str, *options: str) -> None:
        """Keeps the precision of the weights."""
        named = f"--outfile={output.absolute()}", f"--model-name={name}"
        cause = self._run(str(folder.absolute()), "--outtype=auto", *named, *options)
        if cause or not output.is_file():
            raise ModelError(
                f"{self.script} cannot convert {name}: {cause or 'it wrote no file'}; "
                "--verbose shows its log, and a newer llama.cpp knows more models."
            )

    def _run(self, *arguments: str) -> str | None:
        """None if it succeeds, or else its last words."""
        last = collections.deque[str](maxlen=1)
        try:
            process = subprocess.Popen(
                [self.python, self.script, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            return error.strerror or str(error)
        with process:
            try:
                for line in filter(str.strip, process.stderr or ()):
                    last.append(line.strip())
                    if self.verbose and sys.stderr:
                        sys.stderr.write(line)
                status = process.wait()
            finally:
                process.kill()  # After a signal, it must not go on writing.
        if status < 0:
            return f"it was ended by signal {-status}, perhaps for lack of memory"
        words = re.sub(r"^ERROR:[\w-]+:", "", "".join(last))[:300].rstrip(".")
        return words or f"it ended with status {status}" if status else None


def instructions(folder: str, output: str, download: Sequence[str] = ()) -> str:
    """A line for the shell that converts a model without us, after a command to `download` it."""
    checkout = Path("llama.cpp")
    script = [checkout / ".venv" / _PYTHON, checkout / SCRIPT]
    converting = [*script, folder, "--outtype", "auto", "--outfile", output]
    return one_line([_CLONE, *_installing(checkout), download, converting])


def _installing(checkout: Path) -> list[Sequence[object]]:
    return [
        [sys.executable, "-m", "venv", checkout / ".venv"],
        [checkout / ".venv" / _PYTHON, "-m", "pip", "install", "-r", checkout / _REQUIREMENTS],
    ]


def one_line(commands: Sequence[Sequence[object]]) -> str:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return " && ".join(join([str(word) for word in command]) for command in commands if command)
