"""How llama.cpp loads and runs a model, under llama.cpp's own names. Needs no engine."""

import csv
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from imatrix.errors import OptionError

ALL_LAYERS = -2  # As on llama.cpp's command line, where -1 means auto.
_INT32_MAX = 2**31 - 1
_MAX_DEVICES = 16  # llama_max_devices()
_MAX_LAYERS = 4096  # Far above any model: each layer kept on the CPU costs a pattern.
_KV_BYTES = 127  # The room for a key, or a text, in llama_model_kv_override.

SPLIT_MODES = ("none", "layer", "row", "tensor")
LOAD_MODES = ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")
LAZY_MODES = ("off", "auto", "on")
FLASH_ATTN = ("auto", "off", "on")
NUMA = ("distribute", "isolate", "numactl")
ROPE_SCALING = ("none", "linear", "yarn")
CACHE_TYPES = ("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")

_SYNONYMS = {
    **dict.fromkeys(("true", "enabled", "1"), "on"),
    **dict.fromkeys(("false", "disabled", "0"), "off"),
    "-1": "auto",
}
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_DENSE = r"\.ffn_(up|down|gate)\."

# Each reader takes what a user may give, returns its one normal form, and accepts that form too.
# Its ValueError says what was expected.
Reader = Callable[[Any], Any]


def _integer(lowest: int, highest: int = _INT32_MAX) -> Reader:
    def read(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = lowest - 1
        if not lowest <= number <= highest:
            limit = "up" if highest == _INT32_MAX else f"to {highest}"
            raise ValueError(f"a whole number from {lowest} {limit}")
        return number

    return read


def _real(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("a number")
    return number


def _amount(value: Any) -> float:
    if (number := _real(value)) < 0:
        raise ValueError("a number that is not negative")
    return number


def _switch(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def _choice(names: Iterable[str]) -> Reader:
    def read(value: Any) -> str:
        name = str(value).lower()
        if (name := _SYNONYMS.get(name, name)) not in names:
            raise ValueError("one of " + ", ".join(names))
        return name

    return read


def _layers(value: Any) -> int | None:
    if value in ("auto", "-1", -1):
        return None
    try:
        return ALL_LAYERS if value == "all" else max(_integer(-_INT32_MAX)(value), ALL_LAYERS)
    except ValueError:
        raise ValueError("a number of layers, auto or all") from None


def _several(read_one: Reader, split: Callable[[str], list[str]], most: int = 4096) -> Reader:
    """Reads one value, a list of values, or texts that each hold several."""

    def read(value: Any) -> tuple[Any, ...]:
        items: list[Any] = []
        for item in (
            value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        ):
            items += split(item) if isinstance(item, str) else [item]
        if len(items) > most:
            raise ValueError(f"at most {most} values")
        return tuple(read_one(item) for item in items)

    return read


def _commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _shares(text: str) -> list[str]:
    return re.split("[,/]+", text)


def _rules(text: str) -> list[str]:
    # A comma separates rules only after a buffer's name: a pattern may hold one, as in {1,2}.
    return [rule.strip() for rule in re.findall(r"([^=]*=[^,]*|[^=]+),?", text)] or [""]


def _row(text: str) -> list[str]:
    try:
        return next(csv.reader([text])) or [""]
    except csv.Error:
        raise ValueError("KEY=TYPE:VALUE on one line, or in double quotes") from None


def _name(value: Any) -> str:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise ValueError("names with commas between them")
    return value


def _server(value: Any) -> str:
    if not re.fullmatch(r"[\w.-]+:\d{1,5}", str(value)):
        raise ValueError("HOST:PORT")
    return str(value)


def _tensor_rule(value: Any) -> str:
    pattern, equals, buffer = str(value).partition("=")
    if not (equals and buffer):
        raise ValueError("PATTERN=BUFFER, such as exps=CPU")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"a regular expression before the = ({error})") from None
    return str(value)


def _kv_override(value: Any) -> tuple[str, bool | int | float | str]:
    readers: dict[str, Reader] = {
        "int": _integer(-(2**63), 2**63 - 1),
        "float": _real,
        "bool": {"true": True, "false": False}.__getitem__,
        "str": str,
    }
    try:
        if isinstance(value, str):
            key, _, typed = value.partition("=")
            kind, text = typed.split(":", 1)
        else:
            key, given = value
            kind = type(given).__name__
            text = str(given).lower() if kind == "bool" else given
        result = readers[kind](text)
        if not key or max(len(key.encode()), len(str(result).encode())) > _KV_BYTES:
            raise ValueError
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(
            f"KEY=TYPE:VALUE, with TYPE int, float, bool or str, up to {_KV_BYTES} bytes a side"
        ) from None
    return key, result


def _kv_overrides(value: Any) -> tuple[Any, ...]:
    pairs = value.items() if isinstance(value, Mapping) else value
    return tuple(_several(_kv_override, _row)(pairs))


def _option(default: Any, read: Reader, *, results: bool = False) -> Any:
    return field(default=default, metadata={"read": read, "results": results})


_names = _several(_name, _commas, _MAX_DEVICES)
_per_device = _several(_amount, _shares, _MAX_DEVICES)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Each field takes a Python value or llama.cpp's text for it, and None for its default.

    `n_gpu_layers` is a number, "all", or "auto" for as many as fit. `fit_target` is the MiB
    to leave free on each device. `override_kv` may be a mapping.
    """

    n_gpu_layers: int | None = _option(None, _layers)
    cpu_moe: bool = _option(False, _switch)
    n_cpu_moe: int = _option(0, _integer(0, _MAX_LAYERS))
    n_cpu_ffn: int = _option(0, _integer(0, _MAX_LAYERS))
    override_tensor: Sequence[str] = _option((), _several(_tensor_rule, _rules))
    device: Sequence[str] = _option((), _names)
    split_mode: str = _option("layer", _choice(SPLIT_MODES))
    tensor_split: Sequence[float] = _option((), _per_device)
    main_gpu: int = _option(0, _integer(-1))
    fit_target: Sequence[float] = _option((1024.0,), _per_device)
    rpc: Sequence[str] = _option((), _several(_server, _commas, _MAX_DEVICES))
    no_op_offload: bool = _option(False, _switch)
    no_kv_offload: bool = _option(False, _switch)
    no_host: bool = _option(False, _switch)

    batch_size: int | None = _option(None, _integer(1))
    ubatch_size: int | None = _option(None, _integer(1))
    load_mode: str = _option("auto", _choice(LOAD_MODES))
    lazy_mode: str = _option("auto", _choice(LAZY_MODES))
    numa: str | None = _option(None, _choice(NUMA))
    check_tensors: bool = _option(False, _switch)

    flash_attn: str = _option("auto", _choice(FLASH_ATTN), results=True)
    cache_type_k: str = _option("f16", _choice(CACHE_TYPES), results=True)
    cache_type_v: str = _option("f16", _choice(CACHE_TYPES), results=True)
    override_kv: Sequence[tuple[str, Any]] = _option((), _kv_overrides, results=True)
    rope_scaling: str | None = _option(None, _choice(ROPE_SCALING), results=True)
    rope_freq_base: float | None = _option(None, _amount, results=True)
    rope_freq_scale: float | None = _option(None, _amount, results=True)
    yarn_orig_ctx: int | None = _option(None, _integer(0), results=True)
    yarn_ext_factor: float | None = _option(None, _real, results=True)
    yarn_attn_factor: float | None = _option(None, _real, results=True)
    yarn_beta_fast: float | None = _option(None, _real, results=True)
    yarn_beta_slow: float | None = _option(None, _real, results=True)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            try:
                normal = option.default if value is None else option.metadata["read"](value)
            except ValueError as expected:
                flag = "--" + option.name.replace("_", "-")
                raise OptionError(f"{flag} takes {expected}, not {value!r:.80}.") from None
            object.__setattr__(self, option.name, option.default if normal == () else normal)
        if "none" in self.device and len(self.device) > 1:
            raise OptionError("--device takes either none or the devices to use, not both.")

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> Self:
        """Removes this class's fields from `keywords`, and makes the options of them."""
        names = [option.name for option in fields(cls) if option.name in keywords]
        return cls(**{name: keywords.pop(name) for name in names})

    def given(self) -> dict[str, Any]:
        """What differs from the defaults, as JSON holds it: keywords that give equal options."""
        return {
            option.name: _as_lists(value)
            for option in fields(self)
            if (value := getattr(self, option.name)) != option.default
        }

    def affecting_results(self) -> dict[str, Any]:
        """The part of `given` that changes what is computed, rather than where or in what steps."""
        names = {option.name for option in fields(self) if option.metadata["results"]}
        return {name: value for name, value in self.given().items() if name in names}

    def tensor_rules(self) -> list[tuple[str, str]]:
        """(pattern, buffer name) for tensors that leave their layer. The first match wins."""
        rules = [(rule.partition("=")[0], rule.partition("=")[2]) for rule in self.override_tensor]
        if self.cpu_moe:
            rules.append((_EXPERTS, "CPU"))
        for layers, pattern in ((self.n_cpu_moe, _EXPERTS), (self.n_cpu_ffn, _DENSE)):
            rules += [(rf"blk\.{layer}{pattern}", "CPU") for layer in range(layers)]
        return rules


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value
