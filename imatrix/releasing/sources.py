"""MODEL as a release takes it: a GGUF file, a folder, or a repository on the Hub."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from imatrix.errors import ModelError, OutputError
from imatrix.formats import names, splits
from imatrix.formats.model import read_model
from imatrix.formats.repositories import Address, Repository
from imatrix.ggml_types import FILE_TYPES
from imatrix.options.run import Launch
from imatrix.options.values import FilePath
from imatrix.releasing import converter, credits
from imatrix.releasing.converter import Converter
from imatrix.releasing.credits import Credits
from imatrix.store.outputs import locking, on_disk, replacing

log = logging.getLogger(__name__)

_CARD, _CONFIG = "README.md", "config.json"
_BEST_TYPES = ("BF16", "F16", "FP16", "F32", "FP32", "Q8_0")
# What describes a model. Not its Python files, which some tokenizers would run.
_DESCRIPTIONS = (".json", ".jinja", ".model", ".tiktoken", ".txt", ".md")
_HUB_FILE = re.compile(r"(hf:/+[^/@]+/[^/@]+(?:@(?:refs/pr/\d+|[^/]+))?)/([^@]+)(@.+)?", re.I)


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

    def size(self, file: str) -> int:
        return self.files.get(file, 0)

    def fetch(self, files: Sequence[str], progress: bool = False) -> Path:
        return self.path


@dataclass(frozen=True)
class Obtained:
    model: Path
    """A GGUF file, or its first part."""
    projectors: list[Path]
    credits: Credits
    """The source's, completed by the model's header."""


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

    @property
    def nbytes(self) -> int:
        """The size of the weights, and so roughly that of a converted copy."""
        return sum(map(self.place.size, self.weights))

    def count_weights(self) -> int:
        """Roughly, from the size of the files and the precision that they are said to have."""
        if self.converter:
            config = (self.place.fetch([_CONFIG]) / _CONFIG).read_bytes()
            return self.nbytes // (4 if re.search(rb'dtype"\s*:\s*"float32', config) else 2)
        if names.of_type(self.weights, ["F32", "FP32"]):
            return self.nbytes // 4
        return self.nbytes // (1 if names.of_type(self.weights, ["Q8_0"]) else 2)

    def bytes_to_download(self) -> int:
        return sum(map(self.place.size, self._not_downloaded()))

    def is_at_hand(self, folder: Path) -> bool:
        """Whether `obtain` has nothing to convert, and nothing large to download."""
        if self.converter and not self._kept(folder):
            return False
        return not set(self._not_downloaded()) - set(self.weights if self.converter else ())

    def _not_downloaded(self) -> list[str]:
        if not isinstance(place := self.place, Repository):
            return []
        from huggingface_hub import try_to_load_from_cache

        cached = partial(try_to_load_from_cache, place.address.name, revision=place.commit)
        return [f for f in (*self.weights, *self.projectors) if not isinstance(cached(f), str)]

    def obtain(self, folder: FilePath, progress: bool = False) -> Obtained:
        """Downloads and converts what is missing. Only a conversion writes to `folder`.

        A converted model, such as Model-BF16.gguf, is kept there for as long as its source stays.
        """
        if self.converter:
            model, *projectors = self._kept(Path(folder)) or self._converted(Path(folder), progress)
        else:
            model, projectors = self.place.fetch(self.weights[:1], progress) / self.weights[0], []
        if self.projectors:
            top = self.place.fetch(self.projectors, progress)
            projectors = [top / file for file in self.projectors]
        known = self.credits.completed_by(credits.of_header(read_model(model).metadata))
        return Obtained(model, projectors, known)

    def _record_in(self, folder: Path) -> Path:
        return folder / f".{self.name}.converted.json"

    def _kept(self, folder: Path) -> list[Path]:
        """The files of an earlier conversion, if neither they nor their source have changed."""
        with suppress(OSError, ValueError, LookupError, TypeError):  # Then it is made again.
            saved = json.loads(self._record_in(folder).read_bytes())
            paths = [folder / Path(name).name for name in saved["files"]]
            if saved == _record(self._digest(), paths):
                return paths
        return []

    def _converted(self, folder: Path, progress: bool) -> list[Path]:
        record, digest = self._record_in(folder), self._digest()
        with locking(record, folder):
            if (free := shutil.disk_usage(folder).free) < self.nbytes:
                raise OutputError(
                    f"{self.name} needs {self.nbytes / 1e6:,.0f} MB as a GGUF file, and {folder} "
                    f"has {free / 1e6:,.0f} MB free; make room or choose another output."
                )
            paths = self._convert(folder, progress)
            with replacing(record) as file:
                file.write_text(json.dumps(_record(digest, paths)), "utf-8")
        return paths

    def _convert(self, folder: Path, progress: bool) -> list[Path]:
        assert self.converter
        self.converter.require_packages()
        source = self.place.fetch(self._inputs(), progress)
        log.info("Converting %s with %s.", self.name, self.converter.script)
        paths = [self._run(source, folder, self.name)]
        if not self.projectors and b'"vision_config"' in (source / _CONFIG).read_bytes():
            try:
                paths.append(self._run(source, folder, f"mmproj-{self.name}", "--mmproj"))
            except ModelError as error:
                log.warning("There will be no vision projector: %s", error)
        return paths

    def _run(self, source: Path, folder: Path, stem: str, *options: str) -> Path:
        """The file's name has its type in it, which is known only afterwards."""
        assert self.converter
        work = folder / f".{self.name}.converting"  # A run that was killed may have left it.
        with on_disk(folder):
            try:
                shutil.rmtree(work, ignore_errors=True)
                work.mkdir()
                # The script fills the header from the folder's name: in the Hub's cache, a hash.
                with suppress(OSError):  # On Windows, not everyone may make links.
                    (work / self.name).symlink_to(source.absolute(), target_is_directory=True)
                    source = work / self.name
                made = work / f"{stem}.gguf"
                self.converter.convert(source, made, self.name, *options)
                number = read_model(made).metadata.get("general.file_type")
                kind = next((name for name, n in FILE_TYPES.items() if n == number), "converted")
                with replacing(output := folder / names.file_name(stem, kind)) as file:
                    made.replace(file)
            finally:
                shutil.rmtree(work, ignore_errors=True)
        return output

    def _inputs(self) -> list[str]:
        return [*(file for file in self.place.files if file.endswith(_DESCRIPTIONS)), *self.weights]

    def _digest(self) -> str:
        assert self.converter
        if isinstance(self.place, Repository):
            facts: object = self.place.commit
        else:
            # The record itself may lie there.
            files = [file for file in self._inputs() if not file.startswith(".")]
            facts = [(file, _mark(self.place.path / file)) for file in files]
        script = self.converter.script.read_bytes()
        return hashlib.sha256(ascii((facts, self.projectors)).encode() + script).hexdigest()[:32]


def find_source(model: FilePath, launch: Launch) -> Source:
    """Reads no weights. Refuses safetensors that `launch`'s llama.cpp has no script for.

    MODEL is a file, a folder, OWNER/REPO, hf://OWNER/REPO[@REVISION][:TYPE], or a file's address.
    """
    place, file = _located(os.fspath(model))
    if file is None:
        # Weights in Mistral's own layout often lie beside the same weights in the usual one.
        tensors = [each for each in place.files if re.fullmatch(r"[^/]+\.safetensors", each)]
        tensors = [each for each in tensors if each.startswith("model")] or tensors
        if tensors and not (isinstance(place, Repository) and place.address.type):
            return _of_safetensors(place, tensors, launch)
        file = _only_model(place)
    name = names.model_name(PurePosixPath(file).name)
    if isinstance(place, Repository):  # A card for GGUF files names the model that they are of.
        known = _card(place, place.address.name)
    else:  # A card beside a file may be any model's.
        known = credits.of_header(read_model(place.path / file).metadata)
    return Source(name, known, place, splits.all_parts(file), _projectors(place, file, name))


def _located(model: str) -> tuple[Folder | Repository, str | None]:
    """The place, and the GGUF file in it if MODEL names one."""
    if address := Address.of(model):
        return Repository.at(address), None
    found = _HUB_FILE.fullmatch(model.replace("\\", "/"))
    if found and (address := Address.of(found[1] + (found[3] or ""))):
        return Repository.at(address), splits.all_parts(found[2])[0]
    path = Path(model)
    if os.path.isdir(path):  # noqa: PTH112, since Path's raises on a name that is too long.
        return Folder.at(path), None
    if path.suffix == ".safetensors" and path.is_file():
        return Folder.at(path.parent), None
    if (address := Address.of(f"hf://{model}")) and not path.parent.exists():
        return Repository.at(address), None
    read_model(path)  # For its word on what is wrong.
    return Folder.at(path.parent), path.name


def _of_safetensors(place: Folder | Repository, weights: list[str], launch: Launch) -> Source:
    if isinstance(place, Repository):
        repository: str | None = place.address.name
        shown, name = place.address.name, place.address.name.partition("/")[2]
    else:
        whole = Path(os.path.abspath(place.path))  # noqa: PTH100, which keeps a link's name.
        repository = credits.repository_of(whole)
        shown, name = str(place.path), repository.partition("/")[2] if repository else whole.name
    if _CONFIG not in place.files:
        raise ModelError(
            f"{shown} has safetensors but no {_CONFIG}; name the whole model's folder."
        )
    if not (found := Converter.find(launch)):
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
    return Source(name, known, place, weights, _projectors(place, weights[0], name), found)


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


def _projectors(place: Folder | Repository, beside: str, name: str) -> list[str]:
    """Those beside or above the model. A folder may hold other models' too, which names tell."""
    found = []
    for file in map(PurePosixPath, filter(names.is_whole, place.files)):
        if (
            names.PROJECTOR not in file.name.lower()
            or file.parent not in PurePosixPath(beside).parents
        ):
            continue
        rest = re.sub(r"(?i)[-._]?mmproj|[-._]model\b", "", file.name)
        its, ours = (re.sub(r"[\W_]", "", each).lower() for each in (names.model_name(rest), name))
        if isinstance(place, Repository) or its == "model" or its in ours or ours in its:
            found.append(str(file))
        else:
            log.info("Leaving out %s, which by its name is another model's projector.", file)
    return found


def _mark(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _record(digest: str, paths: Sequence[Path]) -> dict[str, object]:
    return {"source": digest, "files": {path.name: _mark(path) for path in paths}}
