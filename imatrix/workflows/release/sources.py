"""MODEL as a release takes it: a GGUF file, a folder, or a repository on the Hub."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from imatrix.errors import ModelError, OptionError
from imatrix.formats import names, splits
from imatrix.formats.binary import opened
from imatrix.formats.header import read_keys
from imatrix.formats.hub import Address, Repository
from imatrix.formats.model import ModelHeader, read_model
from imatrix.ggml_types import FILE_TYPES
from imatrix.options.values import FilePath
from imatrix.store import digests
from imatrix.store.digests import Stamp
from imatrix.store.keys import Key
from imatrix.store.outputs import on_disk, replacing, scratch_folder
from imatrix.store.workdir import Checksums, Record, WorkDir
from imatrix.workflows.release import configuration, converter, credits, hollow, projectors
from imatrix.workflows.release.configuration import CONFIG, INDEX, Configuration
from imatrix.workflows.release.converter import Converter, Converting
from imatrix.workflows.release.credits import Credits

log = logging.getLogger(__name__)

_CARD = "README.md"
_BEST_TYPES = ("BF16", "F16", "FP16", "F32", "FP32", "Q8_0")
_DESCRIPTIONS = (".json", ".jinja", ".model", ".tiktoken", ".txt", ".md")
_CODE = (".py", ".pyc")
_TEMPLATES = "additional_chat_templates"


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
            model, made = self.place.fetch(self.weights[:1], progress) / self.weights[0], []
        if self.projectors:
            top = self.place.fetch(self.projectors, progress)
            made = [top / file for file in self.projectors]
        header = read_model(model)
        known = self.credits.completed_by(credits.of_header(header.metadata))
        return Obtained(header, made, known)

    def stand_ins(self, folder: Path) -> StandIns:
        """They lie in `folder`, and no weights are fetched or written for them."""
        copies = folder / "source"
        source = _with_headers(self.place, self.weights, copies)
        beside = [_with_headers(self.place, [file], copies) / file for file in self.projectors]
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
        listed = config.architectures & self.converter.architectures_with_projectors()
        if self.projectors or not (listed or config.has_encoder):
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


def find_source(model: FilePath, converting: Converting) -> Source:
    """Reads no weights. Refuses safetensors for which there is no converter.

    MODEL is a file, a folder, OWNER/REPO, hf://OWNER/REPO[@REVISION][:TYPE], or a file's address.
    """
    place, file = _located(os.fspath(model))
    if file is None:
        # Weights in Mistral's own layout often lie beside the same weights in the usual one.
        tensors = [each for each in place.files if re.fullmatch(r"[^/]+\.safetensors", each)]
        tensors = [each for each in tensors if each.startswith("model")] or tensors
        only_indexed = INDEX in place.files and not names.models_among(place.files)
        names_type = isinstance(place, Repository) and place.address.type
        if (tensors or only_indexed) and not names_type:
            return _of_safetensors(place, tensors, converting)
        file = _only_model(place)
    if converting.python is not None:
        raise OptionError(f"{file} needs no converting; leave out --converter-python.")
    name = names.model_name(PurePosixPath(file).name)
    if isinstance(place, Repository):  # A card for GGUF files names the model that they are of.
        known = _card(place, place.address.name)
    else:  # A card beside a file may be any model's.
        known = credits.of_header(read_model(place.path / file).metadata)
    parts = splits.all_parts(file)
    return Source(name, known, place, parts, _projectors(place, parts, name, None))


def _located(model: str) -> tuple[Folder | Repository, str | None]:
    """The place, and the GGUF file in it if MODEL names one."""
    if address := Address.parse(model):
        file = address.file and splits.all_parts(address.file)[0]
        return Repository.at(address._replace(file=None)), file
    path = Path(model)
    if os.path.isdir(path):  # noqa: PTH112, since Path's raises on a name that is too long.
        return Folder.at(path), None
    if path.suffix == ".safetensors" and path.is_file():
        return Folder.at(path.parent), None
    if (address := Address.of(f"hf://{model}")) and not path.parent.exists():
        return Repository.at(address), None
    read_model(path)  # For its word on what is wrong.
    return Folder.at(path.parent), path.name


def _of_safetensors(
    place: Folder | Repository, weights: list[str], converting: Converting
) -> Source:
    if isinstance(place, Repository):
        repository: str | None = place.address.name
        shown, name = place.address.name, place.address.name.partition("/")[2]
    else:
        whole = Path(os.path.abspath(place.path))  # noqa: PTH100, which keeps a link's name.
        repository = credits.repository_of(whole)
        shown, name = str(place.path), repository.partition("/")[2] if repository else whole.name
    if CONFIG not in place.files:
        raise ModelError(f"{shown} has safetensors but no {CONFIG}; name the whole model's folder.")
    if not (found := Converter.find(converting)):
        folder, download = os.path.join(os.curdir, shown), list[str]()  # noqa: PTH118
        if isinstance(place, Repository):
            pinned = ["--revision", place.commit] if place.address.revision else []
            folder, download = name, ["hf", "download", shown, *pinned, "--local-dir", name]
        raise ModelError(
            f"{shown} is in safetensors, and this llama.cpp has no {converter.SCRIPT}; name a "
            f"checkout with --llama-cpp, or give {name}.gguf as the model after running: "
            + converter.instructions(folder, f"{name}.gguf", download)
        )
    known = _card(place, repository)._replace(base_model=repository)
    described = [file for file in configuration.FILES if file in place.files]
    config = Configuration(place.fetch(described), name)
    # Where there is a tokenizer.json too, a trial of the converter tells which of them it takes.
    is_only_code = config.has_tokenizer_code and "tokenizer.json" not in place.files
    if is_only_code and not converting.trusts_code:
        raise converter.untrusted(shown)
    indexed = config.indexed_weights
    subfolders = [folder for _, folder in config.modules if folder]
    if isinstance(place, Folder):
        of_weights = {file.rpartition("/")[0] for file in indexed} - {""}
        place = place.including([*subfolders, *sorted(of_weights), _TEMPLATES])
    if missing := [file for file in indexed if file not in place.files]:
        raise ModelError(f"{shown} lacks {missing[0]}, which its {INDEX} names; get all its files.")
    weights = indexed or weights
    if not weights:
        raise ModelError(f"The {INDEX} of {shown} names no weights; fetch it again.")
    weights += [file for each in subfolders if (file := f"{each}/model.safetensors") in place.files]
    beside = _projectors(place, weights, name, config)
    return Source(name, known, place, weights, beside, found, config)


def _only_model(place: Folder | Repository) -> str:
    """Of a repository's GGUF files, the most precise. A folder must leave no doubt."""
    if isinstance(place, Repository):
        return place.model_file(_BEST_TYPES)
    models = names.models_among(place.files)
    if not models:
        raise ModelError(f"{place.path} holds no safetensors and no GGUF model; check the path.")
    if len(set(map(names.model_name, models))) > 1:
        raise ModelError(f"{place.path} holds several models; name one, such as {models[0]}.")
    return (names.of_type(models, _BEST_TYPES) or models)[0]


def _card(place: Folder | Repository, repository: str | None) -> Credits:
    if _CARD not in place.files:
        return Credits()
    return credits.of_card(place.fetch([_CARD]) / _CARD, repository)


def _projectors(
    place: Folder | Repository, weights: list[str], name: str, config: Configuration | None
) -> list[str]:
    """The model's own, of those beside or above it. `config` is that of safetensors."""
    on_hub, candidates = isinstance(place, Repository), []
    for file in projectors.named_among(place.files, weights[0]):
        if on_hub or projectors.may_be_for(file, name):
            candidates.append(file)
        else:
            log.info("Leaving out %s, which by its name is another model's projector.", file)
    if not candidates:
        return []
    with tempfile.TemporaryDirectory(prefix="imatrix-", dir=scratch_folder()) as folder:
        if config:
            owner, needs_one = projectors.Owner([name], config.width), False  # It can be made.
        else:
            model = read_model(_with_headers(place, weights, Path(folder)) / weights[0])
            owner, needs_one = projectors.Owner.of(model, name), projectors.is_needed(model)
        paths = {file: _with_headers(place, [file], Path(folder)) / file for file in candidates}
        misfits = {file: projectors.misfit(path, owner, on_hub) for file, path in paths.items()}
    if needs_one and all(misfits.values()):
        raise ModelError(
            f"{name} takes images or sound, but {candidates[0]} is not its projector: "
            f"{misfits[candidates[0]]}; put the model in a folder with its own, named "
            f"mmproj-{name}.gguf, or with none."
        )
    for file in filter(misfits.get, candidates):
        log.warning("Leaving out %s, which is not %s's projector: %s.", file, name, misfits[file])
    return [file for file in candidates if not misfits[file]]


def _not_downloaded(place: Folder | Repository, files: Sequence[str]) -> list[str]:
    if not isinstance(place, Repository):
        return []
    from huggingface_hub import try_to_load_from_cache

    cached = partial(try_to_load_from_cache, place.address.name, revision=place.commit)
    return [file for file in files if not isinstance(cached(file), str)]


def _with_headers(place: Folder | Repository, files: Sequence[str], folder: Path) -> Path:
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
