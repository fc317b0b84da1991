"""Does the steps of a release that are not done: each by the function that has that job alone."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from imatrix.errors import ModelError
from imatrix.formats import imatrices, names, sensitivities
from imatrix.formats.sensitivities import Sensitivities
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.stages.collect.run import Collecting
from imatrix.stages.evaluate import bases
from imatrix.stages.evaluate.run import run_evaluation
from imatrix.stages.evaluate.scores import Evaluation, Score
from imatrix.stages.sensitivity.run import Measuring, measuring_key
from imatrix.store import migrations
from imatrix.store.outputs import on_disk, replacing
from imatrix.store.workdir import Record
from imatrix.workflows.batch import Request, quantize_all
from imatrix.workflows.release.inventory import Inventory, Step
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.steps import ModelSteps, Steps

log = logging.getLogger(__name__)


class Maker:
    def __init__(self, order: Order, steps: Steps, inventory: Inventory) -> None:
        self._order = order
        self._steps = steps
        self._inventory = inventory
        self._model = steps.header.paths[0]
        self.imatrix = inventory.folder / steps.imatrix.files[0]

    def make(self) -> None:
        steps = self._steps
        if not steps.is_done(steps.base):
            self._save_base()  # First, so that a test text that is too short costs no hours.
        for step, source in steps.copies.items():
            if not steps.is_done(step):
                self._copy(step, source)
        if not steps.is_done(steps.imatrix):
            self._collect()
        for model in steps.models:
            if model.planning and not steps.is_done(steps.sensitivities):
                self._measure(model)
            if model.planning and not steps.is_done(model.planning):
                self._plan(model, model.planning)
        wanted_at = self._order.planning.sensitivities
        if wanted_at is not None and not steps.measured:
            self._sensitivities().save(Path(wanted_at))
        missing = [model for model in steps.models if not steps.is_done(model.making)]
        standard = [model for model in missing if not model.wanted.refined]
        self._quantize([model for model in standard if not model.quantizes])
        self._quantize([model for model in standard if model.quantizes])
        for model in missing:
            if model.wanted.refined:  # One after another, so that each appears when it is done.
                self._quantize([model])
        self._score([model for model in steps.models if not steps.is_done(model.scoring)])

    def evaluation(self) -> Evaluation:
        """Of all the models, whichever runs measured them."""
        inventory = self._inventory
        models = []
        for model in self._steps.models:
            score = Score.from_json(inventory.facts(model.scoring))
            models.append(_at(score, inventory.paths(model.making)[0]))
        found = Evaluation.from_json(inventory.facts(self._steps.base))
        return replace(found, base=_at(found.base, self._model), models=models)

    def _staged(self, step: Step) -> Path:
        return self._inventory.workspace(step) / step.files[0]

    def _publish(self, step: Step, files: Sequence[Path], facts: Mapping[str, Any]) -> None:
        self._steps.require_unchanged()
        self._inventory.publish(step, files, {"build": self._steps.build, **facts})

    def _save_base(self) -> Path:
        order, step, work = self._order, self._steps.base, self._inventory.work
        if self._steps.is_done(step):
            for name in work.records[step.name].files:
                if bases.is_sound(work.folder / name):
                    return work.folder / name
        staged = self._inventory.workspace(step) / "predictions"
        found = run_evaluation(
            [self._model], order.test, order.scoring, save_base=staged, scratch_dir=staged.parent
        )
        self._steps.require_unchanged()
        with on_disk(work.folder):
            path = staged.replace(work.new_file("predictions"))
        facts = asdict(replace(found, base=_at(found.base, Path(self._model.name))))
        work.commit(step.name, Record(step.key, facts, {path.name: migrations.unchecked(path)}))
        return path

    def _copy(self, step: Step, source: Path) -> None:
        copy = self._staged(step)
        if step is self._steps.imatrix and self._steps.given:
            imatrices.without_folders(self._steps.given).save(copy)
        else:
            with replacing(copy) as file:
                shutil.copyfile(source, file)
        self._steps.require_unchanged()
        self._inventory.publish(step, [copy])

    def _collect(self) -> None:
        output = self._staged(self._steps.imatrix)
        options = replace(self._steps.collecting, output=output, resume=True)
        Collecting(self._steps.header, self._order.corpus, options).execute()
        self._publish(self._steps.imatrix, [output], {"head": options.process_output})

    def _measure(self, model: ModelSteps) -> None:
        order, steps = self._order, self._steps
        output = self._staged(steps.sensitivities)
        key = measuring_key(steps.header, order.corpus, order.run)
        with Checkpoint.of(output, key, [steps.header]) as checkpoint:
            names = order.planner(steps.header, model.recipe).measurable
            measuring = Measuring(steps.header, names, order.corpus, order.run, checkpoint)
            (steps.measured or measuring.execute()).save(output)
            self._publish(steps.sensitivities, [output], {})

    def _sensitivities(self) -> Sensitivities:
        order, header = self._order, self._steps.header
        [path] = self._inventory.paths(self._steps.sensitivities)
        key = measuring_key(header, order.corpus, order.run)
        return sensitivities.load(path, header, key, order.corpus.names)

    def _plan(self, model: ModelSteps, step: Step) -> None:
        assert model.wanted.size
        planner = self._order.planner(self._steps.header, model.recipe)
        plan = planner.plan(model.wanted.size, self._sensitivities(), model.wanted.refined)
        for warning in plan.warnings():
            log.warning("%s", warning)
        with replacing(recipe := self._staged(step)) as file:
            file.write_text(plan.text, "ascii", newline="")
        self._publish(step, [recipe], {"type": plan.type, "keys": plan.keys})

    def _request(self, model: ModelSteps) -> Request:
        name = names.file_name(self._steps.name, model.wanted.tag)
        output = self._inventory.workspace(model.making) / name
        if not model.planning:
            return Request(model.recipe, output)
        facts = self._inventory.facts(model.planning)
        rules = self._inventory.paths(model.planning)
        recipe = replace(model.recipe, type=facts["type"], tensor_type=(), tensor_type_file=rules)
        return Request(recipe, output, facts["keys"])

    def _quantize(self, models: Sequence[ModelSteps]) -> None:
        """The models are alike in how they are calibrated."""
        if not models:
            return
        order = self._order
        refined = models[0].wanted.refined
        made = quantize_all(
            self._steps.header,
            list(map(self._request, models)),
            replace(order.run, resume=True),
            imatrix=self.imatrix if models[0].quantizes and not refined else None,
            corpus=order.corpus if refined else None,
        )
        for model, result in zip(models, made, strict=True):
            self._publish(model.making, result.outputs, {})

    def _score(self, models: Sequence[ModelSteps]) -> None:
        if not models:
            return
        order, inventory = self._order, self._inventory
        base = self._save_base()
        by_path = {str(inventory.paths(model.making)[0].absolute()): model for model in models}

        def keep(score: Score) -> None:
            if score.path in by_path and not score.error:
                step = by_path[score.path].scoring
                facts = asdict(_at(score, Path(Path(score.path).name)))
                inventory.work.commit(step.name, Record(step.key, facts))

        scratch = inventory.workspace(self._steps.base)
        try:
            run_evaluation(
                [base, *by_path], order.test, order.scoring, on_score=keep, scratch_dir=scratch
            )
        except ModelError as error:
            raise ModelError(
                f"{str(error).rstrip('.')}; it must not be published, so name only the other types."
            ) from None


def _at(score: Score, path: Path) -> Score:
    return replace(score, path=str(path), sources=[_at(each, path) for each in score.sources])
