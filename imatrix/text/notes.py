"""What the user is told about how a source is read."""

import logging
from collections.abc import Iterable

from imatrix.options.text import TextOptions

log = logging.getLogger(__name__)


class Notes:
    """Each thing is said once, however many files a source has and however often they are read."""

    def __init__(self, source: str, options: TextOptions | None = None) -> None:
        self._source = source
        own = options if options and not options.borrowed else TextOptions()
        self._named = [*own.fields, *(column for _, column in own.columns)]
        self._flag = "--column" if own.column else "--field"
        #: The fields that have given text so far, and whether each has been told.
        self.fields: dict[str, bool] = {}
        self._said: set[str] = set()

    def tell_fields(self) -> None:
        if new := [field for field, told in self.fields.items() if not told]:
            log.info(
                "Reading the field%s %s of %s.", "s" * (len(new) > 1), quoted(new), self._source
            )
            self.fields.update(dict.fromkeys(new, True))
        if unused := [field for field in self._named if field not in self.fields]:
            log.warning(
                "%s %s finds no text at the start of %s.", self._flag, quoted(unused), self._source
            )
        self._named = []

    def warn(self, kind: str, detail: str) -> None:
        self.inform(kind, detail, logging.WARNING)

    def inform(self, kind: str, detail: str, level: int = logging.INFO) -> None:
        if kind not in self._said:
            self._said.add(kind)
            log.log(level, "%s %s", kind, detail)


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f'"{str(name)[:40]}"' for name in list(names)[:12])
