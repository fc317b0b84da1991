"""llama.cpp's own script for turning safetensors into GGUF: finding it, and running it."""

import ast
import collections
import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from imatrix import builds
from imatrix.errors import EngineError, ModelError, OptionError
from imatrix.options.run import Launch
from imatrix.options.values import FilePath
from imatrix.shell import command_line
from imatrix.workflows.release import converter_main

SCRIPT = "convert_hf_to_gguf.py"

_REQUIREMENTS = Path("requirements/requirements-convert_hf_to_gguf.txt")
_PYTHON = Path("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
_PYTHONS = (_PYTHON, Path("python.exe"))  # The latter is conda's on Windows.
_PACKAGES = ("conversion", "gguf", "gguf-py/gguf")
_OWN_CODE = re.compile(r"custom code|trust_remote_code|file named \S+\.py")
_CLONE = "git", "clone", "--depth", "1", "https://github.com/ggml-org/llama.cpp"


class Converting(NamedTuple):
    """What the user has said of the converter."""

    launch: Launch
    python: FilePath | None = None
    trusts_code: bool = False


@dataclass(frozen=True)
class Converter:
    script: Path
    python: Path
    verbose: bool = False
    trusts_code: bool = False
    hollow: bool = False
    """Whether it writes only a model's header, and leaves a hole for the weights."""

    @classmethod
    def find(cls, asked: Converting) -> "Converter | None":
        """In the build's checkout or prefix, or else beside the Python that the user names.

        Without that Python it runs in a .venv beside the script, or else in ours.
        """
        launch = asked.launch
        named = None if asked.python is None else _python_at(asked.python)
        folders = []
        beside_python = [named.parent] if named else []
        if given := launch.llama_cpp or os.environ.get(builds.VARIABLE):
            folders.append(Path(given).absolute())
            with contextlib.suppress(EngineError):  # A checkout has the script before it is built.
                build = builds.find(given)
                top = build.headers[0].parent
                folders += [top, top / "bin", build.libraries, *beside_python]
        for folder in folders or beside_python:
            if (folder / SCRIPT).is_file():
                own = (folder / name / _PYTHON for name in (".venv", "venv"))
                python = named or next(filter(Path.is_file, own), Path(sys.executable))
                return cls(folder / SCRIPT, python, launch.verbose, asked.trusts_code)
        return None

    @cached_property
    def digest(self) -> str:
        """Of the script and of the packages that do its work, beside it or installed."""
        digest = hashlib.sha256(self.script.read_bytes())
        for folder in (self.script.parent, *self._import_path()):
            for package in _PACKAGES:
                for file in filter(Path.is_file, sorted((folder / package).rglob("*.py"))):
                    digest.update(hashlib.sha256(file.read_bytes()).digest())
            for version in sorted(folder.glob("transformers-*.dist-info")):  # It reads tokenizers.
                digest.update(version.name.encode())
        return digest.hexdigest()

    def _import_path(self) -> list[Path]:
        """Only the Python itself knows it, since the file may be a shim."""
        command = [os.fspath(self.python), "-c", "import sys; print(ascii(sys.path))"]
        try:
            printed = subprocess.check_output(
                command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            folders = ast.literal_eval(printed.decode("ascii", "replace").splitlines()[-1])
            return [Path(folder) for folder in folders if folder]
        except (OSError, subprocess.SubprocessError, SyntaxError, ValueError, IndexError):
            raise EngineError(
                f"{self.python} does not run as a Python; name another with --converter-python."
            ) from None

    def architectures_with_projectors(self) -> set[str]:
        """From the text of its registry, since importing that would take torch."""
        try:
            registry = (self.script.parent / "conversion/__init__.py").read_text("utf-8", "replace")
        except OSError:  # An older script holds every architecture itself.
            return set()
        table = re.search(r"^MMPROJ_MODEL_MAP\b.*?}", registry, re.MULTILINE | re.DOTALL)
        return set(re.findall(r'"([^"]+)":', table[0])) if table else set()

    def convert(self, folder: Path, output: Path, name: str, *options: str) -> None:
        """Keeps the precision of the weights."""
        named = [f"--outfile={output.absolute()}", f"--model-name={name}"]
        status, cause = self._run(str(folder.absolute()), "--outtype=auto", *named, *options)
        if status == converter_main.LACKS_A_PACKAGE:
            installing = command_line(_installing(self.script.parent))
            raise EngineError(
                f"{self.script} lacks a package under {self.python} ({cause}); install that "
                "there, name another environment with --converter-python, or make one with: "
                + installing
            )
        needs_trust = status == converter_main.NEEDS_TRUST or (status and _OWN_CODE.search(cause))
        if needs_trust and not self.trusts_code:
            raise untrusted(name)
        if status or not output.is_file():
            raise ModelError(
                f"{self.script} cannot convert {name}: {cause if status else 'it wrote no file'}; "
                "--verbose shows its log, and a newer llama.cpp knows more models."
            )

    def _run(self, *arguments: str) -> tuple[int, str]:
        """Its exit status and its last words."""
        mode = "hollow" if self.hollow else "whole"
        trust = "trusted" if self.trusts_code else "untrusted"
        last = collections.deque[str](maxlen=1)
        try:
            process = subprocess.Popen(
                [self.python, converter_main.__file__, mode, trust, self.script, *arguments],
                stdin=subprocess.PIPE,  # It ends when this closes, even if we are killed.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            return converter_main.LACKS_A_PACKAGE, error.strerror or str(error)
        with process:
            try:
                for line in filter(str.strip, process.stderr or ()):
                    if "%|" not in line:  # A progress bar is drawn once more after an error.
                        last.append(line.strip())
                    if self.verbose and sys.stderr:
                        sys.stderr.write(line)
                status = process.wait()
            finally:
                process.kill()  # After a signal, it must not go on writing.
        if status < 0:
            return status, f"it was ended by signal {-status}, perhaps for lack of memory"
        words = re.sub(r"^ERROR:[\w-]+:", "", "".join(last))[:300].rstrip(".")
        return status, words or f"it ended with status {status}"


def untrusted(name: str) -> ModelError:
    return ModelError(
        f"{name} cannot be converted without running its own Python files, which could do anything "
        "on this machine; read them, and if you trust them add --trust-remote-code."
    )


def _python_at(given: FilePath) -> Path:
    """Links are not followed, since a venv's Python is a link to one that lacks its packages."""
    candidates = [*(os.path.join(given, inner) for inner in _PYTHONS), os.fspath(given)]  # noqa: PTH118
    if found := next(filter(None, map(shutil.which, candidates)), None):
        return Path(found).absolute()
    raise OptionError(
        f"--converter-python {os.fspath(given)} is no Python that can be run; name its executable, "
        "or the folder of a venv or a conda environment."
    )


def instructions(folder: str, output: str, download: Sequence[str] = ()) -> str:
    """A line for the shell that converts a model without us, after a command to `download` it."""
    checkout = Path("llama.cpp")
    script = [checkout / ".venv" / _PYTHON, checkout / SCRIPT]
    converting = [*script, folder, "--outtype", "auto", "--outfile", output]
    return command_line([_CLONE, *_installing(checkout), download, converting])


def _installing(checkout: Path) -> list[Sequence[object]]:
    return [
        [sys.executable, "-m", "venv", checkout / ".venv"],
        [checkout / ".venv" / _PYTHON, "-m", "pip", "install", "-r", checkout / _REQUIREMENTS],
    ]
