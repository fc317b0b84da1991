"""Which files of a folder are its text."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from imatrix.formats import hub_datasets
from imatrix.text.streams import reading

log = logging.getLogger(__name__)

_ABOUT_THE_FOLDER = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?", re.IGNORECASE)
_ABOUT_A_DATASET = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
# An output may lie among the text, which must be the same when the command is run again.
_WORK_FOLDERS = (".checkpoint", ".planning")
_OUTPUT_START = re.compile(
    rb"""GGUF[\x01-\x08]\0\0\0                    # A model or an imatrix.
    | ...\0..\0\0[!-~]{4}                       # A .dat imatrix: a count, a length and a name.
    | IMXEVAL\0 | _logits_..\0\0                # Saved predictions, ours and llama.cpp's.
    | \{\s*"format":\ "imatrix\ sensitivities"
    """,
    re.VERBOSE | re.DOTALL,
)


def text_files(folder: Path) -> dict[Path, str]:
    """Each with its real path, in the order of their names."""
    found = dict(_walk(folder, os.path.realpath(folder), set()))
    paths = {path.relative_to(folder).as_posix(): path for path in found}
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
    with reading(str(folder)), os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith("."):
            continue
        target = os.path.realpath(entry) if entry.is_symlink() else f"{real}{os.sep}{entry.name}"
        with reading(entry.path):
            is_folder = entry.is_dir()
        path = Path(entry)
        if is_folder and not _is_our_folder(path):
            yield from _walk(path, target, entered)
        elif entry.is_file() and not _is_our_file(path):
            yield path, target


def _is_our_folder(folder: Path) -> bool:
    """A run's unfinished work, or a release."""
    with reading(str(folder)):
        return folder.name.endswith(_WORK_FOLDERS) or (folder / ".imatrix").is_dir()


def _is_our_file(path: Path) -> bool:
    """By its first bytes, since an output may have any name."""
    with reading(str(path)), path.open("rb", buffering=0) as file:
        return bool(_OUTPUT_START.match(file.read(64)))
