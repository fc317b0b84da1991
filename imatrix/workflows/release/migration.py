"""A release whose state has version 1, in today's terms. It keeps all that is finished."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imatrix import families
from imatrix.builds import without_digest
from imatrix.errors import ImatrixError
from imatrix.evaluation.scores import Evaluation, Score
from imatrix.formats import provenance
from imatrix.formats.model import read_model
from imatrix.options.recipe import Recipe, read_rules
from imatrix.stages.allocate.plans import PLANNED
from imatrix.store import documents, migrations
from imatrix.store.documents import Damaged
from imatrix.store.keys import Key
from imatrix.store.outputs import beside, on_disk
from imatrix.store.workdir import MANIFEST, Record
from imatrix.text.chunks import Corpus
from imatrix.workflows.batch import Request, foresee
from imatrix.workflows.release.inventory import Inventory, Step
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.steps import ModelSteps, Steps

_METHOD = "release state 1"
_SPLIT_MAX_SIZE = 48 * 10**9  # Its default.


def records(private: Path) -> dict[str, Record] | None:
    """Until `adopt` gives them today's keys, they only tell which files are ours."""
    if not (private / MANIFEST).is_file():
        return None
    state = documents.parse(private / MANIFEST)
    if (state.get("format"), state.get("version")) != ("imatrix release", 1):
        return None
    found = {}
    for name, step in state["steps"].items():
        outputs = dict(step["files"].items())
        record = Record(Key(_METHOD, str(step["inputs"])), dict(step["facts"]), outputs=outputs)
        if paths := [private.parent / file for file in outputs]:
            record.facts["bytes"] = sum(path.stat().st_size for path in paths if path.is_file())
        if " model " in name and _is_costly(paths[0]):
            name += " as refined or planned"  # Its name did not say so, and must not be reused.
        if _is_sound(name, record.facts):
            found[name] = record
    return found


def adopt(order: Order, steps: Steps, inventory: Inventory, dry_run: bool) -> None:
    """Gives today's keys to the records and the unfinished work that this order would have kept."""
    work = inventory.work
    old = {r.key.model: name for name, r in work.records.items() if r.key.method == _METHOD}
    if not old and not any(work.folder.glob("work-*")):
        return
    for step, inputs in _OldInputs(order, steps, inventory).each():
        if inputs in old:
            record = work.records.pop(old[inputs])
            work.records[step.name] = dataclasses.replace(record, key=step.key)
        if not dry_run:
            with on_disk(work.folder):
                _move_unfinished(work.folder / f"work-{inputs}", step, steps, inventory)
    for model in steps.models:
        if model.planning:
            _complete_plan(model, steps, inventory)
    if not dry_run and work.records:
        work.commit(*next(iter(work.records.items())))


def _is_costly(model: Path) -> bool:
    with contextlib.suppress(ImatrixError):
        return bool(read_model(model).metadata.keys() & {PLANNED, provenance.REFINED})
    return False


def _is_sound(name: str, facts: dict[str, Any]) -> bool:
    """That state had no checksum. Figures that make no sense are measured again."""
    try:
        with documents.trusting():
            if name.endswith(" base"):
                facts = dataclasses.asdict(Evaluation.from_json(facts).base)
            elif " score " not in name:
                return True
            for figure, value in vars(Score.from_json(facts)).items():
                if figure not in ("path", "source", "sources") and value is not None:
                    value + 0.0
    except Damaged:
        return False
    return True


def _move_unfinished(old: Path, step: Step, steps: Steps, inventory: Inventory) -> None:
    work = inventory.work
    if step is steps.base and (old / "predictions").is_file() and step.name in work.records:
        path = (old / "predictions").replace(work.new_file("predictions"))
        files = {path.name: migrations.unchecked(path)}
        work.records[step.name] = dataclasses.replace(work.records[step.name], files=files)
    for checkpoint in list(old.rglob("*.checkpoint")):
        owner = steps.sensitivities if checkpoint.name == "measuring.checkpoint" else step
        target = beside(inventory.staged(owner), ".checkpoint")
        if not target.exists():
            checkpoint.replace(target)


def _complete_plan(model: ModelSteps, steps: Steps, inventory: Inventory) -> None:
    """A plan stays if its model is made, or refining has begun on it. Else it is made again."""
    assert model.planning and model.wanted.size
    records = inventory.work.records
    record = records.get(model.planning.name)
    if not record or "type" in record.facts or not inventory.is_done(model.planning):
        return
    kind = _type_so_far(model, inventory)
    if kind is None:
        records[model.planning.name] = dataclasses.replace(record, key=Key(_METHOD))
        if (matrix := records.get(steps.imatrix.name)) and "head" not in matrix.facts:
            records[steps.imatrix.name] = dataclasses.replace(matrix, key=Key(_METHOD))
        return
    # Its recipe gives the true type, where its header may not.
    header = steps.header
    rules = dict(read_rules(inventory.paths(model.planning)[0]))
    weights = collections.Counter[str]()
    for name, tensor in header.tensors.items():
        if chosen := next((kind for rule, kind in rules.items() if re.search(rule, name)), None):
            weights[chosen] += math.prod(tensor.shape)
    bits = sum(families.bits(name) * count for name, count in weights.items()) / weights.total()
    nearest = Recipe(families.nearest_file_type(weights, bits)).type
    stock = model.wanted.size.mixture or nearest
    keys = {PLANNED: model.wanted.size.label}
    record.facts.update(type=kind, file_type=nearest, stock=stock, keys=keys)


def _type_so_far(model: ModelSteps, inventory: Inventory) -> str | None:
    if inventory.is_done(model.making):
        return "Q8_0"  # Any will do, since the recipe names every tensor.
    begun = inventory.workspace_of(model.making.key) / "staged.gguf.checkpoint"
    with contextlib.suppress(Damaged), documents.trusting():
        [run] = (migrations.checkpoint(begun, Key(""), []) or {}).values()
        return str(run.key.options["--type"])
    return None


class _OldInputs:
    """The digests that version 1 kept of what each step depended on."""

    def __init__(self, order: Order, steps: Steps, inventory: Inventory) -> None:
        self._order = order
        self._steps = steps
        self._inventory = inventory
        run = order.run
        weights = list(map(inventory.digest, steps.header.paths))
        self._origin = [weights, without_digest(steps.build)]
        texts = order.texts if isinstance(order.texts, str | list | tuple | None) else None
        text = self._text(order.corpus), texts, order.corpus.content_digest()
        options = run.chunks, run.ctx_size, run.from_chunk, run.nextn, run.matmul
        self._calibration = [self._origin, text, options, run.engine.affecting_results()]

    def each(self) -> Iterator[tuple[Step, str]]:
        order = self._order
        steps = self._steps
        options = (
            order.options.test_chunks,
            order.run.ctx_size,
            order.run.engine.affecting_results(),
        )
        testing = [self._origin, steps.header.paths[0].name, self._text(order.test.corpus), options]
        if order.generate != 0:  # Its figures came without answers, and are not taken over.
            testing.append("answers")
        base = _digest(steps.base.name, testing)
        yield steps.base, base
        imatrix = _digest(steps.imatrix.name, self._calibration)
        for step, source in steps.copies.items():
            file = step.files[0]
            if step is steps.imatrix and not file.endswith(".dat"):
                file = f"{steps.name}-imatrix.gguf"
            inputs = _digest(step.name, [file, self._inventory.digest(source)])
            if step is steps.imatrix:
                imatrix = inputs  # It is copied again, since it may have named private folders.
            else:
                yield step, inputs
        if steps.imatrix not in steps.copies:
            yield steps.imatrix, imatrix
        measured = _digest(steps.sensitivities.name, [self._calibration, imatrix])
        if any(model.planning for model in steps.models):
            yield steps.sensitivities, measured
        for model in steps.models:
            yield from self._of_model(model, imatrix, measured, base)

    def _of_model(
        self, model: ModelSteps, imatrix: str, measured: str, base: str
    ) -> Iterator[tuple[Step, str]]:
        name = self._steps.name
        wanted = model.wanted
        label = wanted.label
        if wanted.size and any(not w.size and w.label == label for w in self._order.wanted):
            label += "_planned"
        recipe = wanted.recipe
        if model.making.nbytes > _SPLIT_MAX_SIZE and not (
            recipe.keep_split or recipe.split_max_size
        ):
            recipe = dataclasses.replace(recipe, split_max_size=_SPLIT_MAX_SIZE)
        plan = None
        if model.planning:
            pins = _recorded(dataclasses.replace(recipe, split_max_size=None))
            size = wanted.size and wanted.size.recorded()
            plan = _digest(f"{name} recipe {label}", [measured, size, wanted.refined, pins])
            yield model.planning, plan
        guide: object = self._origin
        if model.quantizes:
            guide = self._calibration if wanted.refined else [guide, imatrix]
        files = [f"{name}-{label}.gguf"]
        if not model.planning:
            request = Request(recipe, files[0])
            launch = self._order.run.launch
            [target] = foresee(self._steps.header, [request], with_imatrix=True, launch=launch)
            files = [path.name for path in target.paths]
        facts = [files, guide, wanted.refined, _recorded(recipe), plan]
        yield model.making, _digest(f"{name} model {label}", facts)
        record = self._inventory.work.records.get(model.making.name)
        if record and record.key == model.making.key:
            scored = [base, list(record.outputs.values())]
            yield model.scoring, _digest(f"{name} score {label}", scored)

    def _text(self, corpus: Corpus) -> object:
        files = list(map(self._inventory.digest, corpus.paths))
        return [2, corpus.names, files, corpus.particulars(), corpus.options.given()]


def _recorded(recipe: Recipe) -> dict[str, Any]:
    return migrations.UNSET_IN_RECIPES | recipe.affecting_results()


def _digest(name: str, facts: object) -> str:
    text = json.dumps([name, facts], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
