"""Puts a card into a release's README.md, here and on the Hub, and keeps the publisher's text."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from imatrix.errors import OutputError
from imatrix.store.keys import Key
from imatrix.store.outputs import on_disk, replacing
from imatrix.store.workdir import Record
from imatrix.workflows.release import front_matter
from imatrix.workflows.release.inventory import Inventory, Step
from imatrix.workflows.release.marked_card import BEGIN, END, MarkedCard

log = logging.getLogger(__name__)

CARD = "README.md"
SECOND_CARD = "README.imatrix.md"

# Its facts are our part of the card. It has outputs only if the card is from before the marks.
_RECORD = "card"
_KEY = Key("card 1")
_INVITATION = f"To have the card within it, give it the two lines {BEGIN} and {END}."


def write(inventory: Inventory, keys: Mapping[str, Any], text: str) -> Path:
    """A README.md without the marks stays, and the card gets another name."""
    path = inventory.folder / CARD
    second = inventory.folder / SECOND_CARD
    spare = _read(inventory, second)
    if spare and spare.own and not os.path.lexists(path):
        with on_disk(inventory.folder):
            second.replace(path)
    earlier = _read(inventory, path)
    if earlier is None:
        message = "%s is your own and stays as it is, so the card is in %s, for the upload too. %s"
        log.warning(message, path, second, _INVITATION)
        path = second
        earlier = spare
    elif spare and not spare.own:
        with on_disk(inventory.folder):
            second.unlink(missing_ok=True)
    if earlier is None:
        earlier = MarkedCard()
        inventory.set_aside(path)
    _save(inventory, path, _updated(inventory, earlier, keys, text, str(path)))

    before = inventory.work.records.get(_RECORD, Record(_KEY))
    unmarked = [*before.facts.get("unmarked", ()), *before.outputs.values()]
    record = Record(_KEY, {"top": front_matter.spell(keys), "text": text, "unmarked": unmarked})
    if record != before:
        inventory.work.commit(_RECORD, record)
    return path


def upload(inventory: Inventory, path: Path) -> None:
    """What the publisher wrote on the Hub stays there, and comes into the card here too.

    `path` is what `write` has returned.
    """
    destination = inventory.destination
    assert destination
    name = CARD
    remote = _fetch(inventory, name, path)
    if remote is None:
        name = SECOND_CARD
        remote = _fetch(inventory, name, path)
        if remote is None:
            raise OutputError(
                f"Both {CARD} and {name} in {destination.name} are your own, so the card has no "
                f"place there. Choose one. {_INVITATION}"
            )
        message = "The %s in %s is your own and stays as it is, so the card goes there as %s. %s"
        log.warning(message, CARD, destination.name, name, _INVITATION)

    local = _read(inventory, path)
    assert local
    record_name = f"{_RECORD} in {destination.name}"
    record = inventory.work.records.get(record_name)
    # What both copies had of the publisher's when they were last the same.
    shared = record.facts["own"] if record else None
    if remote.own != local.own and (remote.own != shared or local.own is None):
        facts = inventory.work.records[_RECORD].facts
        keys = front_matter.parse(facts["top"])
        remote = _updated(inventory, remote, keys, facts["text"], f"{destination.name}/{name}")
        if local.own not in (shared, None):
            log.warning(
                "Your text in %s and in the %s of %s has changed in both. Each keeps its own; "
                "make them the same, or delete the one here.",
                path,
                name,
                destination.name,
            )
            staged = _workspace(inventory) / name
            _save(inventory, staged, remote)
            destination.put({name: (staged, inventory.digest(staged))})
            staged.unlink()
            return
        local = remote
        _save(inventory, path, local)
    destination.put({name: (path, inventory.digest(path))})
    if local.own != shared:
        inventory.work.commit(record_name, Record(_KEY, {"own": local.own}))


def _read(inventory: Inventory, path: Path) -> MarkedCard | None:
    """None if the file is the publisher's alone."""
    if not os.path.lexists(path) or inventory.is_ours(path.name):
        return MarkedCard()
    return MarkedCard.read(_bytes(path))


def _fetch(inventory: Inventory, name: str, local: Path) -> MarkedCard | None:
    """As `_read`, for the file on the Hub. The Hub starts a repository with only front matter."""
    destination = inventory.destination
    assert destination
    digest = destination.digest(name)
    unmarked = inventory.work.records[_RECORD].facts["unmarked"]
    if digest in (None, inventory.digest(local), *unmarked):  # It has nothing that we lack.
        return _read(inventory, local)
    fetched = destination.fetch(name, _workspace(inventory))
    data = _bytes(fetched)
    fetched.unlink()
    return MarkedCard.read(data, or_without_text=True)


def _updated(
    inventory: Inventory, earlier: MarkedCard, keys: Mapping[str, Any], text: str, place: str
) -> MarkedCard:
    card = earlier.updated(keys, text)
    if earlier.is_edited_inside and card.inside != earlier.inside:
        copy = inventory.free_place(CARD)
        _save(inventory, copy, earlier)
        log.warning(
            "%s was edited between its marks, and that part is now written anew; take your edit "
            "from %s, and put it outside them.",
            place,
            copy,
        )
    return card


def _bytes(path: Path) -> bytes:
    """Empty for a folder, or a file that may not be read."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _workspace(inventory: Inventory) -> Path:
    return inventory.workspace(Step(_RECORD, lambda: _KEY))


def _save(inventory: Inventory, path: Path, card: MarkedCard) -> None:
    """By way of the work folder, so that a killed run leaves no stray file in the release."""
    data = card.to_bytes()
    if data == _bytes(path):
        return
    staged = path if path.is_symlink() else _workspace(inventory) / "staged.md"
    with replacing(staged) as file:
        file.write_bytes(data)
    with on_disk(inventory.folder):
        staged.replace(path)
