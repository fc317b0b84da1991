"""Finds out what MODEL is from its small files: a GGUF file, a folder, or a repository."""

import logging
import os
import re
import tempfile
from pathlib import Path, PurePosixPath

from imatrix.errors import ModelError, OptionError
from imatrix.formats import names, splits
from imatrix.formats.hub import UNQUANTIZED, Address, Repository
from imatrix.formats.model import read_model
from imatrix.options.values import FilePath
from imatrix.store.outputs import scratch_folder
from imatrix.workflows.release import configuration, converter, credits, projectors
from imatrix.workflows.release.configuration import CONFIG, INDEX, Configuration
from imatrix.workflows.release.converter import Converter, Converting
from imatrix.workflows.release.credits import Credits
from imatrix.workflows.release.sources import Folder, Source, with_headers

log = logging.getLogger(__name__)

_CARD = "README.md"
_BEST_TYPES = (*UNQUANTIZED, "Q8_0")
_TEMPLATES = "additional_chat_templates"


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
        shown = place.address.name
        name = place.address.name.partition("/")[2]
    else:
        whole = Path(os.path.abspath(place.path))  # noqa: PTH100, which keeps a link's name.
        repository = credits.repository_of(whole)
        shown = str(place.path)
        name = repository.partition("/")[2] if repository else whole.name
    if CONFIG not in place.files:
        raise ModelError(f"{shown} has safetensors but no {CONFIG}; name the whole model's folder.")
    if not (found := Converter.find(converting)):
        folder = os.path.join(os.curdir, shown)  # noqa: PTH118
        download: list[str] = []
        if isinstance(place, Repository):
            pinned = ["--revision", place.commit] if place.address.revision else []
            folder = name
            download = ["hf", "download", shown, *pinned, "--local-dir", name]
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
    on_hub = isinstance(place, Repository)
    candidates = []
    for file in projectors.named_among(place.files, weights[0]):
        if on_hub or projectors.may_be_for(file, name):
            candidates.append(file)
        else:
            log.info("Leaving out %s, which by its name is another model's projector.", file)
    if not candidates:
        return []
    with tempfile.TemporaryDirectory(prefix="imatrix-", dir=scratch_folder()) as folder:
        if config:
            owner = projectors.Owner([name], config.width)
            needs_one = False  # It can be made.
        else:
            model = read_model(with_headers(place, weights, Path(folder)) / weights[0])
            owner = projectors.Owner.of(model, name)
            needs_one = projectors.is_needed(model)
        paths = {file: with_headers(place, [file], Path(folder)) / file for file in candidates}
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
