"""What a run can be asked, checked before anything starts."""

import contextlib
import dataclasses
import numbers
import os
import re
from collections.abc import Sequence
from typing import Any, Self

from imatrix.corpus.chunks import TextOptions
from imatrix.engine.options import EngineOptions
from imatrix.errors import OptionError

FilePath = str | os.PathLike[str]

MATMULS = ("auto", "ggml", "blas", "kernel")
DEFAULT_TOLERANCE = 0.03
_RANGES = {
    "ctx_size": (2, 1 << 20),
    "chunks": (1, 1 << 31),
    "from_chunk": (0, 1 << 31),
    "threads": (1, 4096),
    "workers": (1, 512),
    "output_frequency": (0, 1 << 31),
    "save_frequency": (0, 1 << 31),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `collect`, named like the command's options. None means the default."""

    ctx_size: int | None = None
    chunks: int | None = None
    from_chunk: int = 0
    shard: Any = None  # "2/8" or (2, 8).
    until_converged: float | None = None  # True for the default tolerance.
    process_output: bool = False
    nextn: bool = False
    model_draft: FilePath | None = None
    ppl: bool = False

    matmul: str = "auto"
    threads: int | None = None
    workers: int | None = None
    max_memory: Any = None  # Bytes, or a size such as "24G".
    ray: str | None = None

    output: FilePath | None = None
    output_format: str | None = None
    output_frequency: int = 10
    save_frequency: int = 0
    in_file: Sequence[FilePath] = ()
    resume: bool = False

    progress: bool = False
    verbose: bool = False
    text: TextOptions = dataclasses.field(default_factory=TextOptions)
    engine: EngineOptions = dataclasses.field(default_factory=EngineOptions)

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Self:
        given = {name: value for name, value in keywords.items() if value is not None}
        engine = EngineOptions.take(given)
        for_text = [field.name for field in dataclasses.fields(TextOptions) if field.name in given]
        text = TextOptions(**{name: given.pop(name) for name in for_text})
        known = {field.name for field in dataclasses.fields(cls)} - {"text", "engine"}
        if unknown := given.keys() - known:
            raise OptionError(f"There is no option called {min(unknown)}; see docs/library.md.")
        return cls(**given, text=text, engine=engine)

    def __post_init__(self) -> None:
        def put(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name, (lowest, highest) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                if not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
                    limit = "up" if highest == 1 << 31 else f"to {highest:,}"
                    raise _refusal(name, f"a whole number from {lowest} {limit}", value)
                put(name, int(value))
        if self.matmul not in MATMULS:
            raise _refusal("matmul", "one of " + ", ".join(MATMULS), self.matmul)
        if self.output_format not in (None, "gguf", "dat"):
            raise _refusal("output_format", "gguf or dat", self.output_format)
        put("shard", _shard(self.shard))
        put("max_memory", parse_size(self.max_memory))
        put("until_converged", _tolerance(self.until_converged))
        put("nextn", bool(self.nextn or self.model_draft))
        put("in_file", as_paths([self.in_file]))
        if self.shard and self.until_converged:
            raise OptionError(
                "--shard cannot be combined with --until-converged, since each shard would stop "
                "at another point; give --chunks."
            )
        if self.engine.rpc and ((self.workers or 1) > 1 or self.ray):
            raise OptionError("An --rpc server serves one worker; leave out --workers and --ray.")
        if (self.resume or self.save_frequency) and self.output is None:
            raise OptionError("resume and save_frequency need an output to work with.")


def as_paths(items: Sequence[Any]) -> list[FilePath]:
    """Paths, whether given one by one or in lists."""
    paths = [
        path for item in items for path in (item if isinstance(item, list | tuple) else [item])
    ]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"Expected a file's path, not {path!r:.60}; for text, use texts=.")
    return paths


def parse_size(size: Any) -> int | None:
    """Bytes. As for Docker and Slurm, K is 1,024."""
    if size is None:
        return None
    match = re.fullmatch(r"([0-9]{1,15}\.?[0-9]*) ?(?:([KMGT])I?)?B?", str(size).strip().upper())
    if not match or not float(match[1]):
        raise _refusal("max_memory", "a size such as 600M or 24G", size)
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def format_size(size: float) -> str:
    """Rounded up, as `parse_size` reads it."""
    return f"{-(-size // 2**20):.0f}M" if size < 10 * 2**30 else f"{-(-size // 2**30):.0f}G"


def _shard(shard: Any) -> tuple[int, int] | None:
    if shard is None:
        return None
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise _refusal("shard", "I/N with I from 1 to N, such as 2/8", shard)
    return int(match[1]), int(match[2])


def _tolerance(value: Any) -> float | None:
    if value in (None, False, True, "auto") and not isinstance(value, float):
        return DEFAULT_TOLERANCE if value else None
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < 1:
            return float(value)
    raise _refusal("until_converged", "a tolerance between 0 and 1, such as 0.02", value)


def _refusal(name: str, expected: str, value: object) -> OptionError:
    return OptionError(f"--{name.replace('_', '-')} takes {expected}, not {value!r:.60}.")
