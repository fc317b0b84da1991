"""The name of a model or an imatrix -> its file: a local path, or a download from the Hub."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from imatrix.errors import ImatrixError, ModelError
from imatrix.formats import names, splits

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# pathlib turns hf:// into hf:/, and on Windows into hf:\.
SCHEME = re.compile(r"hf:[/\\]+", re.IGNORECASE)
_ADDRESS = re.compile(
    r"hf:/+(?P<name>[^/@:]+/[^/@:]+)(@(?P<revision>(?>refs/pr/\d+|[^/:]+)))?(:(?P<type>[^/]*))?"
    r"(/(?P<file>.+\.gguf|[^@]*[^@/])(@(?P<trailing>.+))?|/?)",
    re.IGNORECASE,
)
#: As files' names spell them, from the one to prefer.
UNQUANTIZED = ("BF16", "F16", "FP16", "F32", "FP32")
USUAL = "latest"  # In place of a type: what llama.cpp's -hf takes when it is given none.
_USUAL_TYPES = ("Q4_K_M", "Q8_0")
_SHOWN = 8
_UNREACHABLE = "the Hub cannot be reached; check the connection, HF_ENDPOINT and HF_HUB_OFFLINE"
_MEANINGS = {
    401: "set HF_TOKEN to a valid one",
    403: "set HF_TOKEN to a token that may read this repository",
    429: "wait five minutes for the rate limit to pass, or set HF_TOKEN for a higher one",
    500: "the fault is the server's, so try again later",
}


def resolve(
    given: str | os.PathLike[str], progress: bool = False, *, error: type[ImatrixError] = ModelError
) -> Path:
    """The local file. For an `Address`, fetch all its parts or raise `error`.

    Only a model can be named by its repository, and a model is wanted if `error` is ModelError.
    """
    name = os.fspath(given)
    if not SCHEME.match(name):
        return Path(name)
    address = Address.parse(name)
    if not address or not (address.file or error is ModelError):
        raise error(f"{name} names no file; write hf://OWNER/REPO/FILE.gguf.")
    file = address.file
    if not file:
        file = Repository.at(address).model_file()
        log.info("The model is %s.", address.of_file(file))
    parts = splits.all_parts(file)
    return _fetch(address, parts, progress, error) / parts[0]


class Address(NamedTuple):
    """hf://OWNER/REPO[@REVISION][:TYPE][/FILE]. The revision may follow the file instead."""

    name: str
    revision: str | None = None
    type: str | None = None
    file: str | None = None

    @classmethod
    def parse(cls, given: str | os.PathLike[str]) -> Self | None:
        """None for anything that is no address."""
        found = _ADDRESS.fullmatch(os.fspath(given).replace("\\", "/"))
        if not found:
            return None
        name = found["name"]
        file = found["file"]
        if (file and ".." in file.split("/")) or (not file and name.endswith(".gguf")):
            return None
        return cls(name, found["revision"] or found["trailing"], found["type"] or None, file)

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> Self | None:
        """A repository's address. None for anything else, such as the address of a file."""
        address = cls.parse(given)
        return address if address and not address.file else None

    @property
    def repository(self) -> str:
        return f"hf://{self.name}@{self.revision}" if self.revision else f"hf://{self.name}"

    def of_file(self, file: str) -> str:
        return f"{self.repository}/{file}"


@dataclass(frozen=True)
class Repository:
    address: Address
    commit: str
    files: dict[str, int]
    """Each one's size, or 0 where the Hub does not tell."""
    cached: bool = False
    """Whether these are only the files that have been downloaded."""

    @classmethod
    def at(cls, address: Address) -> "Repository":
        """Where the Hub cannot be reached, as much of it as has been downloaded."""
        from huggingface_hub import model_info

        name = address.name
        revision = address.revision
        with explaining(address.repository, name, revision, ModelError):
            try:
                info = _patiently(model_info, name, revision=revision, files_metadata=True)
            except Exception as failure:  # The HTTP client has errors of its own.
                if not _answer(failure) and (cached := _cached(address)):
                    return cached
                raise
        files = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        return cls(address, str(info.sha), dict(sorted(files.items())))

    def model_file(self, preferred: Sequence[str] = UNQUANTIZED) -> str:
        """The model of the address's type. With none: of a `preferred` type, or the largest."""
        name = self.address.name
        kind = self.address.type
        models = names.models_among(self.files)
        if kind == USUAL:
            found = names.of_type(models, _USUAL_TYPES) or models
        else:
            found = names.of_type(models, [kind] if kind else preferred)
        if found:
            return found[0]
        shown = ", ".join(models[:_SHOWN]) + (" and more" if len(models) > _SHOWN else "")
        if self.cached:  # The best of what happens to be here need not be the repository's best.
            others = f", or name what the cache has: {shown}" if models else ""
            raise ModelError(
                f"No {kind or 'unquantized'} model of {name} is in the cache, "
                f"and {_UNREACHABLE}{others}."
            )
        if not models:
            raise ModelError(f"{name} has no GGUF model; name a repository of GGUF files.")
        if kind:
            raise ModelError(f"{name} has no model of the type {kind}; it has {shown}.")
        return max(models, key=lambda model: sum(map(self.size, splits.all_parts(model))))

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
        parts = dict.fromkeys(part for file in files for part in splits.all_parts(file))
        return _fetch(self.address, list(parts), progress, ModelError)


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
                files = dict(sorted(files.items()))
                return Repository(address, state.commit_hash, files, cached=True)
    return None


def _fetch(
    address: Address, files: Sequence[str], progress: bool, error: type[ImatrixError]
) -> Path:
    """The folder in the cache that then holds the files."""
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options["disable"] = None if progress else True
            super().__init__(*args, **options)

    def download(file: str, revision: str | None) -> str:
        repo = address.name
        with explaining(f"hf://{repo}/{file}", repo, revision, error):
            return _patiently(hf_hub_download, repo, file, revision=revision, tqdm_class=Bar)

    # The first goes by its branch, so that the cache can answer for that branch when offline.
    folder = Path(download(files[0], address.revision)).parents[files[0].count("/")]
    # The cache names a folder after its commit. Asking for that keeps the files together, even if
    # the branch moves during a download of hours.
    for file in files[1:]:
        download(file, folder.name)
    return folder


def _patiently(request: Callable[..., Result], *args: Any, **options: Any) -> Result:
    """huggingface-hub retries a 5xx only when it asks about a file, and not when it gets one."""
    from huggingface_hub import errors

    for seconds in (1, 2, 4, 8):
        try:
            return request(*args, **options)
        except errors.HfHubHTTPError as failure:
            if failure.response.status_code < 500:
                raise
        time.sleep(seconds)
    return request(*args, **options)


@contextlib.contextmanager
def explaining(
    name: str, repo: str, revision: str | None, error: type[ImatrixError]
) -> Iterator[None]:
    """Turns whatever goes wrong in fetching `name` into an `error` with a cause and a remedy."""
    from huggingface_hub import errors

    try:
        yield
        return
    except errors.OfflineModeIsEnabled:
        problem = "HF_HUB_OFFLINE is set; unset it, or give a local file"
    except errors.GatedRepoError:
        problem = f"{repo} is gated; accept its terms on the Hub, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = f"there is no repository {repo}; check the name, or set HF_TOKEN if it is private"
    except errors.RevisionNotFoundError:
        problem = f"{repo} has no revision {revision}; check the branch, tag or commit"
    except errors.LocalEntryNotFoundError as failure:  # The cache was the last resort.
        problem = _answer(failure.__cause__) or f"it is not in the cache, and {_UNREACHABLE}"
    except errors.EntryNotFoundError:
        problem = f"{repo} has no such file; check its list of files on the Hub"
    except errors.HFValidationError:
        problem = f"{repo} is not a valid name for a repository; check its spelling"
    except Exception as failure:  # The HTTP client and the Xet client have errors of their own.
        cause = " ".join(str(failure).split())[:200] or type(failure).__name__
        problem = _answer(failure) or f"{cause.rstrip('.')}; check the connection, and try again"
    raise error(f"Cannot fetch {name}: {problem}.")


def _answer(failure: BaseException | None) -> str | None:
    """What the Hub meant, if it answered."""
    response = getattr(failure, "response", None)
    if response is None or (status := response.status_code) < 400:
        return None
    detail = response.headers.get("X-Error-Message") or response.reason_phrase
    meaning = _MEANINGS.get(500 if status >= 500 else status, "check the name and HF_ENDPOINT")
    return f"the Hub answers {status} ({detail[:200]}); {meaning}"
