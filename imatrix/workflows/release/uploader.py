"""A repository on the Hub that a release uploads to."""

from collections.abc import Collection, Mapping
from pathlib import Path

from imatrix.progress import Reporting


class Destination:
    """Every failure is an OutputError with a remedy. No message holds a token."""

    def __init__(self, name: str, progress: Reporting = False) -> None:
        """`name` is OWNER/REPO. Nothing is asked of the Hub yet."""
        self.name = name
        self._progress = progress

    @property
    def address(self) -> str:
        """Of its page."""
        raise NotImplementedError

    def require_access(self) -> None:
        """Refuses a token that is missing or may not write there. It changes nothing."""
        raise NotImplementedError

    def digest(self, name: str) -> str | None:
        """The SHA-256 of the file that the repository has under this name, if it has one."""
        raise NotImplementedError

    def put(self, files: Mapping[str, tuple[Path, str]], stale: Collection[str] = ()) -> None:
        """Uploads, in one commit, those that it lacks: by name, each file and its SHA-256.

        The `stale` ones go in the same commit. It returns only once the Hub has confirmed each by
        its hash. A repository that does not exist is made, and is private.
        """
        raise NotImplementedError

    def fetch(self, name: str, folder: Path) -> Path:
        """Downloads a file into a folder of ours, and not into the Hub's cache."""
        raise NotImplementedError

    def make_public(self) -> None:
        raise NotImplementedError
