"""The files of a dataset on the Hub, which are read in parts instead of downloaded."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from imatrix.errors import TextError
from imatrix.formats.hub import SCHEME, explaining
from imatrix.text.readers.files import is_data

_PREFIX = re.compile(SCHEME.pattern + r"datasets([/\\]|$)", re.IGNORECASE)
_ADDRESS = re.compile(
    r"(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>(?>refs/(pr|convert)/[^/]+|[^/]+)))?(/(?P<path>.*))?"
)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?)(?![a-z])", re.IGNORECASE
)
_BLOCK = 1 << 20
_KEPT_BLOCKS = 16  # The columns of a table are read side by side.


class Address(NamedTuple):
    repo: str
    revision: str | None
    path: str

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://datasets/{self.repo}{revision}/{self.path}".rstrip("/")


def address(name: str) -> Address | None:
    """None unless `name` starts with hf://."""
    if not SCHEME.match(name):
        return None
    prefix = _PREFIX.match(name)
    found = _ADDRESS.fullmatch(name[prefix.end() :].replace("\\", "/")) if prefix else None
    if not found:
        raise TextError(f"{name} names no dataset; write hf://datasets/OWNER/REPO[/FILE].")
    return Address(found["repo"], found["revision"], (found["path"] or "").strip("/"))


class HubFile:
    """One file at one commit. It fetches the blocks that are read, and keeps the latest."""

    def __init__(self, given: Address, path: str, commit: str, size: int) -> None:
        self.address = given._replace(path=path)
        self.commit = commit
        self.size = size
        self._block = lru_cache(_KEPT_BLOCKS)(lambda n: self._fetch(n, min(n + _BLOCK, size)))

    def read(self, offset: int, length: int) -> bytes:
        end = min(offset + length, self.size)
        if offset >= end:
            return b""
        if end - offset > 2 * _BLOCK:
            return self._fetch(offset, end)
        starts = range(offset - offset % _BLOCK, end, _BLOCK)
        return b"".join(self._block(n)[max(offset - n, 0) : end - n] for n in starts)

    def _fetch(self, start: int, end: int) -> bytes:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
            http_backoff,
        )

        repo, revision, path = self.address
        with explaining(str(self.address), repo, revision, TextError):
            url = hf_hub_url(repo, path, repo_type="dataset", revision=self.commit)
            wanted = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
            response = http_backoff("GET", url, headers=build_hf_headers() | wanted, timeout=60)
            hf_raise_for_status(response)
            # A mirror may ignore the range, and send the whole file.
            data = response.content if response.status_code == 206 else response.content[start:end]
            if len(data) != end - start:
                raise OSError("the answer was cut off")
            return bytes(data)


def training_files(names: Sequence[str]) -> list[str]:
    """The data files among the paths in a dataset. Of several splits, `train`."""
    data = list(filter(is_data, names))
    return list(filter(_TRAINING.search, data)) or data


def has_splits(names: Sequence[str]) -> bool:
    """Whether these paths are mostly data of a training split and of another.

    A folder of articles or of source code may have a "train" and a "test" among its names too.
    """
    in_splits = [name for name in names if is_data(name) and _SPLIT.search(name)]
    training = list(filter(_TRAINING.search, in_splits))
    return 0 < len(training) < len(in_splits) and 2 * len(in_splits) >= len(names)


def find(given: Address) -> tuple[list[HubFile], bool]:
    """The files to read, and whether the Hub says that anybody may read them.

    They are the file that is named, the data files that match a pattern, or the `training_files`.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    repo, revision, path = given
    with explaining(str(given), repo, revision, TextError):
        api = HfApi()
        info = api.dataset_info(repo, revision=revision)
        # All files are read at this commit, even if the branch moves during the run.
        commit = info.sha or revision or "main"

        def listed(folder: str, recursive: bool) -> dict[str, int | None]:
            tree = api.list_repo_tree(
                repo, folder or None, recursive=recursive, revision=commit, repo_type="dataset"
            )
            return {each.path: each.size if isinstance(each, RepoFile) else None for each in tree}

        fixed, wild, _ = path.replace("?", "*").replace("[", "*").partition("*")
        sizes = listed(fixed.rpartition("/")[0], recursive=bool(wild or not path))
        if path in sizes and sizes[path] is None:
            sizes = listed(path, recursive=True)
    names = sorted(name for name, size in sizes.items() if size is not None)
    if path in names:
        chosen = [path]
    else:
        patterns = (path, f"{path}/*".lstrip("/"))
        names = [name for name in names if any(fnmatchcase(name, each) for each in patterns)]
        chosen = list(filter(is_data, names)) if wild else training_files(names)
    if not chosen:
        problem = "has no data files; name one" if names else "has no such file; check its name"
        raise TextError(f"Cannot fetch {given}: {repo} {problem} in its list of files on the Hub.")
    files = [HubFile(given, name, commit, sizes[name] or 0) for name in chosen]
    return files, info.private is False and info.gated is False
