# The public names. Each is imported from here on first use.

from .analysis.suspects import Problem as Problem
from .encode.verdict import Verdict as Verdict, check as check
from .engine.choice import Choice as Choice
from .errors import (
    EngineError as EngineError,
    FormatError as FormatError,
    ImatrixError as ImatrixError,
    MismatchError as MismatchError,
    ModelError as ModelError,
    OptionError as OptionError,
    OutputError as OutputError,
    TextError as TextError,
)
from .evaluation.scores import (
    Answer as Answer,
    Answers as Answers,
    Difference as Difference,
    Evaluation as Evaluation,
    Score as Score,
)
from .formats.convert import convert as convert
from .formats.imatrices import load as load, save as save
from .formats.merge import merge as merge
from .matrix import Entry as Entry, Imatrix as Imatrix
from .options.text import TextSource as TextSource
from .pipeline.sender import Batch as Batch
from .progress import ProgressReport as ProgressReport
from .stages.activations.run import activations as activations
from .stages.allocate.plans import Plan as Plan, PlanCheck as PlanCheck
from .stages.collect.collector import Collector as Collector
from .stages.collect.run import collect as collect
from .stages.evaluate.run import evaluate as evaluate
from .stages.refine.run import Refinement as Refinement
from .text.cutter import SourceReport as SourceReport
from .tools.compare import Comparison as Comparison, compare as compare
from .tools.corpus import CorpusReport as CorpusReport, write_corpus as write_corpus
from .tools.doctor import Diagnosis as Diagnosis, doctor as doctor
from .tools.fix import Change as Change, Mended as Mended, fix as fix
from .tools.inspect import inspect as inspect
from .workflows.batch import Quantized as Quantized
from .workflows.plan import plan as plan
from .workflows.quantize import quantize as quantize
from .workflows.release.results import (
    Release as Release,
    ReleasedModel as ReleasedModel,
    Schedule as Schedule,
    ScheduledFile as ScheduledFile,
)
from .workflows.release.run import release as release

__version__: str
