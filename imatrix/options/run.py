"""What any run of a model over text can be asked, checked before anything starts."""

import dataclasses
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from imatrix.errors import OptionError
from imatrix.options.declaring import Group, Value, option
from imatrix.options.engine import EngineOptions
from imatrix.options.recipe import Recipe
from imatrix.options.text import TextOptions
from imatrix.options.values import SIZE, SWITCH, FilePath, as_given, choice, integer
from imatrix.progress import Reporting

MATMULS = ("auto", "ggml", "blas", "kernel", "narrow")
ENDLESS = 1 << 40  # More chunks than any text has.

_text = partial(option, panel="Text", results=True)
_machine = partial(option, panel="Machine")


def _folder(given: Any) -> str | None:
    """Absolute, since a worker may start in another folder. An empty text names none."""
    if not isinstance(given, str | os.PathLike):
        raise ValueError("a folder")
    return str(Path(os.path.expanduser(given)).absolute()) if given else None  # noqa: PTH111


class Launch(NamedTuple):
    """What a worker's process is given at its start, whatever its job."""

    verbose: bool = False
    llama_cpp: FilePath | None = None


class CommonOptions(Group):
    # fmt: off
    verbose: bool = option(
        "--verbose", SWITCH, "Show llama.cpp's log.", False, llama="-v --log-verbose")
    llama_cpp: FilePath | None = option(
        "--llama-cpp DIR", Value(_folder, "FilePath"),
        "The llama.cpp to run on: a built checkout, its build folder, or the prefix that it is "
        "installed in. Default: $IMATRIX_LLAMA_CPP, or else llama-cpp-python's.")
    progress: Reporting = option(
        "", Value(as_given, "Reporting"),
        "True to show progress, or a function to call with each ProgressReport.", False)
    # fmt: on

    @property
    def launch(self) -> Launch:
        return Launch(self.verbose, self.llama_cpp)


class ContextOptions(Group):
    # fmt: off
    ctx_size: int | None = _text(
        "--ctx-size -c N", integer(2, 1 << 20),
        "Tokens per chunk. Default: 512, or the model's limit if lower.", llama="$CTX_SIZE")
    # fmt: on


class ChunkOptions(ContextOptions):
    # fmt: off
    chunks: int | None = _text(
        "--chunks N", integer(1, 1 << 31), "At most N chunks. Default: all.", llama="")
    from_chunk: int = _text(
        "--from-chunk N", integer(0, 1 << 31), "Skip the first N chunks.", 0, llama="--chunk")
    # fmt: on

    def chunk_numbers(self, available: int = ENDLESS) -> range:
        """Of the chunks that are taken, from a text that has so many."""
        return range(self.from_chunk, available)[: self.chunks]


class ResumeOptions(Group):
    # fmt: off
    resume: bool | None = option(
        "--resume/--no-resume", SWITCH,
        "Unfinished work always goes on. --resume also keeps an output that is finished, and "
        "--no-resume drops unfinished work.")
    # fmt: on


class MachineOptions(Group):
    # fmt: off
    threads: int | None = _machine(
        "--threads -t N", integer(1, 4096),
        "Cores in total. Default: those that this process may use.", llama="$THREADS")
    workers: int | None = _machine(
        "--workers N", integer(1, 512),
        "Engine contexts side by side. Default: by cores and memory.")
    max_memory: int | None = _machine(
        "--max-memory SIZE", SIZE,
        "Stay within SIZE, such as 24G, by using fewer workers or streaming layers.")
    matmul: str = _machine(
        "--matmul WAY", choice(MATMULS),
        "Who multiplies on the CPU: auto (the fastest, by measurement), blas, kernel, narrow "
        "(the kernel in 16 or 8 bits), or ggml, which reproduces llama-imatrix to rounding. "
        "Default: auto for collecting alone, and otherwise narrow.", "auto", results=True)
    # fmt: on


class CalibrationOptions(Group):
    """For every run that sums a model's activations."""

    # fmt: off
    nextn: bool = option(
        "--nextn", SWITCH, "Run the model's NextN (MTP) layer too.", False,
        panel="What is collected", llama="", results=True)
    sums: str = _machine(
        "--sums WHERE", choice(("auto", "host", "device")),
        "Where a GPU's activations are summed: device, host, or auto (the default), which is the "
        "device unless that fails its check.", "auto")
    # fmt: on


class RunOptions(CalibrationOptions, MachineOptions, ResumeOptions, ChunkOptions, CommonOptions):
    """All that a session takes."""

    text: TextOptions = dataclasses.field(default_factory=TextOptions)
    engine: EngineOptions = dataclasses.field(default_factory=EngineOptions)

    @classmethod
    def of(cls, keywords: Mapping[str, Any], **others: Any) -> Self:
        parts = {"text": TextOptions.of(keywords), "engine": EngineOptions.of(keywords)}
        return super().of(keywords, **parts | others)

    @classmethod
    def for_recipe(cls, keywords: Mapping[str, Any], recipe: Recipe) -> Self:
        """The model runs with the keys that it will have, and no clock decides its bytes."""
        return cls.of({"matmul": "narrow", **keywords, "override_kv": recipe.override_kv})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine.rpc and (self.workers or 1) > 1:
            raise OptionError("An --rpc server serves one worker; leave out --workers and --ray.")
