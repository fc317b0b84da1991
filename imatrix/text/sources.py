"""What the user names -> sources: files, folders, pipes, datasets, strings or our own corpus."""

import contextlib
import itertools
import logging
import os
import random
import re
import stat
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import resources
from pathlib import Path
from typing import Any

from imatrix.errors import TextError
from imatrix.formats import hub_datasets, provenance
from imatrix.options.text import LOCATING, TextOptions, TextSource
from imatrix.text import folders
from imatrix.text.ahead import Ahead, Kept
from imatrix.text.conversations import is_conversation
from imatrix.text.files import TextFile, said
from imatrix.text.mixing import SHUFFLED_CHARACTERS, shuffled
from imatrix.text.notes import Notes
from imatrix.text.records import Document, Fields
from imatrix.text.rendering import read_template
from imatrix.text.streams import BLOCK, Disk, NoTextError, Pipe, Store, find_encoding, reading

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
_REMOTE_LANES = 4  # Each costs a download before the run starts.
_DIGESTED_FILES = 8

Lane = Callable[[], Iterator[Document]]


@dataclass
class Source:
    """Each lane gives documents whose tokens are joined. The lanes share the source's turns."""

    name: str
    options: TextOptions
    lanes: list[Lane]
    notes: Notes | None
    files: list[TextFile] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    #: Whether a conversation that the model's template cannot take is used as plain text.
    lenient: bool = False
    #: Gives the start of the text and keeps it for the run, where no regular file holds it.
    opening: Callable[[], Iterable[str]] | None = None
    #: The documents of its first files, by which its content is known.
    parts: list[Lane] = field(default_factory=list)
    #: Of a dataset on the Hub.
    commit: str = ""
    #: Takes the place of a `name` that only messages may show.
    alias: str = ""

    def __post_init__(self) -> None:
        name = self.options.chat_template_file
        self.template = read_template(name) if name else None
        self.parts = self.parts or [file.documents for file in self.files[:_DIGESTED_FILES]]

    @property
    def public_name(self) -> str:
        return self.alias or self.name

    @cached_property
    def record(self) -> provenance.SourceRecord:
        content = []
        for part in self.parts:
            with contextlib.suppress(TextError):  # That shows when the run gets there, if it does.
                content.append(provenance.digest(said(part())))
        return {"name": self.public_name, "content": content}

    def documents(self) -> list[Iterator[Document]]:
        """Those of each lane, from the top."""
        if (seed := self.options.shuffle) is None:
            return [lane() for lane in self.lanes]
        room = SHUFFLED_CHARACTERS // len(self.lanes)
        return [shuffled(lane(), seed, room) for lane in self.lanes]

    def tell_fields(self) -> None:
        if self.notes:
            self.notes.tell_fields()

    @property
    def characters(self) -> float | None:
        known = [file.characters for file in self.files if file.characters is not None]
        return sum(known) if known and len(known) == len(self.files) else None


def from_names(names: Sequence[str | os.PathLike[str]], shared: TextOptions) -> list[Source]:
    """A source for each name. A file that is named twice, or also by its folder, counts once.

    Naming it again with other options of its own makes it another source.
    """
    sources = []
    budget = _budget(len(names))
    owns = [name.options if isinstance(name, TextSource) else {} for name in names]
    lent = any(own.get(key, ()) == getattr(shared, key) for own in owns for key in LOCATING)
    seen_with: dict[TextOptions, set[str]] = {}
    for name, own in zip((os.fspath(name) for name in names), owns, strict=True):
        if not name or "\0" in name:
            raise TextError(f"{name!r} is not a file's name; give a file, a folder or -.")
        options = shared.with_own(own)
        find_encoding(options.encoding)
        seen = seen_with.setdefault(shared if name == "-" else options, set())
        options = replace(options, borrowed=lent and not own.keys() & LOCATING)
        path = Path(name).expanduser() if name.startswith(("~/", "~\\")) else Path(name)
        remote = hub_datasets.address(name)
        identity = str(remote) if remote else name if name == "-" else os.path.realpath(path)
        source = None
        if identity not in seen:
            seen.add(identity)
            with reading(name):
                if remote:
                    source = _dataset(remote, options, budget)
                elif name == "-":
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
    notes = Notes("texts", options)
    begun: list[Iterator[Document]] = []

    def from_the_top() -> Iterator[Document]:
        numbered = ((f"texts[{index}]", text) for index, text in enumerate(texts))
        return Fields(options, notes).documents(numbered)

    def documents() -> Iterator[Document]:
        return begun.pop() if begun else from_the_top()

    def opening() -> Iterable[str]:
        rest = documents()
        ahead = Ahead(rest, lambda document: max(sum(map(len, said([document]))), _LEAST), _OPENING)
        begun.append(itertools.chain(ahead, rest))
        return _opening(partial(iter, ahead.items))

    parts: list[Lane] = [from_the_top] if isinstance(texts, Collection | Kept) else []
    return Source("texts", options, [documents], notes, opening=opening, parts=parts)


def built_in(options: TextOptions) -> Source:
    folder = resources.files("imatrix.data")
    names = sorted(item.name for item in folder.iterdir())
    main = [name for name in names if re.fullmatch(r"corpus-.*\.jsonl", name)]
    if not main:
        raise TextError("The built-in corpus is missing; install imatrix again, or give -f TEXT.")
    traces = [name for name in names if name == "reasoning.jsonl"]
    paths = [Path(str(folder / name)) for name in main + traces]
    files = [TextFile(Disk(path), path.name, TextOptions(), Notes(BUILT_IN)) for path in paths]
    for file in files:
        file.check(_CHECKED_CHARACTERS)

    def documents() -> Iterator[Document]:
        """The traces are spread evenly among the others, from near the start."""
        others, extra = list(_joined(files[: len(main)])), list(_joined(files[len(main) :]))
        gap = 1 + len(others) // max(len(extra), 1)
        for index, trace in enumerate(extra):
            others.insert(1 + index * gap, trace)
        return iter(others)

    return Source(BUILT_IN, options, [documents], None, files, paths, True, parts=[documents])


def _standard_input(options: TextOptions) -> Source:
    stream = getattr(sys.stdin, "buffer", None)
    if stream is None:
        raise TextError("There is no standard input to read; name a file in place of -.")
    return _pipe("stdin", _alone(Pipe(stream), "standard input", options), options, [])


def _file(path: Path, options: TextOptions, budget: int) -> Source:
    if not stat.S_ISREG(path.stat().st_mode):  # A named pipe, or the shell's <(command).
        stream = path.open("rb")
        weakref.finalize(pipe := Pipe(stream), stream.close)
        return _pipe(_name(path), _alone(pipe, str(path), options), options, [path])
    file = _alone(Disk(path), str(path), options)
    file.check(budget)
    return Source(
        _name(path), options, [partial(file.documents, options.shuffle)], file.notes, [file], [path]
    )


def _alone(store: Store, label: str, options: TextOptions) -> TextFile:
    return TextFile(store, label, options, Notes(label, options))


def _pipe(name: str, file: TextFile, options: TextOptions, paths: list[Path]) -> Source:
    file.check(BLOCK)
    opening = partial(_opening, file.documents)
    return Source(name, options, [file.documents], file.notes, [file], paths, opening=opening)


def _opening(documents: Callable[[], Iterator[Document]]) -> Iterable[str]:
    return Ahead(said(documents()), lambda piece: max(len(piece), _LEAST), _OPENING).items


def _folder(folder: Path, options: TextOptions, seen: set[str]) -> Source | None:
    wanted = folders.text_files(folder)
    fresh, notes = {}, Notes(str(folder), options)
    for path, identity in wanted.items():
        if identity not in seen:
            seen.add(identity)
            fresh[path] = TextFile(Disk(path), str(path), options, notes)
    if wanted and not fresh:
        return None

    files = _checked(list(fresh.values()), f"The folder {folder}", _CHECKED_IN_FOLDER)
    kept = set(files)
    paths = [path for path, file in fresh.items() if file in kept]
    lanes = _lanes(files, _MOST_LANES, options.shuffle)
    # The name of "." or "~" is one that the user never gave, and is often their own.
    home = os.path.realpath(os.path.expanduser("~"))  # noqa: PTH111 (Path.home may raise.)
    unnamed = folder.name in ("", "..") or os.path.realpath(folder) == home
    alias = provenance.PRIVATE_FOLDER if unnamed else ""
    return Source(_name(folder), options, lanes, notes, files, paths, alias=alias)


def _dataset(address: hub_datasets.Address, options: TextOptions, budget: int) -> Source:
    name = str(address)
    stores, is_public = hub_datasets.find(address)
    notes = Notes(name, options)
    files = [TextFile(store, str(store.address), options, notes) for store in stores]
    if stores[0].address == address:
        files[0].check(budget)
    else:
        more = f" and {len(files) - 1} more files" if files[1:] else ""
        log.info("Reading %s%s of %s.", stores[0].address.path, more, name)
        files = _checked(files, name, _REMOTE_LANES)
    lanes = _lanes(files, _REMOTE_LANES, options.shuffle)
    parts: list[Lane] = [file.documents for file in files[:_REMOTE_LANES]]
    commit = stores[0].commit
    alias = "" if is_public else provenance.PRIVATE_DATASET
    return Source(name, options, lanes, notes, files, parts=parts, commit=commit, alias=alias)


def _checked(found: list[TextFile], owner: str, most: int) -> list[TextFile]:
    """Without those that are no text. To check all would make a short run wait for many files."""
    files: list[TextFile] = []
    faults: list[NoTextError] = []
    for file in found:
        try:
            if len(files) < most:
                file.check(_budget(len(found)))
            files.append(file)
        except NoTextError as fault:
            faults.append(fault)
            if len(faults) >= most and not files and not isinstance(file.store, Disk):
                break  # The other parts of a dataset are no different, and each is a download.
    if not files:
        cause = f": {faults[0]}" if faults else "; put some in it, or name another."
        raise TextError(f"{owner} has no text files{cause}")
    if faults:
        place = owner.removeprefix("The folder ")
        log.warning("Leaving out %d of the files in %s. %s", len(faults), place, faults[0])
    return files


def _lanes(files: list[TextFile], most: int, seed: int | None) -> list[Lane]:
    if seed is not None:
        files = random.Random(seed).sample(files, len(files))
    large = [file for file in files if file.store.measure() >= _LARGE_FILE]
    small = [file for file in files if file.store.measure() < _LARGE_FILE]
    count = min(max(len(large), 1), most)
    order = {file: index for index, file in enumerate(files)}
    lanes = [sorted(large[i::count] + small[i::count], key=order.__getitem__) for i in range(count)]
    return [partial(_joined, lane, seed) for lane in lanes]


def _joined(files: Iterable[TextFile], seed: int | None = None) -> Iterator[Document]:
    for file in files:
        try:
            yield from file.documents(seed)
        except NoTextError as fault:
            file.notes.warn("Leaving out files that are not text.", str(fault))


def _budget(files: int) -> int:
    return max(_CHECKED_CHARACTERS // max(files, 1), BLOCK)


def _name(path: Path) -> str:
    """Without directories, and fit to be stored as UTF-8 whatever the file system allowed."""
    name = path.name if path.name not in ("", "..") else path.resolve().name
    return name.encode(errors="replace").decode()
