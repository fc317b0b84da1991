"""Does the steps of a release that are not done: each by the function that has that job alone."""

import contextlib
import functools
import itertools
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from imatrix.errors import MismatchError, ModelError, OptionError
from imatrix.evaluation.scores import Evaluation, Score
from imatrix.formats import imatrices, provenance, sensitivities
from imatrix.formats.model import read_model
from imatrix.formats.sensitivities import Sensitivities
from imatrix.options.values import FilePath
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.stats import ChunkStats
from imatrix.stages.allocate import sizes
from imatrix.stages.collect.run import Collecting
from imatrix.stages.evaluate import bases
from imatrix.stages.evaluate.run import run_evaluation
from imatrix.stages.evaluate.scorer import TooLargeToAnswer
from imatrix.stages.sensitivity.run import Measuring, measuring_key
from imatrix.store import migrations
from imatrix.store.outputs import free_bytes, on_disk, replacing
from imatrix.store.workdir import Record
from imatrix.workers import cluster
from imatrix.workflows.batch import Request, quantize_all
from imatrix.workflows.plan import compared, the_better
from imatrix.workflows.release.batches import Batch, Made
from imatrix.workflows.release.inventory import Inventory, Step
from imatrix.workflows.release.nodes import Nodes
from imatrix.workflows.release.order import SPLIT_MAX_SIZE, Order, with_default_split
from imatrix.workflows.release.steps import ModelSteps, Projector, Standard, Steps
from imatrix.workflows.release.timetable import Timetable

log = logging.getLogger(__name__)


class Maker:
    def __init__(
        self, order: Order, steps: Steps, inventory: Inventory, timetable: Timetable, prompts: int
    ) -> None:
        self._prompts = prompts
        self._timetable = timetable
        self._nodes: Nodes | None = None
        self._order = order
        self._steps = steps
        self._inventory = inventory
        self._model = steps.header.paths[0]
        self._sound_base = ""
        self.imatrix = inventory.folder / steps.imatrix.files[0]

    def make(self) -> None:
        steps = self._steps
        ray = self._order.collecting.ray
        if ray is not None and not all(steps.is_done(model.making) for model in steps.models):
            cluster.require_reachable(ray)
        if not steps.is_done(steps.base):
            with self._doing("evaluate", [steps.base]):
                self._saved_base()  # First, so that a test text that is too short costs no hours.
        self._make_small_files()
        steps.name_models()
        steps.require_free_names()
        # What an earlier run made comes first, since uploading it makes room.
        for step in filter(steps.is_done, steps.projectors):
            self._hand_over(step)
        self._score([model for model in steps.models if steps.is_done(model.making)])
        for step, projector in steps.projectors.items():
            if not steps.is_done(step):
                self._make_projector(step, projector)
                self._hand_over(step)
        missing = [model for model in steps.models if not steps.is_done(model.making)]
        if ray is not None and missing:
            self._nodes = Nodes(self._order, steps, self._inventory.work)
            self._timetable.share_out(["quantize", "refine"], len(self._nodes) or 1)
        while missing:
            batch = self._next_batch(missing)
            self._quantize(batch)
            self._score(batch)
            missing = [model for model in missing if model not in batch]
        self._compare()

    def close(self) -> None:
        if self._nodes is not None:
            self._nodes.close()

    def _doing(self, kind: str, steps: Sequence[Step]) -> contextlib.AbstractContextManager[None]:
        resumed = any(map(self._inventory.bytes_begun, steps))
        return self._timetable.doing(kind, [step.name for step in steps], resumed)

    def _make_small_files(self) -> None:
        steps = self._steps
        planned = [model for model in steps.models if model.planning]
        sums = None
        if planned and not steps.is_done(steps.sensitivities):
            with self._doing("measure", [steps.sensitivities]):
                sums = self._measure(planned[0])
        if not steps.is_done(steps.imatrix):
            self._make_imatrix(sums)
        self._have(steps.imatrix)
        for model in planned:
            assert model.planning
            self._have(steps.sensitivities)
            if not steps.is_done(model.planning):
                with self._doing("check", [model.planning]):
                    self._plan(model, model.planning)
            self._have(model.planning)
        wanted_at = self._order.planning.sensitivities
        if wanted_at is not None and not steps.measured:
            self._sensitivities().save(Path(wanted_at))

    def _have(self, step: Step) -> None:
        if not self._steps.is_in_place(step):
            self._inventory.bring_here(step)

    def _next_batch(self, missing: Sequence[ModelSteps]) -> list[ModelSteps]:
        """Standard models share one pass over the source, and refined ones a run over the text."""

        def method(model: ModelSteps) -> tuple[bool, bool]:
            return model.wanted.refined, model.quantizes

        first = min(missing, key=method)
        alike = [model for model in missing if method(model) == method(first)]
        # Each node takes disk for its activations as if it were alone.
        is_crowded = first.wanted.refined and bool(self._nodes)
        if not (self._order.options.deletes or is_crowded):
            return alike
        alike.sort(key=lambda model: not self._inventory.bytes_begun(model.making))
        working = self._steps.refining_bytes() if first.wanted.refined else 0
        making = [model.making for model in alike]
        if is_crowded:
            return alike[: self._as_many_as_fit(making, for_each=working)]
        return alike[: self._as_many_as_fit(making, for_all=working)]

    def _as_many_as_fit(self, steps: Sequence[Step], for_each: int = 0, for_all: int = 0) -> int:
        """Into half of the free disk, with these bytes of working files. It is at least one."""
        inventory = self._inventory
        room = free_bytes(inventory.folder) // 2 - for_all
        lacking = (max(0, each.nbytes + for_each - inventory.bytes_begun(each)) for each in steps)
        return max(1, sum(total <= room for total in itertools.accumulate(lacking)))

    def _hand_over(self, step: Step) -> None:
        """Uploads a large file that is finished, if that is asked, and makes room for the next."""
        inventory = self._inventory
        is_ours = not self._steps.is_in_place(step)
        if is_ours and inventory.is_misnamed(step):
            inventory.bring_here(step)
        if inventory.destination:
            inventory.upload({step: self._steps.paths(step)})
        if is_ours and self._order.options.deletes:
            inventory.delete_uploaded(step)

    def evaluation(self) -> Evaluation:
        """Of all the models, whichever runs measured them."""
        inventory = self._inventory
        models = []
        for model in self._steps.models:
            score = Score.from_json(inventory.facts(model.scoring))
            models.append(_at(score, inventory.paths(model.making)[0]))
        found = Evaluation.from_json(inventory.facts(self._steps.base))
        return replace(found, base=_at(found.base, self._model), models=models)

    def _publish(self, step: Step, files: Sequence[Path], facts: Mapping[str, Any]) -> None:
        self._steps.require_unchanged()
        self._inventory.publish(step, files, {"build": self._steps.build, **facts})

    def _saved_base(self) -> Path:
        order = self._order
        step = self._steps.base
        work = self._inventory.work
        if self._steps.is_done(step):
            for name in work.records[step.name].files:
                if name == self._sound_base or bases.is_sound(work.folder / name):
                    self._sound_base = name
                    return work.folder / name
        staged = self._inventory.workspace(step) / "predictions"
        run = functools.partial(
            run_evaluation,
            [self._model],
            order.test,
            order.scoring,
            save_base=staged,
            scratch_dir=staged.parent,
        )
        try:
            found = run(generate=self._prompts)
        except TooLargeToAnswer:
            if order.generate:
                raise
            found = run(generate=0)
        self._steps.require_unchanged()
        with on_disk(work.folder):
            path = staged.replace(work.new_file("predictions"))
        facts = asdict(replace(found, base=_at(found.base, Path(self._model.name))))
        work.commit(step.name, Record(step.key, facts, {path.name: migrations.unchecked(path)}))
        return path

    def _make_imatrix(self, begun: ChunkStats | None) -> None:
        steps = self._steps
        output = self._inventory.staged(steps.imatrix)
        if steps.given is not None:
            imatrices.without_folders(steps.given).save(output)
            steps.require_unchanged()
            self._inventory.publish(steps.imatrix, [output])
            return
        options = replace(steps.collecting, output=output, resume=True)
        with self._doing("collect", [steps.imatrix]):
            Collecting(steps.header, self._order.corpus, options, begun).execute()
        self._publish(steps.imatrix, [output], {"head": options.process_output})

    def _make_projector(self, step: Step, projector: Projector) -> None:
        output = self._inventory.staged(step)
        if projector.recipe:
            request = Request(projector.recipe, output)
            quantize_all(read_model(projector.source), [request], self._order.run, quiet=True)
        else:
            with replacing(output) as file:
                shutil.copyfile(projector.source, file)
        self._steps.require_unchanged()
        self._inventory.publish(step, [output])

    def _measure(self, model: ModelSteps) -> ChunkStats | None:
        """Gives the sums of the chunks that it ran."""
        order = self._order
        steps = self._steps
        output = self._inventory.staged(steps.sensitivities)
        key = measuring_key(steps.header, order.corpus, order.run)
        with Checkpoint.of(output, key, [steps.header]) as checkpoint:
            names = steps.planner(model.wanted).measurable
            measuring = Measuring(steps.header, names, order.corpus, order.run, checkpoint)
            (steps.measured or measuring.execute()).save(output)
            self._publish(steps.sensitivities, [output], {})
        return measuring.sums

    def _sensitivities(self) -> Sensitivities:
        order = self._order
        header = self._steps.header
        [path] = self._inventory.paths(self._steps.sensitivities)
        key = measuring_key(header, order.corpus, order.run)
        return sensitivities.load(path, header, key, order.corpus.names)

    def _plan(self, model: ModelSteps, step: Step) -> None:
        assert model.wanted.size
        planner = self._steps.planner(model.wanted)
        measured = self._sensitivities()
        plan = planner.plan(model.wanted.size, measured, model.wanted.refined)
        compare = functools.partial(
            compared,
            self._steps.header,
            plan,
            self._order.run,
            self._order.corpus if plan.refined else self.imatrix,
            measured.chunk_size,
            self._inventory.workspace(step),
        )
        plan = the_better(planner, model.wanted.size, measured, plan, compare)
        for warning in plan.warnings():
            log.warning("%s", warning)
        with replacing(recipe := self._inventory.staged(step)) as file:
            file.write_text(plan.text, "ascii", newline="")
        facts = {"type": plan.type, "file_type": plan.file_type, "stock": plan.stock.name}
        self._publish(step, [recipe], facts | {"keys": plan.keys})

    def _staged(self, model: ModelSteps) -> Path:
        return self._inventory.staged(model.making).absolute()

    def _request(self, model: ModelSteps) -> Request:
        output = self._staged(model)
        recipe = model.wanted.recipe
        if model.making.nbytes > SPLIT_MAX_SIZE:
            recipe = with_default_split(recipe)
        if not model.planning:
            return Request(recipe, output)
        facts = self._inventory.facts(model.planning)
        rules = self._inventory.paths(model.planning)
        recipe = replace(recipe, type=facts["type"], tensor_type=(), tensor_type_file=rules)
        return Request(recipe, output, facts["keys"])

    def _quantize(self, models: Sequence[ModelSteps]) -> None:
        """The models are alike in how they are calibrated."""
        refined = models[0].wanted.refined
        kind = "refine" if refined else "quantize"
        steps = {self._staged(model): model.making for model in models}
        batch = Batch(
            {self._staged(model): self._request(model) for model in models},
            self.imatrix.absolute() if models[0].quantizes and not refined else None,
            refined,
        )
        seconds = [self._timetable.waiting.get((kind, step.name), 1.0) for step in steps.values()]
        with self._doing(kind, list(steps.values())):
            for made in self._made(batch, seconds):
                for output, files in made.items():
                    self._publish(steps[output], files, {})

    def _made(self, batch: Batch, seconds: Sequence[float]) -> Iterator[Made]:
        if self._nodes:
            yield from self._nodes.make(batch, seconds)
        else:
            yield batch.make(self._steps.header, self._order.run, self._order.corpus)

    def _score(self, models: Sequence[ModelSteps]) -> None:
        """Each is handed over as soon as it has its figures."""
        by_path = {}
        for model in models:
            if self._steps.is_done(model.scoring):
                self._finish(model)
            else:
                by_path[str(self._inventory.bring_here(model.making)[0].absolute())] = model

        def keep(score: Score) -> None:
            model = by_path.pop(score.path)
            self._keep(model.scoring, score)
            self._finish(model)

        if by_path:
            with self._doing("evaluate", [model.making for model in by_path.values()]):
                try:
                    self._evaluate(list(by_path), keep, with_answers=True)
                except TooLargeToAnswer:
                    if self._order.generate:
                        raise
                    self._evaluate(list(by_path), keep)

    def _finish(self, model: ModelSteps) -> None:
        """Notes what the card will say of its header, since the file may then be gone."""
        inventory = self._inventory
        step = model.making
        if "bits_per_weight" not in inventory.facts(step):
            header = read_model(inventory.bring_here(step)[0])
            record = inventory.work.records[step.name]
            record.facts["bits_per_weight"] = 8 * header.nbytes / sizes.weights(header)
            record.facts["chunks"] = header.metadata.get(provenance.CHUNKS, 0)
            inventory.work.commit(step.name, record)
        if not self._steps.is_broken(model):
            self._hand_over(step)
        elif inventory.is_misnamed(step):
            inventory.bring_here(step)

    def _compare(self) -> None:
        """Measures the standard files that refined and planned ones are held against."""
        steps = self._steps
        models = list(filter(steps.lacks_standard, steps.models))
        if not models:
            return
        by_name = {each.scoring.name: each for each in map(steps.standard_for, models) if each}
        waiting = list(by_name.values())
        with self._doing("compare", [model.making for model in models]):
            while waiting:
                count = self._as_many_as_fit([each.scoring for each in waiting])
                self._score_standards(waiting[:count])
                waiting = waiting[count:]

    def _score_standards(self, standards: Sequence[Standard]) -> None:
        """Their files are deleted again. The release does not need one that fails."""
        by_path = {
            self._inventory.workspace(each.scoring).absolute() / each.scoring.files[0]: each
            for each in standards
        }
        requests = {path: Request(each.recipe, path) for path, each in by_path.items()}
        again = []
        try:
            for path in by_path:
                path.unlink(missing_ok=True)  # A killed run may have left it.
            batch = Batch(requests, self.imatrix.absolute(), quiet=True)
            list(self._made(batch, [1.0] * len(requests)))
            self._evaluate(
                list(map(str, by_path)),
                lambda score: self._keep(by_path[Path(score.path)].scoring, score),
            )
        except (ModelError, MismatchError, OptionError) as error:
            if len(standards) > 1:
                again = [each for each in standards if not self._steps.is_done(each.scoring)]
            else:
                kind = standards[0].recipe.type
                log.warning("There is no standard %s to compare with: %s", kind, error)
        finally:
            for path in by_path:
                path.unlink(missing_ok=True)
        for each in again:
            self._score_standards([each])

    def _keep(self, step: Step, score: Score) -> None:
        facts = asdict(_at(score, Path(Path(score.path).name)))
        self._inventory.work.commit(step.name, Record(step.key, facts))

    def _evaluate(
        self, paths: Sequence[str], keep: Callable[[Score], None], with_answers: bool = False
    ) -> None:
        """`with_answers`, the models get the prompts that the base has answered, if any."""
        models: list[FilePath] = [self._saved_base(), *paths]
        answers = Evaluation.from_json(self._inventory.facts(self._steps.base)).base.answers
        count = answers.count if answers and with_answers else 0

        def take(score: Score) -> None:
            # One that fails while it answers has its figures, and no error in them.
            is_judged = not count or score.answers or score.broken
            if score.path in paths and not score.error and is_judged:
                keep(score)

        scratch = self._inventory.workspace(self._steps.base)
        order = self._order
        try:
            run_evaluation(
                models,
                order.test,
                order.scoring,
                generate=count,
                on_score=take,
                scratch_dir=scratch,
            )
        except TooLargeToAnswer:
            raise
        except ModelError as error:
            raise ModelError(
                f"{str(error).rstrip('.')}; it must not be published, so name only the other types."
            ) from None


def _at(score: Score, path: Path) -> Score:
    return replace(score, path=str(path), sources=[_at(each, path) for each in score.sources])
