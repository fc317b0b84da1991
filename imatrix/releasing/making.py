"""Does the steps of a release that are not done: each by the function that has that job alone."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from imatrix.collection.run import collect
from imatrix.errors import ModelError
from imatrix.evaluation.run import evaluate
from imatrix.evaluation.scores import Evaluation, Score
from imatrix.formats import names, splits
from imatrix.formats.writing import replacing
from imatrix.planning.run import plan
from imatrix.quantizing.batch import Request, quantize_all
from imatrix.releasing.inventory import Inventory, Step
from imatrix.releasing.order import Order
from imatrix.releasing.steps import ModelSteps, Steps


class Maker:
    def __init__(self, order: Order, name: str, steps: Steps, inventory: Inventory) -> None:
        self._order, self._name, self._steps, self._inventory = order, name, steps, inventory
        self._model = steps.header.paths[0]
        self.imatrix = inventory.folder / steps.imatrix.names[0]
        self._base: Path | None = None

    def make(self) -> None:
        steps, order = self._steps, self._order
        missing = [model for model in steps.models if not steps.is_done(model.making)]
        if not steps.is_done(steps.base):
            self._save_base()  # First, so that a test text that is too short costs no hours.
        for step, source in steps.copies.items():
            if not steps.is_done(step):
                with replacing(copy := self._staged(step)) as file:
                    shutil.copyfile(source, file)
                self._inventory.publish(step, [copy])
        if not steps.is_done(steps.imatrix):
            self._collect()

        requests = {}
        for model in steps.models:
            plans = [model.planning, steps.sensitivities] if model.planning else []
            if model in missing or not all(map(steps.is_done, plans)):
                requests[model.label] = self._request(model)
        guided = [model for model in missing if model.quantizes]
        self._quantize([model for model in missing if not model.quantizes], requests)
        # Refined models are made one after another anyway, and so each appears when it is done.
        for batch in [[model] for model in guided] if order.refine else [guided]:
            self._quantize(batch, requests)
        self._score([model for model in steps.models if not steps.is_done(model.scoring)])

    def evaluation(self) -> Evaluation:
        """Of all the models, whichever runs measured them."""
        inventory, models = self._inventory, []
        with inventory.reading():
            for model in self._steps.models:
                score = Score.from_json(inventory.records[model.scoring.key].facts)
                models.append(_at(score, inventory.paths(model.making)[0]))
            found = Evaluation.from_json(inventory.records[self._steps.base.key].facts)
        return replace(found, base=_at(found.base, self._model), models=models)

    def _staged(self, step: Step) -> Path:
        return self._inventory.workspace(step) / step.names[0]

    def _save_base(self) -> Path:
        if not self._base:
            order, step = self._order, self._steps.base
            path = self._inventory.workspace(step) / "predictions"
            if not (path.exists() and self._steps.is_done(step)):
                found = evaluate(
                    self._model,
                    files=order.test_files,
                    save_base=path,
                    scratch_dir=path.parent,
                    **order.testing(),
                )
                facts = asdict(replace(found, base=_at(found.base, Path(self._model.name))))
                self._inventory.record(step, facts)
            self._base = path
        return self._base

    def _collect(self) -> None:
        order, output = self._order, self._staged(self._steps.imatrix)
        options = order.keywords_for("collect")
        options.update(output=output, resume=True)
        collect(self._model, files=order.files, texts=order.texts, **options)
        self._inventory.publish(self._steps.imatrix, [output], {"build": self._steps.build})

    def _request(self, model: ModelSteps) -> Request:
        if not (model.size and model.planning):
            return Request(model.recipe, None)
        order, steps, inventory = self._order, self._steps, self._inventory
        measured = steps.is_done(steps.sensitivities)
        table = inventory.folder / steps.sensitivities.names[0]
        table = table if measured else self._staged(steps.sensitivities)
        recipe = self._staged(model.planning)
        options = order.keywords_for("plan", model.recipe)
        found = plan(
            self._model,
            recipe,
            model.size.label,
            sensitivities=table,
            imatrix=self.imatrix,
            refine=order.refine,
            check=False,  # Every file is measured anyway.
            files=order.files,
            texts=order.texts,
            resume=True,
            **options,
        )
        if not measured:
            inventory.publish(steps.sensitivities, [table])
        if not steps.is_done(model.planning):
            inventory.publish(model.planning, [recipe])
        chosen = replace(model.recipe, type=found.recipe.type, tensor_type=found.recipe.tensor_type)
        return Request(chosen, None, found.keys)

    def _quantize(self, models: Sequence[ModelSteps], requests: dict[str, Request]) -> None:
        """The models are alike in whether they take calibration."""
        order = self._order
        outputs = [
            self._inventory.workspace(model.making) / names.file_name(self._name, model.label)
            for model in models
        ]
        pending = [
            replace(requests[model.label], output=output)
            for model, output in zip(models, outputs, strict=True)
            if not _whole(output)
        ]
        if pending:
            guided = models[0].quantizes
            refining = guided and order.refine
            quantize_all(
                self._steps.header,
                pending,
                replace(order.run, output=pending[0].output, resume=True),
                imatrix=self.imatrix if guided and not refining else None,
                corpus=order.corpus if refining else None,
            )
        for model, output in zip(models, outputs, strict=True):
            self._inventory.publish(model.making, _whole(output), {"build": self._steps.build})

    def _score(self, models: Sequence[ModelSteps]) -> None:
        if not models:
            return
        base, inventory = self._save_base(), self._inventory
        by_path = {str(inventory.paths(model.making)[0].absolute()): model for model in models}

        def keep(score: Score) -> None:
            if score.path in by_path and not score.error:
                facts = asdict(_at(score, Path(Path(score.path).name)))
                inventory.record(by_path[score.path].scoring, facts)

        options = self._order.testing()
        found = evaluate(base, *by_path, on_score=keep, scratch_dir=base.parent, **options)
        for score in found.models:
            if score.error:
                raise ModelError(
                    f"{score.error.rstrip('.')}; it must not be published, so delete it and name "
                    "the other types with --type."
                )


def _whole(output: Path) -> list[Path]:
    """A model's files, if all are there. Each took its name only once it was finished."""
    stem = splits.stem(output.name)
    for path in sorted(output.parent.glob("*.gguf")):
        parts = [path.with_name(name) for name in splits.all_parts(path.name)]
        if splits.stem(path.name) == stem and all(map(Path.is_file, parts)):
            return parts
    return []


def _at(score: Score, path: Path) -> Score:
    return replace(score, path=str(path), sources=[_at(each, path) for each in score.sources])
