"""One source's documents -> their tokens, with a count of all that is skipped or changed."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from imatrix.errors import TextError
from imatrix.options.text import TextOptions
from imatrix.text.conversations import Conversation
from imatrix.text.faults import Fault, RecordError
from imatrix.text.notes import Notes
from imatrix.text.records import Document
from imatrix.text.streams import Cursor, Disk, decode
from imatrix.text.tokenizer import Tokenizer
from imatrix.text.windows import Tokens

if TYPE_CHECKING:
    from imatrix.text.chat import Chat

log = logging.getLogger(__name__)

_LARGEST_TEMPLATE = 1 << 20
_MOST_WARNINGS = 20  # A cause may quote a record, and then each is new.


@dataclass
class SourceReport:
    """What was read of one source. The three tables count records, by what befell them."""

    name: str
    documents: int = 0
    tokens: int = 0
    skipped: int = 0
    skipped_because: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    """The pieces of usable records that do not reach the model."""
    changed: dict[str, int] = field(default_factory=dict)
    """What was put in another way, to suit the chat template."""

    def losses(self) -> list[str]:
        """A phrase for each kind of skipped record and dropped piece."""
        found = [f"{count} skipped ({why})" for why, count in self.skipped_because.items()]
        return found + [f"{count} without {what}" for what, count in self.dropped.items()]


class Prepared(NamedTuple):
    """A document that is ready to be tokenized."""

    text: str | Iterator[str]
    templated: bool = False
    preamble: str = ""
    place: str = ""
    loss: Fault | None = None
    dropped: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()


def read_template(name: str) -> str:
    from imatrix.text.jinja import Program, UnfitError

    file = Disk(Path(name))
    if file.measure() > _LARGEST_TEMPLATE:
        raise TextError(f"{name} is too large for a chat template; give a .jinja file.")
    source = "".join(decode(Cursor(file), name, None, Notes(name)))
    if "{{" not in source:
        raise TextError(f"{name} is no chat template, since it prints nothing; give a .jinja file.")
    try:
        Program(source, {})
    except UnfitError as error:
        raise TextError(f"{name}: {error}.") from None
    return source


class Renderer:
    """A `lenient` one uses a conversation that the template cannot take as plain text."""

    def __init__(
        self,
        name: str,
        tokenizer: Tokenizer,
        options: TextOptions,
        template: str | None = None,
        lenient: bool = False,
    ) -> None:
        self._tokenizer, self._parse_special = tokenizer, options.parse_special
        self._templates = {"default": template} if template else tokenizer.templates
        self._lenient = lenient
        self.report = SourceReport(name)

    def prepare(self, document: Document) -> Prepared | Fault:
        """Counts nothing yet, since the document may only be read ahead."""
        if not isinstance(document, Conversation):
            return document if isinstance(document, Fault) else Prepared(document)
        if document.assembled and not self._templates:
            change = "is missing, so the columns are written as a script"
            return Prepared(document.plain(), place=document.place, changes=(change,))
        try:
            rendered = self._chat.render(document, self._parse_special, not self._lenient)
        except TextError as error:
            if self._lenient:
                return Prepared(document.plain())
            if isinstance(error, RecordError):
                return error.fault
            raise
        text, changes, dropped, preamble = rendered
        return Prepared(text, True, preamble, document.place, document.loss, dropped, changes)

    def skip(self, fault: Fault) -> None:
        self.report.skipped += 1
        self._count(self.report.skipped_because, fault.cause, f"Skipping a record: {fault}")

    def tokens(self, document: Prepared) -> Iterator[Tokens]:
        report, place, text = self.report, document.place, document.text
        report.documents += text != ""
        if loss := document.loss:
            self._count(report.dropped, "a part that is not text", f"Leaving out a part: {loss}")
        for what in document.dropped:
            self._count(report.dropped, what, f"{place}: the chat template drops {what}.")
        for change in document.changes:
            change = f"the chat template {change}"
            self._count(report.changed, change, f"{place}: {change}.")
        if not (document.templated and isinstance(text, str)):
            return self._tokenizer.stream(text, self._parse_special)
        rationed = self._chat.ration.applied(text, document.preamble)
        if rationed != text:
            self._count(report.changed, "the chat template's long system prompt is left out", "")
        return self._chat.tokens(rationed)

    @cached_property
    def _chat(self) -> "Chat":
        from imatrix.text.chat import Chat  # Plain text need not wait for jinja2 to load.

        return Chat(self._tokenizer, self._templates)

    def _count(self, table: dict[str, int], key: str, warning: str) -> None:
        table[key] = table.get(key, 0) + 1
        if table[key] == 1 and len(table) <= _MOST_WARNINGS and warning and not self._lenient:
            log.warning("%s", warning)
