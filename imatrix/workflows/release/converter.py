"""llama.cpp's own script for turning safetensors into GGUF: finding it, and running it."""

import collections
import contextlib
import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from imatrix import builds
from imatrix.errors import EngineError, ModelError
from imatrix.options.run import Launch
from imatrix.options.values import FilePath
from imatrix.shell import command_line
from imatrix.workflows.release import converter_main

SCRIPT = "convert_hf_to_gguf.py"

_REQUIREMENTS = Path("requirements/requirements-convert_hf_to_gguf.txt")
_PYTHON = Path("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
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
    hollow: bool = False
    """Whether it writes only a model's header, and leaves a hole for the weights."""

    @classmethod
    def find(cls, asked: Converting) -> "Converter | None":
        """In the build's checkout or prefix. It runs in a .venv there, or else in our Python."""
        launch = asked.launch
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

    def digest(self) -> str:
        """Of the script and of the packages that do its work, beside it or installed."""
        digest = hashlib.sha256(self.script.read_bytes())
        installed = self.python.parents[1].glob("[Ll]ib/**/site-packages")
        for folder in filter(None, (self.script.parent, next(installed, None))):
            for package in _PACKAGES:
                for file in filter(Path.is_file, sorted((folder / package).rglob("*.py"))):
                    digest.update(hashlib.sha256(file.read_bytes()).digest())
        return digest.hexdigest()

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
                f"there, or all of its usual ones with: {installing}"
            )
        if status and _OWN_CODE.search(cause):
            raise ModelError(
                f"{name} has a tokenizer that runs its own Python files, which are never "
                f"downloaded; if you trust them, download it all and name the folder ({cause})."
            )
        if status or not output.is_file():
            raise ModelError(
                f"{self.script} cannot convert {name}: {cause if status else 'it wrote no file'}; "
                "--verbose shows its log, and a newer llama.cpp knows more models."
            )

    def _run(self, *arguments: str) -> tuple[int, str]:
        """Its exit status and its last words."""
        mode = "hollow" if self.hollow else "whole"
        last = collections.deque[str](maxlen=1)
        try:
            process = subprocess.Popen(
                [self.python, converter_main.__file__, mode, self.script, *arguments],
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
