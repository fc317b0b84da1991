"""Names, counts and figures, spelled for a reader."""

import math
from decimal import Decimal

MISSING = "-"


def printable(text: object) -> str:
    """`text` with control codes, line ends and other invisible characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def figure(value: float | None, digits: int = 4) -> str:
    """A number to so many significant digits, or a dash where it is undefined."""
    if value is None or math.isnan(value):
        return MISSING
    if 10**digits <= abs(value) < 10 ** (digits + 3):
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def decimal(value: float, digits: int = 4) -> str:
    """To so many significant digits, and never with an exponent."""
    return format(Decimal(f"{value:.{digits}g}"), "f")
