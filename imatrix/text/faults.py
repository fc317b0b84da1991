"""What goes wrong in a source, how much of it is too much, and what the user is told."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from imatrix.errors import TextError
from imatrix.options.text import TextOptions

log = logging.getLogger(__name__)

T = TypeVar("T")

_DEFAULT_SHARE = 0.2
_FEW = 5  # Fewer faults than this say little about a source, unless it has nothing else.


class NoTextError(TextError):
    """A file is not meant as text at all, so a folder can do without it."""


@dataclass(eq=False)
class RecordError(TextError):
    """What is wrong with one record. Readers give it in that record's place, and go on."""

    place: str
    #: Records are counted by it, so it names no place.
    cause: str
    remedy: str
    #: False for a record that holds nothing to lose. There may be any number of those.
    grave: bool = True

    def __str__(self) -> str:
        return f"{self.place} {self.cause}; {self.remedy}."


class MediaError(RecordError):
    """What is wrong with an image or a sound. Its record is skipped only if the user says so."""

    def refusal(self) -> TextError:
        return TextError(
            f"{self.place} {self.cause}; {self.remedy}, or skip such records with --max-faulty 1."
        )


class FaultCount:
    """Judges a source by its first records."""

    def __init__(self) -> None:
        self._total = self.skipped = 0
        self._faults: list[RecordError] = []

    def counted(self, document: T) -> T:
        """Counts it and gives it back. One with a `loss` has a fault, and yet is used."""
        if not isinstance(document, RecordError):
            self._total += 1
            if loss := getattr(document, "loss", None):
                self._faults.append(loss)
        elif document.grave:
            self._total += 1
            self.skipped += 1
            self._faults.append(document)
        return document

    def require_few(self, share: float | None, error: type[TextError] = TextError) -> None:
        """Raises `error` if nothing is usable, and TextError if over `share` have a fault."""
        count = len(self._faults)
        for fault in self._faults:
            if share is None and isinstance(fault, MediaError):
                raise fault.refusal()
        if self.skipped and self.skipped == self._total and share != 1:
            raise error(str(self._faults[0]))
        allowed = (
            max(_FEW - 1, _DEFAULT_SHARE * self._total) if share is None else share * self._total
        )
        if count > allowed:
            raise TextError(
                f"{self._faults[0]} {count} of the first {self._total} records have such faults, "
                "which is too many; to go on with what can be used, add --max-faulty 1."
            )


class Notices:
    """Says each thing once, however many files a source has and however often they are read."""

    def __init__(self, source: str, options: TextOptions | None = None) -> None:
        self._source = source
        own = options if options and not options.borrowed else TextOptions()
        self._named = named_fields(own)
        self._flag = "--column" if own.column else "--field"
        #: The fields that have given text so far, and whether each has been told.
        self.fields: dict[str, bool] = {}
        self._said: set[str] = set()

    def tell_fields(self) -> None:
        if new := [field for field, told in self.fields.items() if not told]:
            noun = "fields" if len(new) > 1 else "field"
            log.info("Reading the %s %s of %s.", noun, quoted(new), self._source)
            self.fields.update(dict.fromkeys(new, True))
        if unused := [field for field in self._named if field not in self.fields]:
            log.warning(
                "%s %s finds no text at the start of %s.", self._flag, quoted(unused), self._source
            )
        self._named = []

    def warn(self, kind: str, detail: str, level: int = logging.WARNING) -> None:
        if kind not in self._said:
            self._said.add(kind)
            log.log(level, "%s %s", kind, detail)


def named_fields(options: TextOptions) -> list[str]:
    return [*options.fields, *(column for _, column in options.columns)]


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f'"{str(name)[:40]}"' for name in list(names)[:12])
