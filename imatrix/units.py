"""Counts of bytes, as users write them and as they are shown."""

import math
import re
from decimal import Decimal

_SIZE = re.compile(r"(?P<number>[0-9]{1,15}\.?[0-9]*) ?(?:(?P<prefix>[KMGT])(?P<unit>IB?|B)?|B)?")


def parse_size(size: object, bare: int = 1024) -> int:
    """MB is decimal and MiB binary. A prefix alone, as in 24G, is a power of `bare`."""
    if match := _SIZE.fullmatch(str(size).strip().upper()):
        base = {None: bare, "B": 1000}.get(match["unit"], 1024)
        power = " KMGT".index(match["prefix"] or " ")
        if nbytes := int(Decimal(match["number"]) * base**power):
            return nbytes
    raise ValueError("a size such as 600M, 24GiB or 8GB")


def format_size(size: float) -> str:
    """Rounded up, as a value for an option."""
    if size < 10 * 2**30:
        return f"{math.ceil(size / 2**20)}M"
    return f"{math.ceil(size / 2**30)}G"


def byte_size(nbytes: float) -> str:
    """For people, in decimal units."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            digits = 2 if size >= 1e9 else 1  # Models' types can differ by less than 0.1 GB.
            return f"{nbytes / size:.{digits}f} {unit}"
    return f"{nbytes:.0f} B"
