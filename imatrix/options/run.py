"""What a run of a model over text can be asked, checked before anything starts."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from imatrix.errors import OptionError
from imatrix.options.declaring import Declared, Value, option
from imatrix.options.engine import EngineOptions
from imatrix.options.text import TextOptions
from imatrix.options.values import PATH, SIZE, SWITCH, FilePath, as_given, as_paths, choice, integer
from imatrix.progress import Reporting

MATMULS = ("auto", "ggml", "blas", "kernel", "narrow")
DEFAULT_TOLERANCE = 0.03


def _shard(shard: Any) -> tuple[int, int]:
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError("I/N with I from 1 to N, such as 2/8")
    return int(match[1]), int(match[2])


def _tolerance(value: Any) -> float | None:
    if value in (False, True, "auto") and not isinstance(value, float):
        return DEFAULT_TOLERANCE if value else None
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < 1:
            return float(value)
    raise ValueError("a tolerance between 0 and 1, such as 0.02")


def _folder(given: Any) -> str | None:
    """Absolute, since a worker may start in another folder. An empty text names none."""
    if not isinstance(given, str | os.PathLike):
        raise ValueError("a folder")
    return str(Path(os.path.expanduser(given)).absolute()) if given else None  # noqa: PTH111


_COUNT = integer(0, 1 << 31)
_FORMAT = choice(("gguf", "dat"))._replace(cli=Literal["gguf", "dat"])
_ALL = "collect Collector quantize plan evaluate"

_text = partial(option, on="collect refine plan evaluate corpus", panel="Text", results=True)
_content = partial(option, on="collect Collector", panel="What is collected", results=True)
_long = partial(option, on="collect", panel="Long runs")
_machine = partial(option, on="collect Collector refine plan", panel="Machine")


class Launch(NamedTuple):
    """What a worker's process is given at its start, whatever its job."""

    verbose: bool = False
    llama_cpp: FilePath | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions(Declared):
    # fmt: off
    output: FilePath | None = option(
        "-o --output FILE", PATH, "Where the imatrix goes. The command's default: imatrix.gguf.",
        on="collect", llama="--output-file")
    output_format: str | None = option(
        "--output-format FORMAT", _FORMAT, "gguf or dat. Default: by the output's suffix.",
        on="collect", llama="")
    verbose: bool = option(
        "--verbose", SWITCH, "Show llama.cpp's log.", False,
        on=f"{_ALL} corpus check doctor", llama="-v --log-verbose")
    llama_cpp: FilePath | None = option(
        "--llama-cpp DIR", Value(_folder, "FilePath"),
        "The llama.cpp to run on: a built checkout, its build folder, or the prefix that it is "
        "installed in. Default: $IMATRIX_LLAMA_CPP, or else llama-cpp-python's.",
        on=f"{_ALL} corpus check doctor")
    progress: Reporting = option(
        "", Value(as_given, "Reporting"),
        "True to show progress, or a function to call with each ProgressReport.", False,
        on=f"{_ALL} corpus check")

    chunks: int | None = _text(
        "--chunks N", integer(1, 1 << 31), "At most N chunks. Default: all.", llama="")
    ctx_size: int | None = _text(
        "--ctx-size -c N", integer(2, 1 << 20),
        "Tokens per chunk. Default: 512, or the model's limit if lower.",
        on="collect Collector refine plan evaluate corpus", llama="$CTX_SIZE")
    from_chunk: int = _text(
        "--from-chunk N", _COUNT, "Skip the first N chunks.", 0, llama="--chunk")
    until_converged: float | None = _text(
        "--until-converged [TOL]", Value(_tolerance, "bool | float | str"),
        "Stop once the experts are covered and the error left is under TOL. Default: 0.03.",
        on="collect")

    process_output: bool = _content(
        "--process-output", SWITCH, "Collect for the output head too.", False, llama="")
    nextn: bool = _content(
        "--nextn", SWITCH, "Run the model's NextN (MTP) layer too.", False,
        on="collect Collector refine plan", llama="")
    model_draft: FilePath | None = _content(
        "--model-draft -md FILE", PATH, "The NextN layer, where it is a file of its own.",
        llama="--spec-draft-model $SPEC_DRAFT_MODEL", results=False)
    in_file: Sequence[FilePath] = _content(
        "--in-file FILE", Value(as_paths, "FilePath | Sequence[FilePath]", list[str]),
        "An imatrix to add the result to; repeatable.", (), on="collect", results=False)
    ppl: bool = _content(
        "--ppl", SWITCH, "Also report perplexity, which costs the output head.", False,
        llama="/ --no-ppl")

    resume: bool | None = _long(
        "--resume/--no-resume", SWITCH,
        "Unfinished work always goes on. --resume also keeps an output that is finished, and "
        "--no-resume drops unfinished work.", on="collect refine plan evaluate")
    output_frequency: int = _long(
        "--output-frequency N", _COUNT,
        "Save every N chunks, if that is cheap enough. Default: 10.", 10, llama="-ofreq")
    save_frequency: int = _long(
        "--save-frequency N", _COUNT, "Keep a copy, OUTPUT.at_K, every N chunks.", 0, llama="")
    shard: tuple[int, int] | None = _long(
        "--shard I/N", Value(_shard, "str | tuple[int, int]"),
        "Only the I-th of N shares of the chunks; merged, they equal one run.", results=True)
    ray: str | None = _long(
        "--ray ADDRESS", Value(as_given, "str"), "Run on this Ray cluster; local starts one.",
        on="collect Collector")

    threads: int | None = _machine(
        "--threads -t N", integer(1, 4096),
        "Cores in total. Default: those that this process may use.", on=_ALL, llama="$THREADS")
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
        "Default: auto, or narrow when refining.",
        "auto", results=True, on="collect Collector refine plan evaluate")
    sums: str = _machine(
        "--sums WHERE", choice(("auto", "host", "device")),
        "Where a GPU's activations are summed: device, host, or auto (the default), which is the "
        "device unless that fails its check.", "auto")
    # fmt: on

    text: TextOptions = dataclasses.field(default_factory=TextOptions)
    engine: EngineOptions = dataclasses.field(default_factory=EngineOptions)

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Self:
        rest = dict(keywords)
        return cls.take(rest, engine=EngineOptions.take(rest), text=TextOptions.take(rest))

    @property
    def launch(self) -> Launch:
        return Launch(self.verbose, self.llama_cpp)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "nextn", bool(self.nextn or self.model_draft))
        if self.shard and self.until_converged:
            raise OptionError(
                "--shard cannot be combined with --until-converged, since each shard would stop "
                "at another point; give --chunks."
            )
        if self.engine.rpc and ((self.workers or 1) > 1 or self.ray):
            raise OptionError("An --rpc server serves one worker; leave out --workers and --ray.")
        if self.save_frequency and self.output is None:
            raise OptionError("save_frequency needs an output to work with.")
