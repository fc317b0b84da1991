"""The name of a model or an imatrix -> its file: a local path, or a download from the Hub."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imatrix.errors import ImatrixError, ModelError
from imatrix.formats import splits

# pathlib turns hf:// into hf:/, and on Windows into hf:\.
SCHEME = re.compile(r"hf:[/\\]+", re.IGNORECASE)
_ADDRESS = re.compile(
    r"(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>(?>refs/pr/\d+|[^/]+)))?"
    r"/(?P<file>.+\.gguf|[^@]*[^@/])(@(?P<trailing>.+))?",
    re.IGNORECASE,
)
_MEANINGS = {
    401: "set HF_TOKEN to a valid one",
    403: "set HF_TOKEN to a token that may read this repository",
    429: "wait five minutes for the rate limit to pass, or set HF_TOKEN for a higher one",
    500: "the fault is the server's, so try again later",
}


def resolve(
    given: str | os.PathLike[str], progress: bool = False, *, error: type[ImatrixError] = ModelError
) -> Path:
    """The local file. For hf://OWNER/REPO[@REVISION]/FILE, fetch all its parts or raise `error`."""
    name = os.fspath(given)
    scheme = SCHEME.match(name)
    if not scheme:
        return Path(name)
    address = _ADDRESS.fullmatch(name[scheme.end() :].replace("\\", "/"))
    if not address or ".." in address["file"].split("/"):
        raise error(f"{name} names no file; write hf://OWNER/REPO/FILE.gguf.")
    files = splits.all_parts(address["file"])
    repo, revision = address["repo"], address["revision"] or address["trailing"]
    first = _download(repo, files[0], revision, progress, error)
    # The cache names a folder after its commit. Asking for that keeps the parts together, even if
    # the branch moves during a download of hours.
    commit = first.parents[files[0].count("/")].name
    for file in files[1:]:
        _download(repo, file, commit, progress, error)
    return first


def _download(
    repo: str, file: str, revision: str | None, progress: bool, error: type[ImatrixError]
) -> Path:
    from huggingface_hub import errors, hf_hub_download
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options["disable"] = None if progress else True
            super().__init__(*args, **options)

    def fetch(*waits: int) -> Path:
        """huggingface-hub waits out a 429, and retries a 5xx except to the download itself."""
        try:
            return Path(hf_hub_download(repo, file, revision=revision, tqdm_class=Bar))
        except errors.HfHubHTTPError as failure:
            if not waits or failure.response.status_code < 500:
                raise
        time.sleep(waits[0])
        return fetch(*waits[1:])

    with explaining(f"hf://{repo}/{file}", repo, revision, error):
        return fetch(1, 2, 4, 8)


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
        problem = _answer(failure.__cause__) or (
            "it is not in the cache, and the Hub cannot be reached; "
            "check the connection, HF_ENDPOINT and HF_HUB_OFFLINE"
        )
    except errors.EntryNotFoundError:
        problem = f"{repo} has no such file; check its list of files on the Hub"
    except errors.HFValidationError:
        problem = f"{repo} is not a valid name for a repository; check its spelling"
    except Exception as failure:  # The HTTP client and the Xet client have errors of their own.
        cause = " ".join(str(failure).split())[:200] or type(failure).__name__
        problem = _answer(failure) or f"the download failed ({cause}); run the command again"
    raise error(f"Cannot fetch {name}: {problem}.")


def _answer(failure: BaseException | None) -> str | None:
    """What the Hub meant, if it answered."""
    response = getattr(failure, "response", None)
    if response is None or (status := response.status_code) < 400:
        return None
    detail = response.headers.get("X-Error-Message") or response.reason_phrase
    meaning = _MEANINGS.get(500 if status >= 500 else status, "check the name and HF_ENDPOINT")
    return f"the Hub answers {status} ({detail[:200]}); {meaning}"
