"""Whose model it is, and under which licence: from a card's front matter, or a GGUF header."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import webencodings

log = logging.getLogger(__name__)

_HUB = "https://huggingface.co"
_REPOSITORY = re.compile(r"(?:https://(?:huggingface|hf)\.co/)?([\w.-]+/[\w.-]+?)(?:\.git|/)?")
_CACHED = re.compile(r"models--([\w.-]+?)--([\w.-]+)")
# Not general.base_model.*, which names the model that this one was trained from.
_OWN_ADDRESSES = (
    "general.source.huggingface.repository",
    *(f"general.{source}{url}" for source in ("source.", "") for url in ("repo_url", "url")),
)


class Credits(NamedTuple):
    """Under the names that a model card has for them. What is not known is None."""

    base_model: str | None = None
    """The repository of the weights that are quantized, as OWNER/REPO."""
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None

    def completed_by(self, other: "Credits") -> "Credits":
        """A licence's three parts come from one place."""
        licensed = self if self.license else other
        return licensed._replace(base_model=self.base_model or other.base_model)


def of_header(metadata: Mapping[str, Any]) -> Credits:
    repositories = (_repository(metadata.get(key)) for key in _OWN_ADDRESSES)
    licence = (_text(metadata.get(f"general.license{part}")) for part in ("", ".name", ".link"))
    return Credits(next(filter(None, repositories), None), *licence)


def of_card(path: Path, repository: str | None) -> Credits:
    """`base_model` is the card's own, which for weights that were trained is their parent."""
    from huggingface_hub import RepoCard

    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8")
        card = RepoCard("".join(f"{line.rstrip()}\n" for line in text.splitlines())).data
    except FileNotFoundError:
        return Credits()
    except Exception as error:  # YAML has errors of its own.
        cause = " ".join(str(error).split())[:200]
        log.warning("The front matter of %s cannot be read for a licence: %s", path, cause)
        return Credits()
    link = _text(card.get("license_link"))
    if link and "://" not in link:  # A file of that repository.
        link = repository and f"{_HUB}/{repository}/blob/main/{link.removeprefix('./')}"
    base = _repository(_text(card.get("base_model")))
    return Credits(base, _text(card.get("license")), _text(card.get("license_name")), link)


def repository_of(folder: Path) -> str | None:
    """The one that a folder was downloaded from, if it is in the Hub's cache or is a clone."""
    if folder.parent.name == "snapshots" and (found := _CACHED.fullmatch(folder.parents[1].name)):
        return f"{found[1]}/{found[2]}"
    try:
        settings = (folder / ".git/config").read_text("utf-8", "replace")
    except OSError:
        return None
    remote = re.search(r"^\s*url\s*=\s*\S*?[/@](?:huggingface|hf)\.co[/:](\S+)", settings, re.M)
    return _repository(remote[1]) if remote else None


def _repository(value: object) -> str | None:
    found = _REPOSITORY.fullmatch(str(value or ""))
    return found[1] if found else None


def _text(value: object) -> str | None:
    """Of a list, its first item."""
    first = value[0] if isinstance(value, list) and value else value
    return first.strip() or None if isinstance(first, str) else None
