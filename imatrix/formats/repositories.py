"""What a repository on the Hub holds, and which of its files llama.cpp's -hf would take."""

import contextlib
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from imatrix.errors import ModelError
from imatrix.formats import hub, names

log = logging.getLogger(__name__)

_ADDRESS = re.compile(
    r"hf:/+(?P<name>[^/@:]+/[^/@:]+)(@(?P<revision>refs/pr/\d+|[^/:]+))?(:(?P<type>[^/]*))?/?",
    re.IGNORECASE,
)
_USUAL_TYPES = ("Q4_K_M", "Q8_0")
_SHOWN = 8


class Address(NamedTuple):
    """hf://OWNER/REPO[@REVISION][:TYPE]."""

    name: str
    revision: str | None = None
    type: str | None = None

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> Self | None:
        """None for anything else, such as the address of a file."""
        found = _ADDRESS.fullmatch(os.fspath(given).replace("\\", "/"))
        if not found or found["name"].endswith(".gguf"):
            return None
        return cls(found["name"], found["revision"], found["type"] or None)

    def of_file(self, file: str) -> str:
        return f"hf://{self.name}{f'@{self.revision}' if self.revision else ''}/{file}"


@dataclass(frozen=True)
class Repository:
    address: Address
    commit: str
    files: dict[str, int]
    """Each one's size, or 0 where the Hub does not tell."""

    @classmethod
    def at(cls, address: Address) -> "Repository":
        """Where the Hub cannot be reached, as much of it as has been downloaded."""
        from huggingface_hub import errors, model_info

        try:
            info = model_info(address.name, revision=address.revision, files_metadata=True)
        except errors.RepositoryNotFoundError:
            problem = (
                "there is no such repository; check the name, or set HF_TOKEN if it is private"
            )
        except errors.RevisionNotFoundError:
            problem = f"it has no revision {address.revision}; check the branch, tag or commit"
        except errors.HFValidationError:
            problem = "that is not a valid name for a repository; check its spelling"
        except Exception as failure:  # The HTTP client has errors of its own.
            if cached := _cached(address):
                return cached
            cause = " ".join(str(failure).split())[:200] or type(failure).__name__
            problem = f"{cause.rstrip('.')}; check the connection, HF_ENDPOINT and HF_HUB_OFFLINE"
        else:
            files = {file.rfilename: file.size or 0 for file in info.siblings or ()}
            return cls(address, str(info.sha), dict(sorted(files.items())))
        raise ModelError(f"Cannot list the files of {address.name} on the Hub: {problem}.")

    def model_file(self, preferred: Sequence[str] = _USUAL_TYPES) -> str:
        """The model of the address's type. With none: of a `preferred` type, or else the first."""
        name, _, kind = self.address
        models = names.models_among(self.files)
        if not models:
            raise ModelError(f"{name} has no GGUF model; name a repository of GGUF files.")
        found = (
            names.of_type(models, [kind]) if kind else names.of_type(models, preferred) or models
        )
        if not found:
            shown = ", ".join(models[:_SHOWN]) + " and more" * bool(models[_SHOWN:])
            raise ModelError(f"{name} has no model of the type {kind}; it has {shown}.")
        return found[0]

    def size(self, file: str) -> int:
        """Some mirrors list no sizes, and are then asked for the file's. 0 if that fails too."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if file in self.files and not self.files[file]:
            with contextlib.suppress(Exception):  # The download will say what is wrong.
                url = hf_hub_url(self.address.name, file, revision=self.address.revision)
                self.files[file] = get_hf_file_metadata(url).size or 0
        return self.files.get(file, 0)

    def fetch(self, files: Sequence[str], progress: bool = False) -> Path:
        """Downloads what is not in the cache yet, and returns the repository's folder there."""
        # The first goes by its branch, so that the cache can answer for that branch when offline.
        first = hub.resolve(self.address.of_file(files[0]), progress)
        folder = first.parents[files[0].count("/")]
        for file in files[1:]:
            hub.resolve(self.address._replace(revision=folder.name).of_file(file), progress)
        return folder


def with_file(model: str) -> str:
    """For a repository's address, that of the model in it. Anything else stays as it is."""
    if not (address := Address.of(model)):
        return model
    chosen = address.of_file(Repository.at(address).model_file())
    log.info("The model is %s.", chosen)
    return chosen


def _cached(address: Address) -> Repository | None:
    from huggingface_hub import errors, scan_cache_dir

    try:
        repositories = scan_cache_dir().repos
    except (errors.CacheNotFound, OSError):
        return None
    for repository in repositories:
        if (repository.repo_type, repository.repo_id) != ("model", address.name):
            continue
        for state in repository.revisions:
            if (address.revision or "main") in (*state.refs, state.commit_hash):
                files = {
                    file.file_path.relative_to(state.snapshot_path).as_posix(): file.size_on_disk
                    for file in state.files
                }
                return Repository(address, state.commit_hash, dict(sorted(files.items())))
    return None
