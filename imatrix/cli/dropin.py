"""Turns a llama-imatrix command line into one of ours."""

import configparser
import csv
import logging
import os
import re
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path

from imatrix.cli.dropin_flags import BY_SPELLING, FLAGS, Fate, Flag
from imatrix.cli.llama_flags import refuse_fork_flags
from imatrix.cli.sources import PER_SOURCE
from imatrix.cli.streams import fail
from imatrix.errors import OptionError
from imatrix.formats import hub
from imatrix.options.recipe import read_option_file

log = logging.getLogger(__name__)

Environment = MutableMapping[str, str]

_ON = ("on", "enabled", "true", "1")
_OFF = ("off", "disabled", "false", "0")
_TRACE = 4  # The verbosity from which llama-imatrix shows the engine's whole log.
# The lowest value that is not llama.cpp's way to ask for the default.
_LOWEST = {
    "--chunks": 0,
    "--from-chunk": 1,
    "--save-frequency": 1,
    "--threads": 1,
    "--threads-batch": 1,
    "--ubatch-size": 1,
}
_BY_VARIABLE = {flag.variable: flag for flag in FLAGS if flag.variable}


class _Settings:
    """The last word on each flag, by its first spelling. A switch's value is on or off."""

    def __init__(self) -> None:
        self.values: dict[str, list[str]] = {}
        self.origins: dict[str, str] = {}
        self.ours: list[str] = []  # Options that llama-imatrix lacks, as they were typed.
        # Those of them that belong to a source, by the number of -f before them.
        self.after_file: dict[int, list[str]] = {}

    def put(self, flag: Flag, value: str, origin: str) -> None:
        if flag.name == "--rope-scale":  # One setting with two flags: the later one wins.
            flag = BY_SPELLING["--rope-freq-scale"]
            value = _reciprocal(value, origin)
        earlier = self.values.get(flag.name, []) if flag.repeats else []
        self.values[flag.name] = [*earlier, value]
        self.origins[flag.name] = origin
        if flag.name in _LOWEST and _number(value, origin) < _LOWEST[flag.name]:
            del self.values[flag.name]

    def get(self, name: str) -> str | None:
        return self.values[name][-1] if name in self.values else None

    def on(self, name: str) -> bool:
        return self.get(name) in _ON

    def off(self, name: str) -> bool:
        return self.get(name) in _OFF

    def active(self, fate: Fate) -> Iterator[Flag]:
        for name in self.values:
            flag = BY_SPELLING[name]
            if flag.fate is fate and (flag.values or self.on(name)):
                yield flag

    def arguments(self, *flags: Flag) -> list[str]:
        # Joined by "=", so that no value can be taken for an option.
        words = []
        for flag in flags:
            placed = self.after_file if flag.name == "--file" else {}
            words += placed.get(0, [])
            for count, value in enumerate(self.values.get(flag.name, []), 1):
                words += [f"{flag.name}={value}" if flag.values else flag.name]
                words += placed.get(count, [])
        return words


def translate(argv: Sequence[str], environment: Environment = os.environ) -> list[str]:
    """The arguments of the command that does what llama-imatrix would do with `argv`.

    Like llama-imatrix, it reads llama.cpp's config.ini, then LLAMA_ARG_* variables, then `argv`.
    --hf-token and --offline become the Hub's own variables in `environment`.
    """
    refuse_fork_flags(argv, BY_SPELLING)
    settings = _Settings()
    for key, value, origin in (*_configured(environment), *_exported(environment)):
        _put_named(settings, key, value, origin)
    _put_arguments(settings, list(argv))

    if settings.on("--help"):
        return ["--help"] if len(argv) == 1 else ["collect", "--help"]
    if settings.on("--version"):
        return ["--version"]
    if settings.on("--list-devices"):
        return ["collect", *settings.arguments(BY_SPELLING["--rpc"]), "--list-devices"]
    if refused := next(settings.active(Fate.REFUSED), None):
        raise OptionError(f"{settings.origins[refused.name]} is not supported: {refused.advice}.")
    for flag in settings.active(Fate.NOTED):
        log.warning("%s has no effect here: %s.", settings.origins[flag.name], flag.advice)

    in_files = [path for row in settings.values.get("--in-file", []) for path in _paths(row)]
    if settings.on("--show-statistics"):
        if len(in_files) != 1:
            raise OptionError("--show-statistics takes one file, given with --in-file.")
        return ["inspect", *settings.ours, "--", *in_files]
    if settings.get("--file") is not None:
        earlier = [f"--in-file={path}" for path in in_files]
        ours = [word for word in settings.ours if word.partition("=")[0] not in PER_SOURCE]
        return ["collect", *_collecting(settings, environment), *earlier, *ours]
    if not in_files:
        raise OptionError(
            "Give a text with -f, or files to merge with --in-file; "
            "`imatrix collect -m MODEL` uses the built-in corpus."
        )
    settings.values.setdefault("--output", ["imatrix.gguf"])
    shared = [BY_SPELLING[name] for name in ("--output", "--output-format", "--ctx-size")]
    if idle := [flag.name for flag in settings.active(Fate.KEPT) if flag not in shared]:
        log.info("Without -f this only merges, and needs no %s.", ", ".join(idle))
    return ["merge", "--union", *settings.arguments(*shared), *settings.ours, "--", *in_files]


def _collecting(settings: _Settings, environment: Environment) -> list[str]:
    values = settings.values
    if repository := settings.get("--hf-repo"):
        if "--model" in values:
            origin = settings.origins["--hf-repo"]
            raise OptionError(f"Give the model with -m or {origin}, not both.")
        if file := settings.get("--hf-file"):
            repository = f"{repository}/{file}"
        model = f"hf://{repository}"
        address = hub.Address.of(model)
        if address and not address.type:  # Our own commands would take the most precise file.
            model = f"{address.repository}:{hub.USUAL}"
        values["--model"] = [model]
    if token := settings.get("--hf-token"):
        environment["HF_TOKEN"] = token
    if settings.on("--offline"):
        environment["HF_HUB_OFFLINE"] = "1"
    if "--threads-batch" in values:  # Collecting is all batches.
        values["--threads"] = values["--threads-batch"]
    if (level := settings.get("--verbosity")) and _number(level, "--verbosity") >= _TRACE:
        values["--verbose"] = ["on"]
    if settings.off("--fit") and settings.get("--n-gpu-layers") in (None, "auto", "-1"):
        values["--n-gpu-layers"] = ["all"]
    if settings.on("--direct-io"):
        values.setdefault("--load-mode", ["dio"])
    if settings.on("--mlock"):
        values.setdefault("--load-mode", ["mlock" if settings.off("--mmap") else "mmap+mlock"])
    if settings.off("--mmap"):
        values.setdefault("--load-mode", ["none"])

    if len(values["--file"]) > 1:
        log.warning("Collecting from every -f, where llama-imatrix reads only the last.")
    if "--ppl" not in values:
        log.info("Perplexity is not computed unless you add --ppl.")
    undone = [f"--no-{name}" for name in ("op-offload", "kv-offload") if settings.off(f"--{name}")]
    return [*settings.arguments(*settings.active(Fate.KEPT)), *undone]


def _put_arguments(settings: _Settings, words: list[str]) -> None:
    while words:
        word = words.pop(0)
        spelling, joined, value = word.partition("=")
        if spelling.startswith("--"):
            spelling = spelling.replace("_", "-")
        if joined:
            words.insert(0, value)
        flag = BY_SPELLING.get(spelling)
        following = words[0] if words else "--"
        if spelling == "--shard" and re.fullmatch(r"\d+/\d+", following):
            flag = None  # Our share of the chunks, not llama.cpp's further part of a model.

        if flag is None and spelling.startswith("--") and spelling != "--":
            # The command itself takes it or refuses it.
            has_value = joined or not following.startswith("-")
            word = f"{spelling}={words.pop(0)}" if has_value else spelling
            settings.ours.append(word)
            if spelling in PER_SOURCE:
                files = len(settings.values.get("--file", ()))
                settings.after_file.setdefault(files, []).append(word)
        elif flag is None or (joined and not flag.values):
            fail(f"{word} is no option of llama-imatrix; see imatrix collect --help.", 2)
        elif not flag.values:
            settings.put(flag, "off" if spelling in flag.opposites else "on", spelling)
        elif flag.name == "--flash-attn" and re.match(r"-\D", following):
            settings.put(flag, "on", spelling)  # It was a switch in earlier releases.
        elif len(words) < flag.values:
            fail(f"{spelling} needs a value.", 2)
        else:
            settings.put(flag, " ".join(words[: flag.values]), spelling)
            del words[: flag.values]


def _put_named(settings: _Settings, key: str, value: str, origin: str) -> None:
    """Takes a setting by its variable's name, or by a flag's without the dashes."""
    spelling = next((each for each in (f"--{key}", f"-{key}") if each in BY_SPELLING), key)
    flag = BY_SPELLING.get(spelling) or _BY_VARIABLE.get(key)
    if flag is None:
        return  # These places serve all of llama.cpp's programs.
    if not flag.values:
        value = "on" if (value in _ON) != (spelling in flag.opposites) else "off"
    if flag.fate in (Fate.KEPT, Fate.READ):
        log.info("Taking %s from %s.", flag.name, origin)
    settings.put(flag, value, origin)


def _exported(environment: Environment) -> Iterator[tuple[str, str, str]]:
    for variable, flag in _BY_VARIABLE.items():
        negated = variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")
        if flag.opposites and negated in environment:
            yield variable, "off", negated
        elif variable in environment:
            yield variable, environment[variable], variable


def _configured(environment: Environment) -> Iterator[tuple[str, str, str]]:
    if sys.platform == "win32":
        folders = [environment.get("PROGRAMDATA"), environment.get("APPDATA")]
    else:
        folders = ["/etc", environment.get("XDG_CONFIG_HOME") or "~/.config"]
    for folder in filter(None, folders):
        path = Path(os.path.expanduser(folder), "llama.cpp", "config.ini")  # noqa: PTH111
        parser = configparser.RawConfigParser(
            delimiters=["="], inline_comment_prefixes=[";", "#"], strict=False
        )
        parser.optionxform = str  # type: ignore[assignment]
        try:
            lines = read_option_file(path).decode("utf-8-sig").splitlines()
            # Keys before any heading are the default section's, and no value spans lines.
            parser.read_file(["[default]", *map(str.strip, lines)])
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, configparser.Error) as error:
            cause = " ".join(str(error).split())
            raise OptionError(f"Cannot read llama.cpp's settings in {path}: {cause}") from None
        for section in filter(parser.has_section, ("*", "default")):
            for key, value in parser.items(section):
                yield key, value, f"{key} in {path}"


def _paths(row: str) -> list[str]:
    try:
        return next(csv.reader([row])) or [row]
    except csv.Error:
        return [row]


def _number(value: str, origin: str) -> int:
    try:
        return int(value)
    except ValueError:
        fail(f"{origin} takes a whole number, not {value!r}.", 2)


def _reciprocal(value: str, origin: str) -> str:
    try:
        return repr(1 / float(value))
    except (ValueError, ZeroDivisionError):
        fail(f"{origin} takes a number above 0, not {value!r}.", 2)
