"""What the user names -> sources: a file, a folder, a pipe, strings, or the built-in corpus."""

import itertools
import logging
import os
import re
import stat
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from imatrix.corpus.ahead import Ahead
from imatrix.corpus.conversations import is_conversation
from imatrix.corpus.files import TextFile, said
from imatrix.corpus.notes import Notes
from imatrix.corpus.records import Document, Fields
from imatrix.corpus.streams import BLOCK, Disk, NoTextError, Pipe, reading
from imatrix.errors import TextError
from imatrix.options.text import TextOptions

log = logging.getLogger(__name__)

BUILT_IN = "built-in corpus"
# Characters read before the model runs, shared among the files.
_CHECKED_CHARACTERS = 1 << 20
_CHECKED_IN_FOLDER = 200
# The characters that tell pipes and texts apart. Tiny texts count for more, so that few are taken.
_OPENING, _LEAST = 1 << 20, 100
# Files of a folder take turns from this many bytes, about eight chunks; smaller ones are joined.
_LARGE_FILE = 16384
_MOST_LANES = 32
_ABOUT_THE_FOLDER = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?", re.IGNORECASE)


@dataclass
class Source:
    """Each lane gives documents whose tokens are joined. The lanes share the source's turns."""

    name: str
    lanes: list[Callable[[], Iterator[Document]]]
    notes: Notes | None
    files: list[TextFile] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    #: Whether a conversation that the model's template cannot take is used as plain text.
    lenient: bool = False
    #: Gives the start of the text and keeps it for the run, where no regular file holds it.
    opening: Callable[[], Iterable[str]] | None = None

    def tell_fields(self) -> None:
        if self.notes:
            self.notes.tell_fields()

    @property
    def characters(self) -> float | None:
        known = [file.characters for file in self.files if file.characters is not None]
        return sum(known) if known and len(known) == len(self.files) else None


def from_names(names: Sequence[str | os.PathLike[str]], options: TextOptions) -> list[Source]:
    """A source for each name. A file that is named twice, or also by its folder, counts once."""
    sources = []
    seen: set[str] = set()
    budget = _budget(len(names))
    for name in (os.fspath(name) for name in names):
        if not name or "\0" in name:
            raise TextError(f"{name!r} is not a file's name; give a file, a folder or -.")
        path = Path(name).expanduser() if name.startswith(("~/", "~\\")) else Path(name)
        identity = name if name == "-" else os.path.realpath(path)
        source = None
        if identity not in seen:
            seen.add(identity)
            with reading(name):
                if name == "-":
                    source = _standard_input(options)
                elif path.is_dir():
                    source = _folder(path, options, seen)
                else:
                    source = _file(path, options, budget)
        if source:
            source.tell_fields()
            sources.append(source)
        else:
            log.warning("%s is given more than once, and is read once.", name)
    return sources


def from_texts(texts: Any, options: TextOptions) -> Source:
    """Strings, lists of messages or records."""
    if isinstance(texts, str | bytes | Mapping) or is_conversation(texts):
        texts = [texts]
    if not isinstance(texts, Iterable) and not hasattr(texts, "__getitem__"):
        raise TextError(f"texts is {type(texts).__name__}; give an iterable of strings.")
    if hasattr(texts, "columns"):  # Iterating over a data frame gives the names of its columns.
        raise TextError("texts is a table; give a list of the strings in one of its columns.")
    notes = Notes("texts", options.fields)
    begun: list[Iterator[Document]] = []

    def documents() -> Iterator[Document]:
        if begun:
            return begun.pop()
        numbered = ((f"texts[{index}]", text) for index, text in enumerate(texts))
        return Fields(options.fields, notes).documents(numbered)

    def opening() -> Iterable[str]:
        rest = documents()
        ahead = Ahead(rest, lambda document: max(sum(map(len, said([document]))), _LEAST), _OPENING)
        begun.append(itertools.chain(ahead, rest))
        return _opening(partial(iter, ahead.items))

    return Source("texts", [documents], notes, opening=opening)


def built_in() -> Source:
    folder = resources.files("imatrix.data")
    names = [item.name for item in folder.iterdir()]
    paths = [Path(str(folder / n)) for n in sorted(names) if re.fullmatch(r"corpus-.*\.jsonl", n)]
    if not paths:
        raise TextError("The built-in corpus is missing; install imatrix again, or give -f TEXT.")
    files = [TextFile(Disk(path), path.name, TextOptions(), Notes(BUILT_IN)) for path in paths]
    for file in files:
        file.check(_CHECKED_CHARACTERS)
    return Source(BUILT_IN, [partial(_joined, files)], None, files, paths, lenient=True)


def _standard_input(options: TextOptions) -> Source:
    stream = getattr(sys.stdin, "buffer", None)
    if stream is None:
        raise TextError("There is no standard input to read; name a file in place of -.")
    return _pipe("stdin", _alone(Pipe(stream), "standard input", options), [])


def _file(path: Path, options: TextOptions, budget: int) -> Source:
    if not stat.S_ISREG(path.stat().st_mode):  # A named pipe, or the shell's <(command).
        stream = path.open("rb")
        weakref.finalize(pipe := Pipe(stream), stream.close)
        return _pipe(_name(path), _alone(pipe, str(path), options), [path])
    file = _alone(Disk(path), str(path), options)
    file.check(budget)
    return Source(_name(path), [file.documents], file.notes, [file], [path])


def _alone(store: Disk | Pipe, label: str, options: TextOptions) -> TextFile:
    return TextFile(store, label, options, Notes(label, options.fields))


def _pipe(name: str, file: TextFile, paths: list[Path]) -> Source:
    file.check(BLOCK)
    opening = partial(_opening, file.documents)
    return Source(name, [file.documents], file.notes, [file], paths, opening=opening)


def _opening(documents: Callable[[], Iterator[Document]]) -> Iterable[str]:
    return Ahead(said(documents()), lambda piece: max(len(piece), _LEAST), _OPENING).items


def _folder(folder: Path, options: TextOptions, seen: set[str]) -> Source | None:
    found = list(_walk(folder, os.path.realpath(folder), set()))
    wanted = [
        (path, identity)
        for path, identity in found
        if not (path.parent == folder and _ABOUT_THE_FOLDER.fullmatch(path.name))
    ] or found
    fresh, notes = {}, Notes(str(folder), options.fields)
    for path, identity in wanted:
        if identity not in seen:
            seen.add(identity)
            fresh[path] = TextFile(Disk(path), str(path), options, notes)
    if wanted and not fresh:
        return None

    # Checking every file would make a short run wait for a large folder. `_joined` does the rest.
    files: list[TextFile] = []
    faults: list[NoTextError] = []
    for file in fresh.values():
        try:
            if len(files) < _CHECKED_IN_FOLDER:
                file.check(_budget(len(fresh)))
            files.append(file)
        except NoTextError as fault:
            faults.append(fault)
    if not files:
        cause = f": {faults[0]}" if faults else "; put some in it, or name another."
        raise TextError(f"The folder {folder} has no text files{cause}")
    if faults:
        log.warning("Leaving out %d of the files in %s. %s", len(faults), folder, faults[0])

    large = [file for file in files if file.store.measure() >= _LARGE_FILE]
    small = [file for file in files if file.store.measure() < _LARGE_FILE]
    count = min(max(len(large), 1), _MOST_LANES)
    order = {file: index for index, file in enumerate(files)}
    lanes = [sorted(large[i::count] + small[i::count], key=order.__getitem__) for i in range(count)]
    paths = [path for path, file in fresh.items() if file in order]
    return Source(_name(folder), [partial(_joined, lane) for lane in lanes], notes, files, paths)


def _walk(folder: Path, real: str, entered: set[str]) -> Iterator[tuple[Path, str]]:
    """(path, real path) of the regular files that are not hidden, in the order of their names."""
    if real in entered:  # A link can lead in a circle.
        return
    entered.add(real)
    with reading(str(folder)), os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith("."):
            continue
        target = os.path.realpath(entry) if entry.is_symlink() else f"{real}{os.sep}{entry.name}"
        with reading(entry.path):
            is_folder = entry.is_dir()
        if is_folder:
            yield from _walk(Path(entry), target, entered)
        elif entry.is_file():
            yield Path(entry), target


def _joined(files: Iterable[TextFile]) -> Iterator[Document]:
    for file in files:
        try:
            yield from file.documents()
        except NoTextError as fault:
            file.notes.warn("Leaving out files that are not text.", str(fault))


def _budget(files: int) -> int:
    return max(_CHECKED_CHARACTERS // max(files, 1), BLOCK)


def _name(path: Path) -> str:
    """Without directories, and fit to be stored as UTF-8 whatever the file system allowed."""
    name = path.name if path.name not in ("", "..") else path.resolve().name
    return name.encode(errors="replace").decode()
