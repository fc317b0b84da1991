"""A model with its weights turned and not yet quantized, which is then refined like any other."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from imatrix.encode import rotation
from imatrix.encode.jobs import Job
from imatrix.encode.rotation import GUARD, Rotation
from imatrix.encode.targets import Target
from imatrix.encode.writer import Writer
from imatrix.engine.choice import Choice
from imatrix.errors import ModelError, OptionError, doing
from imatrix.formats.header import TensorInfo
from imatrix.formats.model import ModelHeader, read_model
from imatrix.ggml_types import BF16, BLOCKS, F16, F32, TENSOR_NAMES
from imatrix.options.recipe import Recipe
from imatrix.options.run import Launch, RunOptions
from imatrix.progress import Progress
from imatrix.store.keys import Key
from imatrix.store.outputs import beside, on_disk, require_room, scratch_folder
from imatrix.store.workdir import Record, WorkDir
from imatrix.workers.machine import Machine
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.engine.model.footprint import Gauge

METHOD = "rotate 1"
_RECORD = "model"
_NO_VERSION = 1 << 30


def require_rotatable(model: ModelHeader, recipe: Recipe, launch: Launch) -> None:
    """llama.cpp itself judges the header. No weight is read."""
    path = model.paths[0]
    if rotation.VERSION in model.metadata:
        raise OptionError(f"{path} is rotated already, and stays so; leave out --rotate.")
    for name in Rotation.of(model).widths:
        if model.tensors[name].type not in (F32, F16, BF16):
            raise OptionError(
                f"{path} cannot be rotated, since {name} is quantized already; use a BF16 or F16 "
                "model, or leave out --rotate."
            )
    gauge: Remote[Gauge] = Remote("imatrix.engine.model.footprint:Gauge", launch)
    with (
        tempfile.TemporaryDirectory(prefix="imatrix-", dir=scratch_folder()) as folder,
        gauge,
        doing(f"trying --rotate on {path}"),
    ):
        # A build that reads the keys refuses a version that it does not know.
        cause = gauge.call(lambda it: it.refusal(path, [(rotation.VERSION, _NO_VERSION)]))
        if rotation.PREFIX not in cause:
            raise OptionError(
                "This llama.cpp cannot run a rotated model; name a newer one with --llama-cpp, "
                "or leave out --rotate."
            )
        hollow = Path(folder) / path.name
        guarded = _guarded(model, hollow)
        with Writer(guarded, 1, launch, lambda _: None) as writer, on_disk(Path(folder)):
            writer.lay_out([_unconverted(guarded, hollow)])
        if cause := gauge.call(lambda it: it.refusal(hollow, recipe.override_kv)):
            raise ModelError(f"llama.cpp cannot run {path} rotated: {cause}; leave out --rotate.")


@contextlib.contextmanager
def rotated(model: ModelHeader, output: Path, options: RunOptions) -> Iterator[ModelHeader]:
    """It lies in the folder OUTPUT.rotating, until the block ends well."""
    key = Key(METHOD, model.fingerprint)
    with WorkDir.locked(beside(output, ".rotating"), owner=output) as work:
        record = work.records.get(_RECORD)
        if not record or record.key != key or work.damaged(record):
            work.commit(_RECORD, None)
            path = _write(model, work, options)
            work.commit(_RECORD, Record(key, files={path.name: work.checksums(path.name)}))
        [name] = work.records[_RECORD].files
        yield read_model(work.folder / name, options.progress)
        work.commit(_RECORD, None)


def with_guard(target: Target) -> Target:
    """What is made from a model, as it is made from the rotated one."""
    if any(choice.name == GUARD for choice in target.tensors):
        return target
    counts = [*target.counts[:-1], target.counts[-1] + 1] if target.counts else []
    tensors = [*target.tensors, _as_it_is(_guard(Path()))]
    return dataclasses.replace(target, tensors=tensors, counts=counts)


def _write(model: ModelHeader, work: WorkDir, options: RunOptions) -> Path:
    require_room(work.folder, model.nbytes, f"The rotated copy of {model.paths[0]}")
    one = work.new_file("inputs")
    path = work.new_file("part")
    guarded = _guarded(model, one)
    turning = Rotation.of(model)
    turn = functools.partial(rotation.turned, turning.block)
    threads = options.threads or Machine.here().cores
    with (
        Progress(options.progress, "Rotating", guarded.nbytes, unit="B") as bar,
        Writer(guarded, threads, options.launch, bar.advance) as writer,
    ):
        with on_disk(work.folder):
            one.write_bytes(np.ones(1, "<f4").tobytes())
            writer.lay_out([_unconverted(guarded, path)])
        conversions = writer.job(guarded.tensors, {}).conversions
        changed = (
            each._replace(change=turn) if each.source.name in turning.widths else each
            for each in conversions
        )
        writer.write([Job([each]) for each in changed])
    model.require_unchanged()
    return path


def _guard(path: Path) -> TensorInfo:
    return TensorInfo(GUARD, (1, 1, 1, 1), F32, path, 0, 4)


def _guarded(model: ModelHeader, one: Path) -> ModelHeader:
    """The file `one` holds the guard's value."""
    tensors = dict(model.tensors)
    tensors.setdefault(GUARD, _guard(one))
    return dataclasses.replace(model, tensors=tensors)


def _unconverted(model: ModelHeader, path: Path) -> Target:
    choices = list(map(_as_it_is, model.tensors.values()))
    return Target([path], choices, 0, {}, Rotation.of(model).keys())


def _as_it_is(tensor: TensorInfo) -> Choice:
    name = TENSOR_NAMES.get(tensor.type, "")
    block, _ = BLOCKS.get(tensor.type, (1, 0))
    return Choice(tensor.name, name, name, tensor.nbytes, block, None, False, tensor.type)
