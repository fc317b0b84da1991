"""Importance matrices for quantizing GGUF models."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from imatrix.errors import (
    EngineError,
    FormatError,
    ImatrixError,
    MismatchError,
    ModelError,
    OptionError,
    OutputError,
    TextError,
)

if TYPE_CHECKING:
    from imatrix.analysis.comparison import Comparison, compare
    from imatrix.analysis.inspection import inspect
    from imatrix.analysis.suspects import Problem
    from imatrix.checking.mending import Change, Mended, fix
    from imatrix.checking.verdict import Verdict, check
    from imatrix.collection.collector import Collector
    from imatrix.collection.export import CorpusReport, write_corpus
    from imatrix.collection.run import collect
    from imatrix.corpus.rendering import SourceReport
    from imatrix.diagnosis import Diagnosis, doctor
    from imatrix.engine.choice import Choice
    from imatrix.evaluation.run import evaluate
    from imatrix.evaluation.scores import Difference, Evaluation, Score
    from imatrix.formats.converting import convert
    from imatrix.formats.imatrices import load, save
    from imatrix.formats.merging import merge
    from imatrix.matrix import Entry, Imatrix
    from imatrix.options.text import TextSource
    from imatrix.planning.plans import Plan, PlanCheck
    from imatrix.planning.run import plan
    from imatrix.progress import ProgressReport
    from imatrix.quantizing.refine import Refinement
    from imatrix.quantizing.run import Quantized, quantize
    from imatrix.releasing.results import Release, ReleasedModel, Schedule, ScheduledFile
    from imatrix.releasing.run import release

    __version__: str

# Imported on first use, so that `imatrix --help` and file commands pay only for what they need.
_HOMES = {
    "analysis.comparison": "Comparison compare",
    "analysis.inspection": "inspect",
    "analysis.suspects": "Problem",
    "checking.mending": "Change Mended fix",
    "checking.verdict": "Verdict check",
    "collection.collector": "Collector",
    "collection.export": "CorpusReport write_corpus",
    "collection.run": "collect",
    "corpus.rendering": "SourceReport",
    "diagnosis": "Diagnosis doctor",
    "engine.choice": "Choice",
    "evaluation.run": "evaluate",
    "evaluation.scores": "Difference Evaluation Score",
    "formats.converting": "convert",
    "formats.imatrices": "load save",
    "formats.merging": "merge",
    "matrix": "Entry Imatrix",
    "options.text": "TextSource",
    "planning.plans": "Plan PlanCheck",
    "planning.run": "plan",
    "progress": "ProgressReport",
    "quantizing.refine": "Refinement",
    "quantizing.run": "Quantized quantize",
    "releasing.results": "Release ReleasedModel Schedule ScheduledFile",
    "releasing.run": "release",
}

__all__ = [
    "Change",
    "Choice",
    "Collector",
    "Comparison",
    "CorpusReport",
    "Diagnosis",
    "Difference",
    "EngineError",
    "Entry",
    "Evaluation",
    "FormatError",
    "Imatrix",
    "ImatrixError",
    "Mended",
    "MismatchError",
    "ModelError",
    "OptionError",
    "OutputError",
    "Plan",
    "PlanCheck",
    "Problem",
    "ProgressReport",
    "Quantized",
    "Refinement",
    "Release",
    "ReleasedModel",
    "Schedule",
    "ScheduledFile",
    "Score",
    "SourceReport",
    "TextError",
    "TextSource",
    "Verdict",
    "__version__",
    "check",
    "collect",
    "compare",
    "convert",
    "doctor",
    "evaluate",
    "fix",
    "inspect",
    "load",
    "merge",
    "plan",
    "quantize",
    "release",
    "save",
    "write_corpus",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
