"""A repository on the Hub that a release uploads to."""

import contextlib
import hashlib
import logging
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from json import JSONDecodeError
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from imatrix.errors import OutputError
from imatrix.progress import Reporting
from imatrix.store import digests
from imatrix.store.outputs import on_disk
from imatrix.units import byte_size

if TYPE_CHECKING:
    from huggingface_hub import CommitOperationAdd, HfApi
    from huggingface_hub.hf_api import RepoSibling

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# https://huggingface.co/docs/hub/storage-limits and /rate-limits
_LARGEST_FILE = 500 * 10**9
_FILES_IN_A_COMMIT = 99
_RATE_WINDOW = 300

_PAUSES = (1, 2, 4, 8, 16, 32)
_LONGEST_PAUSE = 3700  # Commits are counted by the hour.
_SILENCE = 300.0  # After so many seconds without a byte, a connection counts as dropped.
_SECRET = re.compile(r"(?<=[\w/])\?[^\s'\")]+=[^\s'\")]*|Bearer [^'\"]+|\bhf_\w{30,}")
_LOG_IN = "run `hf auth login`, or set HF_TOKEN, with a token that may write there"
_AGAIN = "run the same command again"


class _Listing(NamedTuple):
    commit: str | None
    """None if there is no such repository."""
    files: Mapping[str, "RepoSibling"]


class Destination:
    """Every failure is an OutputError with a remedy. No message holds a token."""

    def __init__(self, name: str, progress: Reporting = False, public: bool = False) -> None:
        """`name` is OWNER/REPO. Nothing is asked of the Hub yet."""
        self.name = name
        self._progress = progress
        self._to_be_public = public
        self._listing: _Listing | None = None
        self._digests_of_blobs: dict[str, str] = {}

    @property
    def address(self) -> str:
        """Of its page."""
        return f"{self._api.endpoint}/{self.name}"

    def require_access(self) -> None:
        """Refuses a token that is missing or may not write there. It changes nothing."""
        action = f"upload to {self.name}"
        user = self._ask(action, self._api.whoami)
        if self._list().commit:
            self._ask(action, partial(self._api.auth_check, self.name, write=True))
        elif obstacle := _obstacle_to_creating(self.name, user):
            raise OutputError(f"Cannot {action}: {obstacle}.")

    def digest(self, name: str) -> str | None:
        """The SHA-256 of the file that the repository has under this name, if it has one."""
        listing = self._listing or self._list()
        file = listing.files.get(name)
        if not file:
            return None
        if file.lfs:
            return file.lfs.sha256
        # Git names a small file by another hash.
        blob = file.blob_id or f"{listing.commit}/{name}"
        if blob not in self._digests_of_blobs:
            content = self._ask(f"read {name} in {self.name}", partial(self._read, name, listing))
            self._digests_of_blobs[blob] = hashlib.sha256(content).hexdigest()
        return self._digests_of_blobs[blob]

    def put(self, files: Mapping[str, tuple[Path, str]], stale: Collection[str] = ()) -> None:
        """Uploads, in one commit, those that it lacks: by name, each file and its SHA-256.

        The `stale` ones go in the same commit. It returns only once the Hub has confirmed each by
        its hash. A repository that does not exist is made, and is private unless it is to be
        `public`. More changes than the Hub advises for a commit take several, the stale ones last.
        """
        # The caller may delete its copies next, so what the Hub said hours ago will not do.
        listing = self._list()
        lacking = {name: path for name, (path, sha) in files.items() if self.digest(name) != sha}
        sizes = {name: self._size(path) for name, path in lacking.items()}
        if lacking and not listing.commit:
            create = partial(self._api.create_repo, self.name, private=True, exist_ok=True)
            self._ask(f"create {self.name}", create)
        if self._to_be_public and (lacking or listing.commit):  # Private storage has a small quota.
            self.make_public()
        additions = {name: self._send(name, path, sizes[name]) for name, path in lacking.items()}
        changes = [*lacking, *sorted((listing.files.keys() & stale) - files.keys())]
        for start in range(0, len(changes), _FILES_IN_A_COMMIT):
            names = changes[start : start + _FILES_IN_A_COMMIT]
            commit = partial(self._commit, names, additions)
            listing = self._list(self._ask(f"commit to {self.name}", commit))
        for name, (path, digest) in files.items():
            confirmed = self.digest(name) == digest
            if confirmed and name in sizes:
                confirmed = listing.files[name].size == sizes[name]
            if not confirmed:
                raise OutputError(
                    f"After the upload, {self.name} does not have {name} with the hash of {path}; "
                    f"check that nothing else writes to either, and {_AGAIN}."
                )

    def fetch(self, name: str, folder: Path) -> Path:
        """Downloads a file into a folder of ours, and not into the Hub's cache."""
        action = f"fetch {name} from {self.name}"
        expected = self.digest(name)
        if not (expected and self._listing):
            raise OutputError(f"Cannot {action}: it is not there; {_AGAIN} to make it anew.")
        # huggingface-hub keeps records of its own beside the file, and a part of it if killed.
        scratch = folder / ".download"
        shutil.rmtree(scratch, ignore_errors=True)
        download = partial(self._api.hf_hub_download, self.name, name, local_dir=scratch)
        try:
            self._ask(action, partial(download, revision=self._listing.commit))
            if digests.of_file(scratch / name, self._progress) != expected:
                raise OutputError(f"Cannot {action}: it arrived with another hash; {_AGAIN}.")
            with on_disk(folder):
                return (scratch / name).replace(folder / name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def make_public(self) -> None:
        change = partial(self._api.update_repo_settings, self.name, private=False)
        self._ask(f"make {self.name} public", change)
        self._to_be_public = False

    @cached_property
    def _api(self) -> "HfApi":
        from huggingface_hub import HfApi

        return HfApi(token=True)  # It looks the token up for each request.

    def _list(self, commit: str | None = None) -> _Listing:
        self._listing = self._ask(f"list {self.name}", partial(self._files_at, commit))
        return self._listing

    def _files_at(self, commit: str | None) -> _Listing:
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            info = self._api.model_info(
                self.name, revision=commit, files_metadata=True, timeout=_SILENCE
            )
        except RepositoryNotFoundError:
            return _Listing(None, {})
        return _Listing(info.sha, {file.rfilename: file for file in info.siblings or ()})

    def _read(self, name: str, listing: _Listing) -> bytes:
        from huggingface_hub import get_session, get_token, hf_hub_url, hf_raise_for_status

        url = hf_hub_url(self.name, name, revision=listing.commit)
        response = get_session().get(url, headers={"Authorization": f"Bearer {get_token()}"})
        hf_raise_for_status(response)
        return response.content

    def _size(self, path: Path) -> int:
        if not path.is_file():
            raise OutputError(f"{path} is neither here nor in {self.name}; {_AGAIN} to make it.")
        size = path.stat().st_size
        if size > _LARGEST_FILE:
            raise OutputError(
                f"{path} has {byte_size(size)}, and the Hub takes no file over 500 GB; "
                "give a smaller --split-max-size."
            )
        return size

    def _send(self, name: str, path: Path, size: int) -> "CommitOperationAdd":
        """Given several files, huggingface-hub uses threads that Ctrl-C has to wait for."""
        from huggingface_hub import CommitOperationAdd

        def send() -> CommitOperationAdd:
            # It is not told our hash, which the Hub could then repeat without having the bytes.
            addition = CommitOperationAdd(name, path.absolute())
            self._api.preupload_lfs_files(self.name, [addition], free_memory=False)
            return addition

        log.info("Uploading %s (%s) to %s.", name, byte_size(size), self.name)
        return self._ask(f"upload {path} to {self.name}", send)

    def _commit(
        self, names: Sequence[str], additions: Mapping[str, "CommitOperationAdd"]
    ) -> str | None:
        """Deletes the names that are no additions. Returns the commit that has it all done.

        A commit whose answer was lost may have gone through, so this looks before each try.
        """
        from huggingface_hub import CommitOperation, CommitOperationDelete

        listing = self._files_at(None)
        operations: list[CommitOperation] = []
        for name in names:
            file = listing.files.get(name)
            if name not in additions:
                if file:
                    operations.append(CommitOperationDelete(name))
            elif not (file and _is_same(file, additions[name])):
                operations.append(additions[name])
        if not operations:
            return listing.commit
        verb = "Upload" if names[0] in additions else "Delete"
        message = f"{verb} {names[0]}" if len(names) == 1 else f"Update {len(names)} files"
        return self._api.create_commit(self.name, operations, commit_message=message).oid

    def _ask(self, action: str, request: Callable[[], Result]) -> Result:
        """huggingface-hub retries the transfer of a file, but no commit and few other requests."""
        pauses = iter(_PAUSES)
        bars = self._progress is True and sys.stderr is not None and sys.stderr.isatty()
        while True:
            try:
                with _client_settings(bars):
                    return request()
            except Exception as failure:  # The HTTP client and Xet have errors of their own.
                cause, remedy, wait = _diagnose(failure)
            # Raised out here, our error does not carry the failure, whose address may be signed.
            pause = next(pauses, None)
            if pause is None or wait is None or wait > _LONGEST_PAUSE:
                raise OutputError(f"Cannot {action}: {cause}; {remedy}.")
            pause = max(pause, wait)
            log.warning("Cannot %s yet: %s. The next try is in %d s.", action, cause, pause)
            sleep(pause)


def _is_same(file: "RepoSibling", addition: "CommitOperationAdd") -> bool:
    if file.lfs:
        return file.lfs.sha256 == addition.upload_info.sha256.hex()
    if file.size != addition.upload_info.size:
        return False
    with addition.as_file() as local:
        blob = b"blob %d\0" % addition.upload_info.size + local.read()
    return file.blob_id == hashlib.sha1(blob, usedforsecurity=False).hexdigest()


def _obstacle_to_creating(name: str, user: Mapping[str, Any]) -> str | None:
    """By what whoami tells. Whatever it leaves open is for the Hub to refuse."""
    owner = name.partition("/")[0]
    roles = {org["name"].lower(): org.get("roleInOrg") for org in user.get("orgs", ())}
    roles[user["name"].lower()] = "admin"
    if roles.get(owner.lower(), "read") == "read":
        return (
            f"{user['name']} may not make a repository for {owner}; check the owner's name, "
            "or ask for the right to write there"
        )
    token = user.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read":
        return f"the token may only read; {_LOG_IN}"
    if token.get("role") == "fineGrained":
        permissions = [
            permission
            for scope in token.get("fineGrained", {}).get("scoped", ())
            if scope["entity"].get("name", owner).lower() == owner.lower()
            for permission in scope["permissions"]
        ]
        if not any(re.fullmatch(r"repo\..*write", permission) for permission in permissions):
            return f"the token may not make a repository for {owner}; {_LOG_IN}"
    return None


class _Diagnosis(NamedTuple):
    cause: str
    remedy: str
    wait: int | None = None
    """The fewest seconds before another try. None if that would fail in the same way."""


def _diagnose(failure: BaseException) -> _Diagnosis:
    from huggingface_hub import errors

    if isinstance(failure, errors.OfflineModeIsEnabled):
        return _Diagnosis("HF_HUB_OFFLINE is set", "unset it")
    if isinstance(failure, errors.LocalTokenNotFoundError):
        return _Diagnosis("there is no token", _LOG_IN)
    if isinstance(failure, errors.HFValidationError):
        return _Diagnosis("that is no valid name for a repository", "write it as OWNER/REPO")
    text = _tidy(str(failure)) or type(failure).__name__
    if text.startswith("Invalid metadata"):
        return _Diagnosis(text, f"mend the card's header, and {_AGAIN}")
    if (response := getattr(failure, "response", None)) is not None:
        detail = getattr(failure, "server_message", None) or response.headers.get("X-Error-Message")
        # A signed link takes no token. It expires, or is used up, and another try gets a new one.
        if response.status_code in (403, 404) and "Authorization" not in response.request.headers:
            return _Diagnosis("the Hub's storage no longer takes its link", _AGAIN, 0)
        return _of_status(response.status_code, detail or response.reason_phrase, response.headers)
    if failure.__cause__ and isinstance(failure, RuntimeError | errors.LocalEntryNotFoundError):
        return _diagnose(failure.__cause__)
    if status := re.search(r"HTTP status \w+ error \((\d{3}) ([^)]*)\)", str(failure)):  # Xet's.
        return _of_status(int(status[1]), status[2], {})
    if isinstance(failure, OSError) and failure.errno and not isinstance(failure, ConnectionError):
        return _Diagnosis(text, f"check the file and its disk, and {_AGAIN}")
    if isinstance(failure, ValueError) and not isinstance(failure, JSONDecodeError):
        return _of_status(400, text, {})
    return _Diagnosis(text, f"check the connection and HF_ENDPOINT, and {_AGAIN}", 0)


def _of_status(status: int, detail: str, headers: Mapping[str, str]) -> _Diagnosis:
    cause = f"the Hub answers {status} ({_tidy(detail)})"
    if status == 429:
        wait = _wait_asked_for(detail, headers)
        remedy = f"wait for the rate limit to pass, and {_AGAIN}"
        return _Diagnosis(cause, remedy, _RATE_WINDOW if wait is None else wait)
    if status >= 500 or status in (408, 409, 412):  # The last two: another commit was under way.
        return _Diagnosis(cause, f"{_AGAIN} later", _wait_asked_for(detail, headers) or 0)
    if status == 402 or re.search(r"storage|quota", detail, re.IGNORECASE):
        return _Diagnosis(
            cause,
            "free some storage, buy more, or make the repository public in its settings, "
            f"and {_AGAIN}",
        )
    if status == 403 and detail == "Forbidden":  # Xet does not pass the reason on.
        return _Diagnosis(cause, "check the account's storage quota, and that the token may write")
    if status in (401, 403):
        return _Diagnosis(cause, _LOG_IN)
    if status == 413:
        return _Diagnosis(cause, "give a smaller --split-max-size")
    return _Diagnosis(cause, f"check the repository on the Hub, and {_AGAIN}")


def _wait_asked_for(detail: str, headers: Mapping[str, str]) -> int | None:
    """In seconds, with one to spare. The limit on commits is told only in words."""
    waits = re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    waits += re.findall(r"^\d+$", headers.get("Retry-After", ""))
    seconds = list(map(int, waits))
    if told := re.search(r"retry this action in (?:about )?(\d+) (second|minute|hour)", detail):
        seconds.append(int(told[1]) * {"second": 1, "minute": 60, "hour": 3600}[told[2]])
    return max(seconds) + 1 if seconds else None


def _tidy(text: str) -> str:
    """Another's words, fit for a line of ours."""
    text = re.sub(r"https?://\S+|[\x00-\x1f\x7f]", " ", _SECRET.sub("", text))
    return " ".join(text.split())[:300].rstrip(".")


@contextlib.contextmanager
def _client_settings(bars: bool) -> Iterator[None]:
    """By itself, huggingface-hub draws bars, logs signed addresses and waits for ever."""
    from huggingface_hub import get_session
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    def redact(record: logging.LogRecord) -> bool:
        record.msg = _SECRET.sub("", record.getMessage())
        record.args = ()
        return True

    with contextlib.ExitStack() as stack:
        if not (bars or are_progress_bars_disabled()):
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        logger = logging.getLogger(get_session.__module__)
        logger.addFilter(redact)
        stack.callback(logger.removeFilter, redact)
        session = get_session()
        stack.callback(setattr, session, "timeout", session.timeout)
        session.timeout = _SILENCE
        yield
