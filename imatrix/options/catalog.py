"""All options by their keywords, and which of them each public function takes."""

from collections.abc import Callable, Mapping
from typing import Any

from imatrix.errors import OptionError
from imatrix.options.declaring import Function, Option, document
from imatrix.options.engine import EngineOptions
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.options.text import TextOptions


def _with_release(name: str, declared: Option) -> Option:
    """A release takes the options of quantizing and of refining, but is of the whole model."""
    taken = declared.shown("quantize", "refine") and name != "prune_layers"
    return declared._replace(on=f"{declared.on} release") if taken else declared


OPTIONS = {
    name: _with_release(name, declared)
    for kind in (Recipe, RunOptions, TextOptions, EngineOptions)
    for name, declared in kind.declarations()
    if declared.help  # A field without it shares another class's option.
}


def accepted(keywords: Mapping[str, Any], *uses: str) -> dict[str, Any]:
    """The keywords that are not None, unless one is no option of these uses."""
    given = {name: value for name, value in keywords.items() if value is not None}
    for name in given:
        if name not in OPTIONS or not OPTIONS[name].serves(*uses):
            home = f", which {OPTIONS[name].on.split()[0]} has" if name in OPTIONS else ""
            raise OptionError(f"{uses[0]} has no option {name!r}{home}; see its help().")
    return given


def documented(*uses: str) -> Callable[[Function], Function]:
    shown = {name: each for name, each in OPTIONS.items() if each.shown(*uses)}
    return lambda function: document(function, shown)
