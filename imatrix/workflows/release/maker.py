"""Does the steps of a release that are not done: each by the function that has that job alone."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from imatrix.encode import families
from imatrix.errors import ModelError
from imatrix.formats import imatrices, names
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.stages.allocate.planner import Planner
from imatrix.stages.allocate.plans import PLANNED
from imatrix.stages.collect.run import Collecting
from imatrix.stages.evaluate import bases
from imatrix.stages.evaluate.run import evaluate
from imatrix.stages.evaluate.scores import Evaluation, Score
from imatrix.stages.sensitivity.run import Measuring, measuring_key
from imatrix.store import migrations
from imatrix.store.outputs import on_disk, replacing
from imatrix.store.workdir import Record
from imatrix.workflows.batch import Request, quantize_all
from imatrix.workflows.plan import plan
from imatrix.workflows.release.inventory import Inventory, Step
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.steps import ModelSteps, Steps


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
        inventory, models = self._inventory, []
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
        found = evaluate(
            self._model,
            files=order.test_files,
            save_base=staged,
            scratch_dir=staged.parent,
            **order.testing(),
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
        Collecting(options, self._order.corpus).execute(self._model, ())
        self._publish(self._steps.imatrix, [output], {"head": options.process_output})

    def _measure(self, model: ModelSteps) -> None:
        order, header = self._order, self._steps.header
        output = self._staged(self._steps.sensitivities)
        planner = Planner(header, model.recipe, families.ALL, [], order.run.launch)
        key = measuring_key(header, order.corpus, order.run)
        with Checkpoint.of(output, key, [header]) as checkpoint:
            measuring = Measuring(
                header, planner.measurable, families.ALL, order.corpus, order.run, checkpoint
            )
            measuring.execute().save(output)
            self._publish(self._steps.sensitivities, [output], {})

    def _plan(self, model: ModelSteps, step: Step) -> None:
        assert model.wanted.size
        recipe = self._staged(step)
        options = self._order.keywords_for("plan", model.recipe)
        found = plan(
            self._model,
            recipe,
            model.wanted.size.label,
            sensitivities=self._inventory.paths(self._steps.sensitivities)[0],
            refine=model.wanted.refined,
            check=False,  # Every file is measured anyway.
            files=self._order.files,
            texts=self._order.texts,
            **options,
        )
        self._publish(step, [recipe], {"type": found.type})

    def _request(self, model: ModelSteps) -> Request:
        name = names.file_name(self._steps.name, model.wanted.tag)
        output = self._inventory.workspace(model.making) / name
        if not (model.planning and model.wanted.size):
            return Request(model.recipe, output)
        kind = self._inventory.facts(model.planning)["type"]
        rules = self._inventory.paths(model.planning)
        recipe = replace(model.recipe, type=kind, tensor_type=(), tensor_type_file=rules)
        return Request(recipe, output, {PLANNED: model.wanted.size.label})

    def _quantize(self, models: Sequence[ModelSteps]) -> None:
        """The models are alike in how they are calibrated."""
        if not models:
            return
        order, refined = self._order, models[0].wanted.refined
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
        base, inventory = self._save_base(), self._inventory
        by_path = {str(inventory.paths(model.making)[0].absolute()): model for model in models}

        def keep(score: Score) -> None:
            if score.path in by_path and not score.error:
                step = by_path[score.path].scoring
                facts = asdict(_at(score, Path(Path(score.path).name)))
                inventory.work.commit(step.name, Record(step.key, facts))

        scratch = inventory.workspace(self._steps.base)
        try:
            evaluate(base, *by_path, on_score=keep, scratch_dir=scratch, **self._order.testing())
        except ModelError as error:
            raise ModelError(
                f"{str(error).rstrip('.')}; it must not be published, so name only the other types."
            ) from None


def _at(score: Score, path: Path) -> Score:
    return replace(score, path=str(path), sources=[_at(each, path) for each in score.sources])
