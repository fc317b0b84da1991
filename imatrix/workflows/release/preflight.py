"""What a release can refuse before it downloads or converts any weights.

The checks are those of the steps themselves. They get the model if it is at hand, and otherwise a
stand-in: a sparse file with the model's header.
"""

import collections
import itertools
import tempfile
from dataclasses import fields, replace
from pathlib import Path

from imatrix.analysis import entry_shapes
from imatrix.encode import validate
from imatrix.errors import ImatrixError, MismatchError, ModelError, OptionError
from imatrix.formats import imatrices
from imatrix.formats.model import ModelHeader, read_model
from imatrix.pipeline.messages import Purpose
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.session import Session
from imatrix.stages.evaluate.subjects import chunk_size
from imatrix.stages.sensitivity.run import require_predictions
from imatrix.store.outputs import scratch_folder
from imatrix.store.workdir import WorkDir
from imatrix.workflows.batch import Request, foresee
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.sources import Source

_MOST_TOKENS_READ = 1 << 21  # Of the calibration text, which may be a dataset without an end.


class _StandIn(ModelHeader):
    def identity(self) -> dict[str, str]:
        """Without what weights would tell, since it has none."""
        name = str(self.metadata.get("general.name", ""))
        return {"name": name, "architecture": self.architecture}


def refuse_early(order: Order, source: Source, work: WorkDir) -> None:
    """Writes nothing to `work`, where an earlier run may have left a converted model."""
    config = source.configuration
    if config and config.is_requantizing and not order.common.allow_requantize:
        raise OptionError(
            f"{source.name} is quantized already ({config.quantization}); use the model that it "
            "was made from, or --allow-requantize."
        )
    if source.is_at_hand(work):  # The types are then judged as the steps are listed.
        _require_runnable(order, read_model(source.obtain(work).model))
        return
    with tempfile.TemporaryDirectory(prefix="imatrix-", dir=scratch_folder()) as folder:
        if not (path := source.stand_in(Path(folder))):
            return
        try:
            model = read_model(path)
            _require_runnable(order, model)
            header = {each.name: getattr(model, each.name) for each in fields(ModelHeader)}
            _require_quantizable(order, _StandIn(**header))
        except ImatrixError as error:
            raise type(error)(str(error).replace(str(path), source.name)) from None


def _require_runnable(order: Order, header: ModelHeader) -> None:
    # The converter marks few rerankers as such, and the others would pass for embedding models.
    pools = f"{header.architecture}.pooling_type" in header.metadata
    if not pools and header.tensors.keys() & {"cls.weight", "cls.output.weight"}:
        raise ModelError(
            f"{header.paths[0]} is a reranker or a classifier, whose scores a release cannot "
            "measure; make its files with `imatrix collect` and `imatrix quantize`."
        )
    model = ModelSpec(header, order.scoring, Purpose.SCORE)
    with Session(replace(order.run, workers=1)) as session:
        session.open(model)
        if order.sizes:
            require_predictions(session)
        traits = session.traits()
        count = order.options.test_chunks if order.test.given else 1
        order.test.cut(session.tokenizer, chunk_size(model, traits), traits.embeds, 0, count)
        if not order.imatrix or order.refines or order.sizes:
            chunks = session.select(order.corpus)
            if (
                order.options.files or order.texts is not None
            ):  # The built-in corpus is sound to its end.
                collections.deque(itertools.islice(chunks, _MOST_TOKENS_READ // model.size), 0)


def _require_quantizable(order: Order, model: ModelHeader) -> None:
    launch = order.run.launch
    label = str(order.imatrix)
    given = imatrices.load(order.imatrix) if order.imatrix else None
    if given is not None and (why := entry_shapes.foreign_by_shapes(given, model)):
        raise MismatchError(f"{label} is not for {model.paths[0]}: {why}; leave out --imatrix.")
    stock = [each for each in order.wanted if not each.size]
    requests = [Request(each.recipe, None) for each in stock]
    targets = foresee(model, requests, with_imatrix=True, launch=launch)
    for each, target in zip(stock, targets, strict=True):
        guide = None if each.refined else given
        validate.vet(model, each.recipe, target.tensors, guide, label, refine=guide is None)
    for each in order.wanted:
        if each.size:
            order.planner(model, each).require_reachable(each.size)
