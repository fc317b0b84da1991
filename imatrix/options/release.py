"""What only a release can be asked."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from imatrix.errors import OptionError
from imatrix.options.declaring import Group, Value, option
from imatrix.options.values import PATH, PATHS, SWITCH, FilePath, as_given, choice, integer, several

PROJECTOR_TYPES = ("F32", "BF16", "F16", "Q8_0")

_source = partial(option, panel="Source")
_hub = partial(option, panel="Publishing")


def _words(value: Any) -> tuple[Any, ...]:
    return several(as_given, lambda text: [text])(value)


def _projector_types(value: Any) -> tuple[str, ...]:
    names = choice([name.lower() for name in PROJECTOR_TYPES])
    return tuple(name.upper() for name in several(names.read, lambda text: text.split(","))(value))


def _repository(value: Any) -> str:
    part = r"(?![.-])(?:(?!--|\.\.)[\w.-]){1,96}(?<![.-])"
    found = re.fullmatch(rf"(?:hf://|https://huggingface\.co/)?({part}/{part})/?", str(value), re.A)
    if not found:
        raise ValueError("a repository as OWNER/REPO")
    return found[1]


_REPOSITORY = Value(_repository, "str")


class ReleaseOptions(Group):
    # fmt: off
    config: FilePath | None = option(
        "--config FILE", PATH,
        "A TOML file. Its keys are these options, and each [[file]] is a model with its own.")
    types: Sequence[str] = option(
        "--type TYPE", Value(_words, "str | Iterable[str]", list[str]),
        "A type to make, such as Q4_K_M or Q4_K_L; repeatable. Default, unless there is a --size: "
        "the 18 usual ones from IQ2_M to Q8_0.", ())
    sizes: Sequence[str | int] = option(
        "--size SIZE", Value(_words, "str | int | Iterable[str | int]", list[str]),
        "Plan a file of this size, such as 22G, 4.5bpw or Q4_K_M; repeatable.", ())
    refine: bool = option(
        "--refine/--no-refine", SWITCH,
        "Refine each file: slower, and better at the same size. Of the usual types, Q8_0 stays "
        "standard.", False)
    imatrix: FilePath | None = option("--imatrix FILE", PATH, "Use this imatrix, and collect none.")
    files: Sequence[FilePath] = option(
        "-f --file TEXT", PATHS,
        "Calibration text: a file, a folder or hf://datasets/OWNER/REPO[/FILE]; repeatable, each "
        "with its own text options after it. Default: the built-in corpus.", ())
    test_files: Sequence[FilePath] = option(
        "--test-file TEXT", PATHS,
        "Text to measure the files on, which takes no part in calibrating; repeatable. Default: a "
        "built-in text.", ())
    test_chunks: int | None = option(
        "--test-chunks N", integer(1), "Measure on at most N chunks. Default: all.")
    mmproj_types: Sequence[str] = option(
        "--mmproj-type TYPE", Value(_projector_types, "str | Iterable[str]", list[str]),
        "A type for the projector: F32, BF16, F16 or Q8_0; repeatable. Default: as it comes, F16 "
        "and Q8_0.", ())
    dry_run: bool = option(
        "--dry-run", SWITCH, "Only show the files, and the disk and time that they take.", False)

    trust_remote_code: bool = _source(
        "--trust-remote-code", SWITCH, "Let the converter run the model's own Python files.", False)
    converter_python: FilePath | None = _source(
        "--converter-python FILE", PATH,
        "The Python, or its environment, that runs llama.cpp's converter. Default: a .venv in the "
        "checkout, or else ours.")

    upload: str | None = _hub(
        "--upload OWNER/REPO", _REPOSITORY,
        "Upload each model to the Hub as soon as it is measured, confirm it by its hash, and then "
        "delete it here. A new repository is private.")
    keep_uploaded: bool = _hub(
        "--keep-uploaded", SWITCH, "Delete nothing after uploading it.", False)
    public: bool = _hub(
        "--public", SWITCH, "Make the repository public.", False)
    repo: str | None = _hub(
        "--repo OWNER/REPO", _REPOSITORY,
        "Where you will upload the folder yourself, for the commands on the card.")
    card_template: FilePath | None = _hub(
        "--card-template FILE", PATH, "A Jinja template for the card, in place of ours.")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.public or self.keep_uploaded) and not self.upload:
            raise OptionError("--public and --keep-uploaded are for --upload; leave them out.")
        if self.upload and self.repo not in (None, self.upload):
            raise OptionError("--upload names the repository already; leave out --repo.")

    @property
    def deletes(self) -> bool:
        return bool(self.upload) and not self.keep_uploaded
