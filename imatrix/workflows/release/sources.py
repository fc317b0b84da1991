"""The model that a release is made from, and how it is downloaded and converted."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from imatrix.errors import ModelError
from imatrix.formats import names
from imatrix.formats.binary import opened
from imatrix.formats.header import read_keys
from imatrix.formats.hub import Repository
from imatrix.formats.model import ModelHeader, read_model
from imatrix.ggml_types import FILE_TYPES
from imatrix.store import digests
from imatrix.store.digests import Stamp
from imatrix.store.keys import Key
from imatrix.store.outputs import on_disk, replacing
from imatrix.store.workdir import Checksums, Record, WorkDir
from imatrix.workflows.release import credits, hollow
from imatrix.workflows.release.configuration import Configuration
from imatrix.workflows.release.converter import Converter
from imatrix.workflows.release.credits import Credits

log = logging.getLogger(__name__)

_DESCRIPTIONS = (".json", ".jinja", ".model", ".tiktoken", ".txt", ".md")
_CODE = (".py", ".pyc")


@dataclass(frozen=True)
class Folder:
    """Files on this machine, with the members of a `Repository`."""

    path: Path
    files: dict[str, int]

    @classmethod
    def at(cls, path: Path) -> "Folder":
        try:
            found = sorted(filter(Path.is_file, path.iterdir()))
            return cls(path, {file.name: file.stat().st_size for file in found})
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}; check the path.") from None

    def including(self, subfolders: Sequence[str]) -> "Folder":
        found = (name for name in subfolders if (self.path / name).is_dir())
        inner = {
            f"{name}/{file}": size
            for name in found
            for file, size in Folder.at(self.path / name).files.items()
        }
        return Folder(self.path, self.files | inner)

    def size(self, file: str) -> int:
        return self.files.get(file, 0)

    def fetch(self, files: Sequence[str], progress: bool = False) -> Path:
        return self.path


@dataclass(frozen=True)
class Obtained:
    header: ModelHeader
    projectors: list[Path]
    credits: Credits
    """The source's, completed by the model's header."""

    @property
    def model(self) -> Path:
        """A GGUF file, or its first part."""
        return self.header.paths[0]


class StandIns(NamedTuple):
    """Sparse files with the headers of what `Source.obtain` will give."""

    model: Path | None
    """None if its header depends on the values of weights that are not here."""
    projectors: list[Path]


@dataclass(frozen=True)
class Source:
    """What is known of MODEL before any weights are downloaded or converted."""

    name: str
    """What a release's files begin with: Model, for Model-Q4_K_M.gguf."""
    credits: Credits
    place: Folder | Repository
    weights: list[str]
    """Of the place's files: a GGUF model's parts, or safetensors."""
    projectors: list[str]
    converter: Converter | None = None
    """None for a model that is GGUF already."""
    configuration: Configuration | None = None
    """Likewise."""

    @property
    def nbytes(self) -> int:
        """The size of the weights as they come."""
        return sum(map(self.place.size, self.weights))

    @property
    def takes_media(self) -> bool:
        """Whether it has a projector, or the converter may make one."""
        config = self.configuration
        if self.projectors or not (self.converter and config):
            return bool(self.projectors)
        listed = config.architectures & self.converter.architectures_with_projectors()
        return bool(listed) or config.has_encoder

    def bytes_to_download(self) -> int:
        return sum(map(self.place.size, self._not_downloaded()))

    def is_at_hand(self, work: WorkDir) -> bool:
        """Whether `obtain` has nothing to convert, and nothing large to download."""
        if self.converter and not self._kept(work):
            return False
        return not set(self._not_downloaded()) - set(self.weights if self.converter else ())

    def _not_downloaded(self) -> list[str]:
        return _not_downloaded(self.place, [*self.weights, *self.projectors])

    def obtain(self, work: WorkDir, progress: bool = False) -> Obtained:
        """Downloads and converts what is missing. Only a conversion writes to `work`.

        A converted model, such as Model-BF16.gguf, is kept there for as long as its source stays.
        """
        if self.converter:
            model, *made = self._kept(work) or self._converted(work, progress)
        else:
            model = self.place.fetch(self.weights[:1], progress) / self.weights[0]
            made = []
        if self.projectors:
            top = self.place.fetch(self.projectors, progress)
            made = [top / file for file in self.projectors]
        header = read_model(model)
        known = self.credits.completed_by(credits.of_header(header.metadata))
        return Obtained(header, made, known)

    def stand_ins(self, folder: Path) -> StandIns:
        """They lie in `folder`, and no weights are fetched or written for them."""
        copies = folder / "source"
        source = with_headers(self.place, self.weights, copies)
        beside = [with_headers(self.place, [file], copies) / file for file in self.projectors]
        if not (self.converter and self.configuration):
            return StandIns(source / self.weights[0], beside)
        descriptions = self._descriptions()
        top = self.place.fetch(descriptions)
        if source != top:
            with on_disk(folder):
                for file in descriptions:
                    (source / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(top / file, source / file)
        log.info("Trying %s on %s, without the weights.", self.converter.script, self.name)
        trial = replace(self, converter=replace(self.converter, hollow=True))
        model = None
        try:
            model = trial._make_model(source, folder)
        except ModelError:
            converted = any(folder.glob("*.gguf"))
            if converted or source == top or not self.configuration.quantization:
                raise
            # Some formats keep shapes among their values, and here those are zero.
            self.converter.convert(source, folder / "vocabulary.gguf", self.name, "--vocab-only")
        return StandIns(model, beside or trial._make_projectors(source, folder))

    def _kept(self, work: WorkDir) -> list[Path]:
        """The files of an earlier conversion, if neither they nor their source have changed."""
        record = work.records.get(f"{self.name} conversion")
        if not record or record.key != self._key():
            return []
        paths = [work.folder / name for name in record.files]
        with suppress(ModelError):
            if _fingerprints(paths) == record.facts.get("fingerprints"):
                return paths
        return []

    def _converted(self, work: WorkDir, progress: bool) -> list[Path]:
        assert self.converter
        key = self._key()
        source = self.place.fetch(self._inputs(), progress)
        log.info("Converting %s with %s.", self.name, self.converter.script)
        paths = [self._make_model(source, work.folder)]
        paths += self._make_projectors(source, work.folder)
        files = {path.name: Checksums(path.stat().st_size, []) for path in paths}
        facts = {"fingerprints": _fingerprints(paths)}
        work.commit(f"{self.name} conversion", Record(key, facts, files))
        return paths

    def _make_model(self, source: Path, folder: Path) -> Path:
        config = self.configuration
        assert config
        dense = ["--sentence-transformers-dense-modules"] if config.folders_of("Dense") else []
        if not (paths := self._run(source, folder, self.name, *dense)):
            raise ModelError(f"The converter finds no weights in {self.name}; check its files.")
        config.require_modules(read_model(paths[0]))
        return paths[0]

    def _make_projectors(self, source: Path, folder: Path) -> list[Path]:
        """One, if the model needs it and does not come with it."""
        config = self.configuration
        assert self.converter and config
        if self.projectors or not self.takes_media:
            return []
        try:
            return self._run(source, folder, f"mmproj-{self.name}", "--mmproj")
        except ModelError as error:
            if not config.has_encoder:  # Some that are listed also come without one.
                return []
            raise ModelError(
                f"{self.name} takes images or sound, and its projector cannot be made: {error} "
                "To release it for text alone, convert it yourself and name the GGUF file."
            ) from None

    def _run(self, source: Path, folder: Path, stem: str, *options: str) -> list[Path]:
        """The file, whose name has its type in it. None is kept if there were no weights for it."""
        assert self.converter
        work = folder / f".{self.name}.converting"  # A run that was killed may have left it.
        with on_disk(folder):
            try:
                shutil.rmtree(work, ignore_errors=True)
                work.mkdir()
                # The script fills the header from the folder's name: in the Hub's cache, a hash.
                with suppress(OSError):  # On Windows, not everyone may make links.
                    source = _linked(source, work / self.name, self.converter.trusts_code)
                made = work / f"{stem}.gguf"
                self.converter.convert(source, made, self.name, *options)
                with opened(made, ModelError) as written:
                    keys = read_keys(written)
                if not keys.tensor_count:  # A model that was stripped of its encoder.
                    return []
                number = keys.values.get("general.file_type")
                kind = next((name for name, n in FILE_TYPES.items() if n == number), "converted")
                with replacing(output := folder / names.file_name(stem, kind)) as file:
                    made.replace(file)
            finally:
                shutil.rmtree(work, ignore_errors=True)
        return [output]

    def _code(self) -> list[str]:
        """The model's own Python files, if they may be run."""
        assert self.converter
        if not self.converter.trusts_code:
            return []
        return [file for file in self.place.files if file.endswith(".py")]

    def _descriptions(self) -> list[str]:
        return [file for file in self.place.files if file.endswith(_DESCRIPTIONS)] + self._code()

    def _inputs(self) -> list[str]:
        return [*self._descriptions(), *self.weights]

    def _key(self) -> Key:
        assert self.converter
        if isinstance(self.place, Repository):
            source: object = self.place.commit
        else:
            source = [(file, Stamp.of(self.place.path / file)) for file in self._inputs()]
        facts = {
            "projectors": self.projectors,
            "converter": self.converter.digest,
            "--trust-remote-code": bool(self._code()),
        }
        return Key("convert 1", digests.of_value(source), facts)


def _not_downloaded(place: Folder | Repository, files: Sequence[str]) -> list[str]:
    if not isinstance(place, Repository):
        return []
    from huggingface_hub import try_to_load_from_cache

    cached = partial(try_to_load_from_cache, place.address.name, revision=place.commit)
    return [file for file in files if not isinstance(cached(file), str)]


def with_headers(place: Folder | Repository, files: Sequence[str], folder: Path) -> Path:
    """The folder that has the files if they are on this machine, or else hollow copies."""
    if isinstance(place, Repository) and _not_downloaded(place, files):
        hollow.copy(place, files, folder)
        return folder
    return place.fetch(files)


def _linked(source: Path, folder: Path, with_code: bool) -> Path:
    """A new folder of links to all that `source` holds."""
    folder.mkdir()
    for path in source.absolute().iterdir():
        if with_code or path.suffix not in _CODE:
            (folder / path.name).symlink_to(path, target_is_directory=path.is_dir())
    return folder


def _fingerprints(paths: Sequence[Path]) -> list[str]:
    return [read_model(path).fingerprint for path in paths]
