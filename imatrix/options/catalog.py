"""The groups of options that each command takes. It has all of each."""

from collections.abc import Callable, Mapping
from typing import Any

from imatrix.errors import OptionError
from imatrix.options.activations import FilterOptions
from imatrix.options.answers import AnswerOptions
from imatrix.options.collect import (
    LengthOptions,
    OutputOptions,
    ShardOptions,
    SumOptions,
    WeightOptions,
)
from imatrix.options.declaring import Function, Group, Option, document
from imatrix.options.engine import EngineOptions
from imatrix.options.plan import PlanOptions
from imatrix.options.recipe import FileOptions, MixtureOptions, TensorOptions
from imatrix.options.release import ReleaseOptions
from imatrix.options.run import (
    CalibrationOptions,
    ChunkOptions,
    CommonOptions,
    ContextOptions,
    MachineOptions,
    ResumeOptions,
)
from imatrix.options.text import TextOptions, TokenOptions

_ENGINE = CommonOptions, MachineOptions, EngineOptions
_RUN = ResumeOptions, ChunkOptions, TextOptions, *_ENGINE
_COLLECTING = SumOptions, CalibrationOptions, LengthOptions
_READING = FilterOptions, WeightOptions, ShardOptions, CalibrationOptions
_RECIPE = TensorOptions, MixtureOptions, FileOptions

GROUPS: dict[str, tuple[type[Group], ...]] = {
    "collect": (OutputOptions, ShardOptions, *_COLLECTING, *_RUN),
    "Collector": (ContextOptions, TokenOptions, SumOptions, CalibrationOptions, *_ENGINE),
    "activations": (*_READING, ChunkOptions, TextOptions, *_ENGINE),
    "corpus": (ChunkOptions, TextOptions, CommonOptions),
    "check": (TensorOptions, MixtureOptions, CommonOptions),
    "plan": (PlanOptions, TensorOptions, CalibrationOptions, *_RUN),
    "quantize": (*_RECIPE, PlanOptions, CalibrationOptions, *_RUN),
    "evaluate": (AnswerOptions, *_RUN),
    "release": (ReleaseOptions, AnswerOptions, *_RECIPE, PlanOptions, *_COLLECTING, *_RUN),
    "doctor": (CommonOptions,),
}


def options_of(command: str) -> dict[str, Option]:
    return {name: each for group in GROUPS[command] for name, each in group.declarations().items()}


def accepted(keywords: Mapping[str, Any], command: str) -> dict[str, Any]:
    """The keywords that are not None, unless one is no option of the command."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if unknown := given.keys() - options_of(command).keys():
        name = min(unknown)
        home = next((f", which {other} has" for other in GROUPS if name in options_of(other)), "")
        raise OptionError(f"{command} has no option {name!r}{home}; see its help().")
    return given


def documented(command: str) -> Callable[[Function], Function]:
    return lambda function: document(function, options_of(command))
