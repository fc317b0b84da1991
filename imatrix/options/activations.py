"""What only reading activations can be asked."""

from collections.abc import Sequence
from typing import Any

from imatrix.errors import OptionError
from imatrix.options.collect import CollectOptions
from imatrix.options.declaring import Group, Value, option
from imatrix.options.values import several


def _pattern(given: Any) -> str:
    if not isinstance(given, str) or not given:
        raise ValueError("a part of a weight's name, or a list of them")
    return given


_PATTERNS = Value(several(_pattern, lambda text: [text]), "str | Sequence[str]")


class FilterOptions(Group):
    # fmt: off
    filter: Sequence[str] = option(
        "", _PATTERNS,
        "Only weights whose names contain this text, or one of these, in which * and ? are "
        "wildcards.", ())
    # fmt: on


class ActivationOptions(FilterOptions, CollectOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sums == "device":
            raise OptionError("activations sums nothing, so sums='device' has no effect; drop it.")
