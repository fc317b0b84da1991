"""A release's settings as a TOML file: those that the user gives, and those that it publishes."""

import contextlib
import dataclasses
import difflib
import os
import re
import shutil
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from imatrix import families
from imatrix.encode.tensor_types import require_types
from imatrix.errors import ImatrixError, OptionError
from imatrix.formats import hub
from imatrix.ggml_types import TYPE_NAMES
from imatrix.options.catalog import GROUPS, options_of
from imatrix.options.plan import PlanOptions, Size
from imatrix.options.recipe import Recipe, read_option_text
from imatrix.options.run import Launch
from imatrix.options.text import TextOptions, TextSource
from imatrix.options.values import FilePath

#: A key's keyword in the library. `file` is taken by the tables, so text is named by `files`.
_KEYS = {
    (declared.long_flag or "")[2:]: keyword
    for keyword, declared in options_of("release").items()
    if declared.long_flag and keyword not in ("config", "files", "prune_layers")
} | {"model": "model", "output": "output", "files": "files"}
_OF_A_FILE = {"type": "type", "size": "size", "name": "name"} | {
    key: keyword
    for key, keyword in _KEYS.items()
    if keyword in (*Recipe.declarations(), "refine", *PlanOptions.declarations())
    and keyword != "sensitivities"
}
_OF_A_TEXT = {key: word for key, word in _KEYS.items() if word in TextOptions.declarations()}
_INPUTS = (
    "imatrix", "files", "test_files", "tensor_type_file", "chat_template_file", "card_template",
    "model_draft", "llama_cpp", "converter_python",
)  # fmt: skip
_PATHS = (*_INPUTS, "model", "output", "sensitivities")
_HEADER = re.compile(r"\s*\[\[\s*[\"']?file[\"']?\s*\]\]")


@dataclasses.dataclass(frozen=True)
class Table:
    """The top of a config file, or one of its [[file]] tables, as keywords."""

    keywords: dict[str, Any]
    path: Path | None = None
    number: int = 0  # Of the [[file]], from 1.
    lines: Mapping[int, str] = dataclasses.field(default_factory=dict)

    def place(self, key: str = "") -> str:
        setting = re.compile(rf"\s*\[*[\"']?{re.escape(key)}[\"']?\s*[=.\]]")
        found = [number for number, line in self.lines.items() if key and setting.match(line)]
        line = next(iter(found or self.lines), 1)
        return f"{self.path}, line {line}" + (f", in [[file]] {self.number}" if self.number else "")

    def require_tensor_types(self, launch: Launch) -> None:
        """Only the engine knows whether a name that we do not know is misspelt."""
        for key in ("tensor-type", "output-tensor-type", "token-embedding-type"):
            if value := self.keywords.get(_KEYS[key]):
                with self.placing(key, value):
                    require_types(Recipe.of({_KEYS[key]: value}, type="Q8_0"), launch)

    @contextlib.contextmanager
    def placing(self, key: str = "", value: object = None) -> Iterator[None]:
        """Says of a refusal in the block where its cause stands, and what may have been meant."""
        try:
            yield
        except ImatrixError as error:
            if self.path is None:
                raise
            # A message that refuses a word lists those that it would take.
            listed = re.findall(r"[\w+-]+", str(error).partition(" of ")[2].partition(", not ")[0])
            known = {"type": TYPE_NAMES, "only-types": [*listed, *families.BY_NAME]}.get(
                key, listed
            )
            words = value if isinstance(value, list) else [value]
            guesses = (_nearest(re.split("[=,]", str(word))[-1], known) for word in words if word)
            guess = next(filter(None, guesses), "")
            raise type(error)(f"{self.place(key)}: {error}{guess}") from None


def read(file: FilePath) -> tuple[Table, list[Table]]:
    """Each key and each value has then been checked by itself."""
    path = Path(file)
    text = read_option_text("--config", path)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "; put a path with backslashes in single quotes" if "\\" in str(error) else ""
        raise OptionError(f"--config {path} cannot be read: {error}{hint}.") from None
    sections: list[dict[int, str]] = [{}]
    for number, line in enumerate(text.split("\n"), 1):
        if _HEADER.match(line):
            sections.append({})
        sections[-1][number] = line
    top = Table({}, path, 0, sections[0])
    listed = document.pop("file", [])
    if isinstance(listed, dict):
        raise OptionError(f"{top.place('file')}: a model's table begins with [[file]], not [file].")
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        document.setdefault("files", listed)  # The long option for text, where there is no table.
        listed = []
    _fill(top, document, _KEYS)
    tables = []
    for number, values in enumerate(listed, 1):
        table = Table({}, path, number, sections[min(number, len(sections) - 1)])
        _fill(table, values, _OF_A_FILE)
        if len(values.keys() & {"type", "size", "fit-in"}) != 1:
            raise OptionError(f"{table.place()}: give either a type or a size, or else fit-in.")
        tables.append(table)
    return top, tables


def written(top: Mapping[str, Any], files: list[dict[str, Any]]) -> str:
    """From keywords, as `read` would give them."""
    keys = {keyword: key for key, keyword in _KEYS.items()}

    def spelled(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {keys.get(word, word): spelled(each) for word, each in value.items()}
        if isinstance(value, str):  # A name on disk need not be Unicode.
            return value.encode(errors="replace").decode()
        return list(map(spelled, value)) if isinstance(value, list | tuple) else value

    opening = "# To make these files again: imatrix release --config THIS-FILE -o FOLDER\n"
    tables = (f"[[file]]\n{tomli_w.dumps(spelled(each))}" for each in files)
    return "\n".join([opening, tomli_w.dumps(spelled(top)), *tables])


def _fill(table: Table, values: Mapping[str, Any], keys: Mapping[str, str]) -> None:
    for key, value in values.items():
        if key not in keys:
            remedy = _nearest(key, keys) or " See `imatrix release --help` for the keys."
            if key in _KEYS:
                remedy = " It holds for the whole release, so put it above the first [[file]]."
            elif key in _OF_A_FILE:
                remedy = " It belongs in a [[file]] table."
            raise OptionError(f"{table.place(key)}: there is no key {key!r:.60} here.{remedy}")
        with table.placing(key, value):
            table.keywords[keys[key]] = _checked(keys[key], value, table)


def _checked(keyword: str, value: Any, table: Table) -> Any:
    if keyword in _PATHS:
        value = _located(keyword, value, table)
    if keyword in ("type", "name") and not isinstance(value, str):
        raise OptionError(f"{keyword} takes one text in quotes, not {value!r:.60}.")
    if keyword in ("size", "sizes"):
        for size in value if keyword == "sizes" and isinstance(value, list) else [value]:
            Size.of(size)
    for group in GROUPS["release"]:
        if keyword in group.declarations():
            group.normal(keyword, value)
    return value


def _located(keyword: str, value: Any, table: Table) -> Any:
    """Paths are relative to the config file."""
    assert table.path
    if isinstance(value, list) and keyword in ("files", "test_files", "tensor_type_file"):
        return [_located(keyword, each, table) for each in value]
    if isinstance(value, dict) and "path" in value and keyword in ("files", "test_files"):
        own = dataclasses.replace(table, keywords={})
        _fill(own, {key: each for key, each in value.items() if key != "path"}, _OF_A_TEXT)
        return TextSource(_located(keyword, value["path"], table), **own.keywords)
    if not isinstance(value, str) or not value or "\0" in value:
        raise OptionError(f"Expected a path in quotes, not {value!r:.60}.")
    if hub.SCHEME.match(value):
        return value
    path = os.path.join(table.path.parent, os.path.expanduser(value))  # noqa: PTH111, PTH118
    if os.path.lexists(path) or keyword in ("output", "sensitivities"):
        return path
    if keyword == "converter_python" and shutil.which(value):
        return value
    if keyword == "model":  # It may be OWNER/REPO. Otherwise, whoever reads it will say.
        return f"hf://{value}" if hub.Address.of(f"hf://{value}") else path
    beside = [each.name for each in Path(path).parent.glob("*")]
    raise OptionError(f"{path} does not exist.{_nearest(Path(path).name, beside)}")


def _nearest(word: str, known: Collection[str]) -> str:
    """A sentence, or nothing if the word is right or nothing is near it."""
    by_lower = {name.lower(): name for name in known}
    found = difflib.get_close_matches(word.lower(), by_lower, 1)
    return f" Did you mean {by_lower[found[0]]!r}?" if found and by_lower[found[0]] != word else ""
