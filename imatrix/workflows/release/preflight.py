"""What a release can refuse before it downloads or converts any weights.

The checks are those of the steps themselves. They get the model if it is at hand, and otherwise a
stand-in: a sparse file with the model's header.
"""

import itertools
import tempfile
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from imatrix.errors import ImatrixError, ModelError, OptionError
from imatrix.formats.model import ModelHeader, read_model
from imatrix.options.answers import RELEASE_PROMPTS
from imatrix.options.run import ENDLESS
from imatrix.pipeline.messages import Purpose
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.session import Session
from imatrix.stages.evaluate import bases, built_in, divergence, prompts
from imatrix.stages.evaluate.subjects import chunk_size
from imatrix.stages.sensitivity.run import require_predictions
from imatrix.store.outputs import scratch_folder
from imatrix.store.workdir import WorkDir
from imatrix.text.tokenizer import Tokenizer
from imatrix.workflows.release import estimates, schedules
from imatrix.workflows.release.inventory import PRIVATE, Inventory
from imatrix.workflows.release.kept_tensors import keep_tensors
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.own_projector import with_projector
from imatrix.workflows.release.results import Schedule, Workload
from imatrix.workflows.release.sources import Obtained, Source, StandIns
from imatrix.workflows.release.steps import Steps

_MOST_TOKENS_READ = 1 << 21  # Of the calibration text, which may be a dataset without an end.


class _StandIn(ModelHeader):
    def identity(self) -> dict[str, str]:
        """Without what weights would tell, since it has none."""
        name = str(self.metadata.get("general.name", ""))
        return {"name": name, "architecture": self.architecture}


class Foreseen(NamedTuple):
    rough: Schedule | None
    """None if the model is at hand, and can have its exact one."""
    workload: Workload | None
    """None if the model has no stand-in."""
    order: Order
    """With the projector that its texts need, if the model is at hand."""


def refuse_early(order: Order, source: Source, work: WorkDir) -> Foreseen:
    """Writes nothing to `work`, where an earlier run may have left a converted model."""
    config = source.configuration
    if config and config.is_requantizing and not order.common.allow_requantize:
        raise OptionError(
            f"{source.name} is quantized already ({config.quantization}); use the model that it "
            "was made from, or --allow-requantize."
        )
    if source.is_at_hand(work):  # The types are then judged as the steps are listed.
        obtained = source.obtain(work)
        order = with_projector(order, obtained.header.paths[0], obtained.projectors)
        return Foreseen(None, workload(order, obtained.header), order)
    if not (source.takes_media or order.mmproj):
        order.require_texts()
    with tempfile.TemporaryDirectory(prefix="imatrix-", dir=scratch_folder()) as name:
        folder = Path(name)
        stand_ins = source.stand_ins(folder)
        try:
            rehearsed, found = _rehearse(order, source, stand_ins, folder / "release")
        except ImatrixError as error:
            message = str(error).replace(str(stand_ins.model or folder), source.name)
            for path in stand_ins.projectors:
                message = message.replace(str(path), path.name)
            raise type(error)(message) from None
        return Foreseen(schedules.rough(order, source, stand_ins, rehearsed), found, order)


def _rehearse(
    order: Order, source: Source, stand_ins: StandIns, empty: Path
) -> tuple[Schedule | None, Workload | None]:
    """Lists the steps for a folder in which nothing is done, so that no key needs the weights."""
    if not stand_ins.model:
        return None, None
    order = with_projector(order, stand_ins.model, stand_ins.projectors)
    model = read_model(stand_ins.model)
    found = workload(order, model)
    header = _StandIn(**{each.name: getattr(model, each.name) for each in fields(ModelHeader)})
    # Only the weights can tell whose sensitivities those are.
    order = replace(order, planning=replace(order.planning, sensitivities=None))
    inventory = Inventory(WorkDir(empty / PRIVATE))
    obtained = Obtained(header, stand_ins.projectors, source.credits)
    steps = Steps(keep_tensors(order, header), source.name, obtained, inventory)
    steps.name_models()
    times = estimates.of_missing_work(order, steps, found)
    return schedules.exact(order, steps, inventory, found, times), found


def workload(order: Order, header: ModelHeader) -> Workload:
    """Refuses a model or a text that the steps could not run."""
    # The converter marks few rerankers as such, and the others would pass for embedding models.
    pools = f"{header.architecture}.pooling_type" in header.metadata
    if not pools and header.tensors.keys() & {"cls.weight", "cls.output.weight"}:
        raise ModelError(
            f"{header.paths[0]} is a reranker or a classifier, whose scores a release cannot "
            "measure; make its files with `imatrix collect` and `imatrix quantize`."
        )
    order.require_texts()
    model = ModelSpec(header, order.scoring, Purpose.SCORE)
    text = order.run.text if order.run.text.mmproj else order.scoring.text
    with Session(replace(order.run, workers=1, text=text)) as session:
        session.open(model)
        if order.sizes:
            require_predictions(session)
        traits = session.traits()
        size = chunk_size(model, traits)
        test = order.test.cut(session.tokenizer, size, traits.embeds, 0, order.options.test_chunks)
        count = 0
        if not order.imatrix or order.refines or order.sizes:
            most = max(1, _MOST_TOKENS_READ // model.size)
            count = sum(1 for _ in itertools.islice(session.select(order.corpus), most))
            if count == most:
                available = order.corpus.estimate_chunks() or ENDLESS
                if order.run.chunks or available < ENDLESS:
                    count = max(count, len(order.run.chunk_numbers(available)))
        vocabulary = session.tokenizer.size
        facts = bases.Facts("", vocabulary, width=divergence.width(vocabulary))
        predictions = 0 if traits.embeds else len(test) * test.scored
        lengths = _prompt_lengths(order, header, session.tokenizer, traits.embeds)
        return Workload(
            calibration_chunks=count,
            test_tokens=test.tokens.size,
            test_predictions=predictions,
            base_bytes=predictions * bases.record_bytes(facts, size, scored=1),
            prompts=(order.generate or RELEASE_PROMPTS) if lengths else 0,
            prompt_lengths=lengths,
            placement=session.survey.placement,
        )


def _prompt_lengths(
    order: Order, header: ModelHeader, tokenizer: Tokenizer, embeds: bool
) -> list[int]:
    """A model that cannot answer is refused only if the user has asked for answers."""
    if order.generate == 0:
        return []
    tokenizer = tokenizer.forgiving()
    if order.test.template:
        tokenizer = replace(tokenizer, templates={"default": order.test.template})
    obstacle = "it is an embedding model; leave out --generate"
    if not embeds:
        try:
            found = prompts.first_prompts(tokenizer, order.generate or RELEASE_PROMPTS)
            return [len(built_in.templated_tokens(tokenizer, text)) for _, text in found]
        except prompts.TemplateFault as fault:
            remedy = "give one with --chat-template-file, or leave out --generate"
            obstacle = f"its chat template {fault}; {remedy}"
    if order.generate:
        raise OptionError(f"{header.paths[0]} cannot answer, since {obstacle}.")
    return []
