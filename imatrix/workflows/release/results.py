"""What a release is going to make, and what it has made."""

from dataclasses import dataclass, field
from pathlib import Path

from imatrix.engine.placed import Placement
from imatrix.evaluation.scores import Score


@dataclass(frozen=True)
class Workload:
    """What a release's time depends on, beside the model's header."""

    calibration_chunks: int
    """Of a text whose end is not known, those that were read."""
    test_tokens: int
    test_predictions: int
    """Those of them for which there are logits."""
    base_bytes: int
    """The predictions of the model before quantizing, which are kept for later runs."""
    prompts: int
    """Those that each file answers, unless the model turns out to be too large for that."""
    prompt_lengths: list[int]
    """In tokens."""
    placement: Placement


@dataclass(frozen=True)
class ScheduledFile:
    name: str
    """Of a split model, its first part."""
    kind: str
    """imatrix, sensitivities, recipe, model or projector."""
    bytes: int
    done: bool = False
    """Whether an earlier run made it from the same inputs, so that it is kept."""
    parts: int = 1


@dataclass(frozen=True)
class Schedule:
    """What is known before any model runs."""

    folder: Path
    files: list[ScheduledFile]
    disk_bytes: int
    """What this run adds to the folder's disk, working files included."""
    free_bytes: int
    download_bytes: int = 0
    rough: bool = False
    """Whether the sizes are guesses, since the model is still to be downloaded or converted."""
    estimated_seconds: dict[str, float] | None = None
    """For each kind of step that is still to do, on this machine alone: collect, measure, quantize,
    refine, evaluate and compare. None if the model's shapes are not known until it is converted."""


@dataclass(frozen=True, kw_only=True)
class ReleasedModel(Score):
    """A model with its figures. After a dry run it has none, and `bytes` is an estimate."""

    label: str
    """The type or the size that was asked for."""
    tag: str = ""
    """The last word of its name, by which `llama-cli -hf REPO:TAG` finds it."""
    parts: list[str] = field(default_factory=list)
    """All of its files. `path` is the first. They are gone if they were uploaded."""
    bits_per_weight: float | None = None
    refined: bool = False
    rotated: bool = False
    planned: bool = False
    """Whether each tensor's type was chosen for a size."""
    standard_type: str | None = None
    """For a refined or planned model, the stock type that it is held against."""
    standard: Score | None = None
    """The figures of that type as llama-quantize makes it, with the release's imatrix."""


@dataclass(frozen=True)
class Release:
    """What `release` made, or would make."""

    name: str
    """What its files begin with."""
    schedule: Schedule
    models: list[ReleasedModel]
    """From the smallest up, with any that are `broken`."""
    seconds: float
    base: Score | None = None
    """The figures of the model before quantizing. This and the rest are None after a dry run."""
    imatrix: Path | None = None
    card: Path | None = None
    upload: str | None = None
    """The command that would upload the folder to the Hub, quoted for this system's shell."""
    settings: Path | None = None
    """A file for `config`, which repeats the release."""
    uploaded_to: str | None = None
    """The repository's address, if the release was uploaded."""
    step_seconds: dict[str, float] = field(default_factory=dict)
    """What each kind of step in the schedule's estimate took in this run."""
    left_out: list[str] = field(default_factory=list)
    """The files of the broken models. They are neither offered on the card nor uploaded."""
