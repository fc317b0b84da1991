"""What only collecting can be asked."""

import contextlib
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from imatrix.errors import OptionError
from imatrix.options.declaring import Group, Value, option
from imatrix.options.run import ENDLESS, RunOptions
from imatrix.options.values import PATH, PATHS, SWITCH, FilePath, as_given, choice, integer

DEFAULT_TOLERANCE = 0.03

_COUNT = integer(0, 1 << 31)
_FORMAT = choice(("gguf", "dat"))._replace(cli=Literal["gguf", "dat"])
_content = partial(option, panel="What is collected", results=True)
_long = partial(option, panel="Long runs")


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


class WeightOptions(Group):
    """The weights that run only on request."""

    # fmt: off
    process_output: bool = _content(
        "--process-output", SWITCH, "Collect for the output head too.", False, llama="")
    model_draft: FilePath | None = _content(
        "--model-draft -md FILE", PATH, "The NextN layer, where it is a file of its own.",
        llama="--spec-draft-model $SPEC_DRAFT_MODEL", results=False)
    # fmt: on


class SumOptions(WeightOptions):
    """What is summed, and on which machines."""

    # fmt: off
    ppl: bool = _content(
        "--ppl", SWITCH, "Also report perplexity, which costs the output head.", False,
        llama="/ --no-ppl")
    ray: str | None = _long(
        "--ray ADDRESS", Value(as_given, "str"), "Collect on this Ray cluster; local starts one.")
    # fmt: on


class LengthOptions(Group):
    """For a text that is given whole: when to stop, and how often to save."""

    # fmt: off
    until_converged: float | None = _long(
        "--until-converged [TOL]", Value(_tolerance, "bool | float | str"),
        "Stop collecting once the experts are covered and the error left is under TOL. "
        "Default: 0.03.", results=True)
    output_frequency: int = _long(
        "--output-frequency N", _COUNT,
        "Save every N chunks, if that is cheap enough. Default: 10.", 10, llama="-ofreq")
    # fmt: on


class ShardOptions(Group):
    # fmt: off
    shard: tuple[int, int] | None = _long(
        "--shard I/N", Value(_shard, "str | tuple[int, int]"),
        "Only the I-th of N shares of the chunks; merged, they equal one run.", results=True)
    # fmt: on


class OutputOptions(Group):
    """For an imatrix that is the user's to name."""

    # fmt: off
    output: FilePath | None = option(
        "-o --output FILE", PATH, "Where the imatrix goes. The command's default: imatrix.gguf.",
        llama="--output-file")
    output_format: str | None = option(
        "--output-format FORMAT", _FORMAT, "gguf or dat. Default: by the output's suffix.",
        llama="")
    in_file: Sequence[FilePath] = _content(
        "--in-file FILE", PATHS, "An imatrix to add the result to; repeatable.", (), results=False)
    save_frequency: int = _long(
        "--save-frequency N", _COUNT, "Keep a copy, OUTPUT.at_K, every N chunks.", 0, llama="")
    # fmt: on


class CollectOptions(OutputOptions, ShardOptions, LengthOptions, SumOptions, RunOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "nextn", bool(self.nextn or self.model_draft))
        if self.shard and self.until_converged:
            raise OptionError(
                "--shard cannot be combined with --until-converged, since each shard would stop "
                "at another point; give --chunks."
            )
        if self.engine.rpc and self.ray:
            raise OptionError("An --rpc server serves one worker; leave out --workers and --ray.")
        if self.save_frequency and self.output is None:
            raise OptionError("save_frequency needs an output to work with.")

    def chunk_numbers(self, available: int = ENDLESS) -> range:
        index, count = self.shard or (1, 1)
        return super().chunk_numbers(available)[index - 1 :: count]
