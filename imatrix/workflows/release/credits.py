"""What a model's makers say of it, such as its licence: in a card's front matter, or a header."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import webencodings

from imatrix.errors import ModelError
from imatrix.formats.binary import opened
from imatrix.formats.header import read_keys
from imatrix.workflows.release import front_matter

log = logging.getLogger(__name__)

HUB = "https://huggingface.co"
_REPOSITORY = re.compile(r"(?:https://(?:huggingface|hf)\.co/)?([\w.-]+/[\w.-]+?)(?:\.git|/)?")
_LANGUAGES = "general.languages"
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
    pipeline_tag: str | None = None
    language: tuple[str, ...] = ()

    def completed_by(self, other: "Credits") -> "Credits":
        """A licence's three parts come from one place."""
        licensed = self if self.license else other
        return licensed._replace(
            base_model=self.base_model or other.base_model,
            pipeline_tag=self.pipeline_tag or other.pipeline_tag,
            language=self.language or other.language,
        )


def of_header(metadata: Mapping[str, Any]) -> Credits:
    repositories = (_repository(metadata.get(key)) for key in _OWN_ADDRESSES)
    return Credits(
        base_model=next(filter(None, repositories), None),
        license=_text(metadata.get("general.license")),
        license_name=_text(metadata.get("general.license.name")),
        license_link=_text(metadata.get("general.license.link")),
    )


def languages_of(model: Path) -> tuple[str, ...]:
    """They are a list, which a `ModelHeader` does not hold."""
    with opened(model, ModelError) as source:
        return _texts(read_keys(source, [_LANGUAGES]).values.get(_LANGUAGES))


def of_card(path: Path, repository: str | None) -> Credits:
    """`base_model` is the card's own, which for weights that were trained is their parent."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8")
        top, _ = front_matter.split("".join(f"{line.rstrip()}\n" for line in text.splitlines()))
        card = front_matter.parse(top)
    except FileNotFoundError:
        return Credits()
    except (OSError, ValueError) as error:
        log.warning("The front matter of %s cannot be read for a licence: %s", path, error)
        return Credits()
    link = _text(card.get("license_link"))
    if link and "://" not in link:  # A file of that repository.
        link = repository and f"{HUB}/{repository}/blob/main/{link.removeprefix('./')}"
    return Credits(
        base_model=_repository(_text(card.get("base_model"))),
        license=_text(card.get("license")),
        license_name=_text(card.get("license_name")),
        license_link=link,
        pipeline_tag=_text(card.get("pipeline_tag")),
        language=_texts(card.get("language")),
    )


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
    return next(iter(_texts(value)), None)


def _texts(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    return tuple(item.strip() for item in items if isinstance(item, str) and item.strip())
