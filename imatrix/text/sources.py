"""What the user names as text: files, folders, pipes, datasets, strings or our own corpus."""

import contextlib
import copy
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
from imatrix.formats import provenance
from imatrix.options.text import LOCATING, TextOptions, TextSource
from imatrix.text import clips, hub_datasets
from imatrix.text.chat.conversations import Conversation, is_conversation
from imatrix.text.faults import NoTextError, Notices
from imatrix.text.readers.files import TextFile, read_template
from imatrix.text.readers.records import Document, Lookahead, RecordReader, plain_text
from imatrix.text.readers.streams import BLOCK, Disk, Pipe, find_encoding, os_errors_explained

log = logging.getLogger(__name__)

BUILT_IN = "built-in corpus"
# Characters read before the model runs, shared among the files.
_CHECKED_CHARACTERS = 1 << 20
_CHECKED_IN_FOLDER = 200
# The characters that tell pipes and texts apart. Tiny texts count for more, so that few are taken.
_OPENING = 1 << 20
_LEAST = 100
# Files of a folder take turns from this many bytes, about eight chunks; smaller ones are joined.
_LARGE_FILE = 16384
_MOST_LANES = 32
_REMOTE_LANES = 4  # Each costs a download before the run starts.
_DIGESTED_FILES = 8
_DIGESTED_RECORDS = 256
_ABOUT_THE_FOLDER = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?", re.IGNORECASE)
_ABOUT_A_DATASET = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
# An output may lie among the text, which must be the same when the command is run again.
_WORK_FOLDERS = (".checkpoint", ".planning")  # A release is known by the .imatrix in it.
_OUTPUT_START = re.compile(
    rb"""GGUF[\x01-\x08]\0\0\0                    # A model or an imatrix.
    | ...\0..\0\0[!-~]{4}                       # A .dat imatrix: a count, a length and a name.
    | IMXEVAL\0 | _logits_..\0\0                # Saved predictions, ours and llama.cpp's.
    | \{\s*"format":\ "imatrix\ sensitivities"
    """,
    re.VERBOSE | re.DOTALL,
)

Lane = Callable[[], Iterator[Document]]


@dataclass
class Source:
    """Each lane gives documents whose tokens are joined. The lanes share the source's turns."""

    name: str
    options: TextOptions
    lanes: list[Lane]
    notices: Notices
    files: list[TextFile] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    #: The documents of its first files, by which its content is known.
    parts: list[Lane] = field(default_factory=list)
    #: Gives the first documents and keeps them for the run, where no regular file holds them.
    opening: Lane | None = None
    #: Of a dataset on the Hub.
    commit: str = ""
    #: Takes the place of a `name` that only messages may show.
    alias: str = ""
    #: Whether a conversation that the model's template cannot take is used as plain text.
    lenient: bool = False

    def __post_init__(self) -> None:
        self.template = read_template(self.options.chat_template_file)
        self.public_name = self.alias or self.name
        self.parts = self.parts or [file.documents for file in self.files[:_DIGESTED_FILES]]

    @cached_property
    def record(self) -> provenance.SourceRecord:
        content = []
        for part in self.parts:
            with contextlib.suppress(TextError):  # That shows when the run gets there, if it does.
                content.append(provenance.digest(plain_text(part())))
        return {"name": self.public_name, "content": content}

    def opening_text(self) -> list[str]:
        text = plain_text(self.opening()) if self.opening else iter(())
        return list(Lookahead(text, len, _OPENING, _LEAST).items)

    @cached_property
    def clip_digests(self) -> list[str]:
        """Of the images and sounds in its first records. The tokens tell of the others."""
        found: list[str] = []
        for part in [self.opening] if self.opening else self.parts:
            with contextlib.suppress(TextError):
                for document in itertools.islice(part(), _DIGESTED_RECORDS):
                    if isinstance(document, Conversation):
                        found += (clip.digest() for clip in document.clips)
        return found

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
        is_local = not remote and name != "-"
        identity = os.path.realpath(path) if is_local else str(remote or name)
        source = None
        if identity not in seen:
            seen.add(identity)
            with os_errors_explained(name):
                if remote:
                    source = _dataset(remote, options, budget)
                elif name == "-":
                    source = _standard_input(options)
                elif path.is_dir():
                    source = _folder(path, options, seen)
                else:
                    source = _file(path, options, budget)
        if source:
            source.notices.tell_fields()
            sources.append(source)
        else:
            log.warning("%s is given more than once, and is read once.", name)
    return sources


def from_texts(texts: Any, options: TextOptions, reread: bool) -> Source:
    """Strings, lists of messages or records. To `reread` an iterator, its items are kept."""
    if isinstance(texts, str | bytes | Mapping) or is_conversation(texts):
        texts = [texts]
    if not isinstance(texts, Iterable) and not hasattr(texts, "__getitem__"):
        raise TextError(f"texts is {type(texts).__name__}; give an iterable of strings.")
    if hasattr(texts, "columns"):  # Iterating over a data frame gives the names of its columns.
        raise TextError("texts is a table; give a list of the strings in one of its columns.")
    kept = itertools.tee(texts, 1)[0] if reread and isinstance(texts, Iterator) else None
    notices = Notices("texts", options)
    begun: list[Iterator[Document]] = []
    least = _OPENING // _DIGESTED_RECORDS if options.mmproj else _LEAST  # Each may hold an image.

    def from_the_top() -> Iterator[Document]:
        items = copy.copy(kept) if kept else texts
        numbered = ((f"texts[{index}]", text) for index, text in enumerate(items))
        return RecordReader(options, notices).documents(numbered)

    def documents() -> Iterator[Document]:
        return begun.pop() if begun else from_the_top()

    def opening() -> Iterator[Document]:
        rest = documents()
        ahead = Lookahead(rest, lambda each: sum(map(len, plain_text([each]))), _OPENING, least)
        begun.append(itertools.chain(ahead, rest))
        return iter(ahead.items)

    parts: list[Lane] = [from_the_top] if kept or isinstance(texts, Collection) else []
    return Source("texts", options, [documents], notices, opening=opening, parts=parts)


def built_in(options: TextOptions) -> Source:
    folder = resources.files("imatrix.data")
    names = sorted(item.name for item in folder.iterdir())
    main = [name for name in names if re.fullmatch(r"corpus-.*\.jsonl", name)]
    if not main:
        raise TextError("The built-in corpus is missing; install imatrix again, or give -f TEXT.")
    traces = [name for name in names if name == "reasoning.jsonl"]
    paths = [Path(str(folder / name)) for name in main + traces]
    files = [TextFile(Disk(path), path.name, TextOptions(), Notices(BUILT_IN)) for path in paths]
    for file in files:
        file.check(_CHECKED_CHARACTERS)

    def documents() -> Iterator[Document]:
        """The traces are spread evenly among the others, from near the start."""
        others = list(_joined(files[: len(main)]))
        extra = list(_joined(files[len(main) :]))
        gap = 1 + len(others) // max(len(extra), 1)
        for index, trace in enumerate(extra):
            others.insert(1 + index * gap, trace)
        return iter(others)

    lanes: list[Lane] = [documents]
    return Source(BUILT_IN, options, lanes, Notices(BUILT_IN), files, paths, lanes, lenient=True)


def _standard_input(options: TextOptions) -> Source:
    stream = getattr(sys.stdin, "buffer", None)
    if stream is None:
        raise TextError("There is no standard input to read; name a file in place of -.")
    return _pipe(Pipe(stream), "stdin", "standard input", options, [])


def _file(path: Path, options: TextOptions, budget: int) -> Source:
    if not stat.S_ISREG(path.stat().st_mode):  # A named pipe, or the shell's <(command).
        stream = path.open("rb")
        pipe = Pipe(stream)
        weakref.finalize(pipe, stream.close)
        return _pipe(pipe, _name(path), str(path), options, [path])
    folder = clips.Folder(path.parent, path.parent)
    file = TextFile(Disk(path), str(path), options, Notices(str(path), options), folder)
    file.check(budget)
    lane = partial(file.documents, options.shuffle)
    return Source(_name(path), options, [lane], file.notices, [file], [path])


def _pipe(pipe: Pipe, name: str, label: str, options: TextOptions, paths: list[Path]) -> Source:
    file = TextFile(pipe, label, options, Notices(label, options))
    file.check(BLOCK)
    lane = file.documents
    return Source(name, options, [lane], file.notices, [file], paths, opening=lane)


def _folder(folder: Path, options: TextOptions, seen: set[str]) -> Source | None:
    wanted = _text_files(folder, clips.SUFFIXES if options.mmproj else ())
    fresh = {}
    notices = Notices(str(folder), options)
    for path, identity in wanted.items():
        if identity not in seen:
            seen.add(identity)
            within = clips.Folder(path.parent, folder)
            fresh[path] = TextFile(Disk(path), str(path), options, notices, within)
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
    return Source(_name(folder), options, lanes, notices, files, paths, alias=alias)


def _text_files(folder: Path, other_suffixes: tuple[str, ...]) -> dict[Path, str]:
    """Each with its real path, in the order of their names."""
    found = dict(_walk(folder, os.path.realpath(folder), set()))
    paths = {path.relative_to(folder).as_posix(): path for path in found}
    paths = {
        name: path for name, path in paths.items() if not name.lower().endswith(other_suffixes)
    }
    names = [
        name
        for name, path in paths.items()
        if not _ABOUT_THE_FOLDER.fullmatch(name) and path.name not in _ABOUT_A_DATASET
    ]
    if hub_datasets.has_splits(names):
        names = hub_datasets.training_files(names)
        log.info("Reading only the training split of %s.", folder)
    return {paths[name]: found[paths[name]] for name in names or paths}


def _walk(folder: Path, real: str, entered: set[str]) -> Iterator[tuple[Path, str]]:
    """(path, real path) of the regular files that are neither hidden nor written by imatrix."""
    if real in entered:  # A link can lead in a circle.
        return
    entered.add(real)
    with os_errors_explained(str(folder)), os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith("."):
            continue
        target = os.path.realpath(entry) if entry.is_symlink() else f"{real}{os.sep}{entry.name}"
        path = Path(entry)
        with os_errors_explained(entry.path):
            if entry.is_dir():
                if not (entry.name.endswith(_WORK_FOLDERS) or (path / ".imatrix").is_dir()):
                    yield from _walk(path, target, entered)
            elif entry.is_file():
                with path.open("rb", buffering=0) as file:  # An output may have any name.
                    is_output = _OUTPUT_START.match(file.read(64))
                if not is_output:
                    yield path, target


def _dataset(address: hub_datasets.Address, options: TextOptions, budget: int) -> Source:
    name = str(address)
    stores, is_public = hub_datasets.find(address)
    notices = Notices(name, options)
    files = [TextFile(store, str(store.address), options, notices) for store in stores]
    if stores[0].address == address:
        files[0].check(budget)
    else:
        more = f" and {len(files) - 1} more files" if len(files) > 1 else ""
        log.info("Reading %s%s of %s.", stores[0].address.path, more, name)
        files = _checked(files, name, _REMOTE_LANES)
    lanes = _lanes(files, _REMOTE_LANES, options.shuffle)
    parts: list[Lane] = [file.documents for file in files[:_REMOTE_LANES]]
    commit = stores[0].commit
    alias = "" if is_public else provenance.PRIVATE_DATASET
    return Source(name, options, lanes, notices, files, parts=parts, commit=commit, alias=alias)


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
    large = [file for file in files if (file.store.size or 0) >= _LARGE_FILE]
    small = [file for file in files if (file.store.size or 0) < _LARGE_FILE]
    count = min(max(len(large), 1), most)
    order = {file: index for index, file in enumerate(files)}
    lanes = [sorted(large[i::count] + small[i::count], key=order.__getitem__) for i in range(count)]
    return [partial(_joined, lane, seed) for lane in lanes]


def _joined(files: Iterable[TextFile], seed: int | None = None) -> Iterator[Document]:
    for file in files:
        try:
            yield from file.documents(seed)
        except NoTextError as fault:
            file.notices.warn("Leaving out files that are not text.", str(fault))


def _budget(files: int) -> int:
    return max(_CHECKED_CHARACTERS // max(files, 1), BLOCK)


def _name(path: Path) -> str:
    """Without directories, and fit to be stored as UTF-8 whatever the file system allowed."""
    name = path.name if path.name not in ("", "..") else path.resolve().name
    return name.encode(errors="replace").decode()
