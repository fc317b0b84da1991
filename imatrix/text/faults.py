"""Records that cannot be used, and how many of them are too many."""

from dataclasses import dataclass

from imatrix.errors import TextError

_DEFAULT_SHARE = 0.2
_FEW = 5  # Fewer faults than this say little about a source, unless it has nothing else.


@dataclass(frozen=True)
class Fault:
    """What is wrong with one record. Records are counted by `cause`, so it names no place."""

    place: str
    cause: str
    remedy: str
    #: False for a record that holds nothing to lose. There may be any number of those.
    grave: bool = True

    def __str__(self) -> str:
        return f"{self.place} {self.cause}; {self.remedy}."


class RecordError(TextError):
    """One record cannot be used, though others of its source may be."""

    def __init__(self, place: str, cause: str, remedy: str) -> None:
        self.fault = Fault(place, cause, remedy)
        super().__init__(place, cause, remedy)

    def __str__(self) -> str:
        return str(self.fault)


class Sample:
    """Judges a source by its first records."""

    def __init__(self) -> None:
        self._total = self.skipped = 0
        self._faults: list[Fault] = []

    def add(self, fault: Fault | None, usable: bool = True) -> None:
        """A `usable` record with a fault loses only a part."""
        if fault is None or fault.grave:
            self._total += 1
            self.skipped += not usable
            self._faults += filter(None, [fault])

    def require_few(self, share: float | None, error: type[TextError] = TextError) -> None:
        """Raises `error` if nothing is usable, and TextError if over `share` have a fault."""
        count = len(self._faults)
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
