"""What a release can refuse before it downloads or converts any weights.

The checks are those of the steps themselves. They get the model if it is at hand, and otherwise a
stand-in: a sparse file with the model's header.
"""

import itertools
import tempfile
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from imatrix.analysis import entry_shapes
from imatrix.encode import validate
from imatrix.errors import ImatrixError, MismatchError, ModelError, OptionError, TextError, doing
from imatrix.formats import imatrices
from imatrix.formats.model import ModelHeader
from imatrix.options.text import TextOptions
from imatrix.pipeline.model import ModelSpec, chunk_size
from imatrix.stages.evaluate.passages import Text
from imatrix.stages.evaluate.subjects import EMBEDDING_CHUNK
from imatrix.store.outputs import scratch_folder
from imatrix.store.workdir import WorkDir
from imatrix.text.tokenizer import Tokenizer
from imatrix.workers.process import Remote
from imatrix.workflows.batch import Request, foresee
from imatrix.workflows.plan import foreseen_bytes
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.sources import Source

if TYPE_CHECKING:
    from imatrix.engine.examination import Examination

_MOST_TOKENS_READ = 1 << 21  # Of the calibration text, which may be a dataset without an end.


class _StandIn(ModelHeader):
    def identity(self) -> dict[str, str]:
        """Without what weights would tell, since it has none."""
        name = str(self.metadata.get("general.name", ""))
        return {"name": name, "architecture": self.architecture}


def refuse_early(order: Order, source: Source, work: WorkDir) -> None:
    """Writes nothing to `work`, where an earlier run may have left a converted model."""
    config = source.configuration
    if config and config.is_requantizing and not order.wanted[0].recipe.allow_requantize:
        raise OptionError(
            f"{source.name} is quantized already ({config.quantization}); use the model that it "
            "was made from, or --allow-requantize."
        )
    scoring = replace(order.run, ppl=True)
    if source.is_at_hand(work):  # The types are then judged as the steps are listed.
        _require_runnable(order, ModelSpec(source.obtain(work).model, scoring))
        return
    with tempfile.TemporaryDirectory(prefix="imatrix-", dir=scratch_folder()) as folder:
        if not (path := source.stand_in(Path(folder))):
            return
        try:
            model = ModelSpec(path, scoring)
            _require_runnable(order, model)
            header = {each.name: getattr(model.header, each.name) for each in fields(ModelHeader)}
            _require_quantizable(order, _StandIn(**header))
        except ImatrixError as error:
            raise type(error)(str(error).replace(str(path), source.name)) from None


def _require_runnable(order: Order, model: ModelSpec) -> None:
    run, path = order.run, model.header.paths[0]
    # The converter marks few rerankers as such, and the others would pass for embedding models.
    pools = f"{model.header.architecture}.pooling_type" in model.header.metadata
    if not pools and model.tensors.keys() & {"cls.weight", "cls.output.weight"}:
        raise ModelError(
            f"{path} is a reranker or a classifier, whose scores a release cannot measure; "
            "make its files with `imatrix collect` and `imatrix quantize`."
        )
    engine: Remote[Examination] = Remote("imatrix.engine.examination:Examination", run.launch)
    with engine, doing(f"opening {path}"):
        opened = engine.call(lambda it: it.open(path, run.engine, model.size))
        if not opened["predicts"] and any(each.size for each in order.wanted):
            raise OptionError(
                f"{path} does not predict the next token, which is what a plan is measured by; "
                "quantize it with --type."
            )
        tokenizer = Tokenizer(
            lambda *words: engine.call(lambda it: it.tokenize(*words)), **opened["vocabulary"]
        )
        size = model.size
        if opened["embeds"] and not run.ctx_size:
            size = chunk_size(model.header, EMBEDDING_CHUNK, scoring=False)
        test = Text(order.test_files, None, TextOptions())
        test.cut(tokenizer, size, opened["embeds"], 0, order.test_chunks if test.given else 1)
        if not order.imatrix or order.refine or any(each.size for each in order.wanted):
            _require_calibration_text(order, tokenizer, model.size, opened["encoder"])


def _require_calibration_text(order: Order, tokenizer: Tokenizer, size: int, framed: bool) -> None:
    first, corpus = order.run.from_chunk, order.corpus
    count = min(order.run.chunks or _MOST_TOKENS_READ, _MOST_TOKENS_READ // size)
    if not order.files and order.texts is None:
        count = 1  # The built-in corpus is sound to its end.
    chunks = itertools.islice(corpus.chunks(tokenizer, size, framed=framed), first, first + count)
    if not sum(1 for _ in chunks):
        raise TextError(
            f"--from-chunk leaves none of the {corpus.estimate_chunks()} chunks of "
            f"{', '.join(corpus.names)}; lower that, or give more text."
        )


def _require_quantizable(order: Order, model: ModelHeader) -> None:
    launch, label = order.run.launch, str(order.imatrix)
    given = imatrices.load(order.imatrix) if order.imatrix else None
    if given is not None and (why := entry_shapes.foreign_by_shapes(given, model)):
        raise MismatchError(f"{label} is not for {model.paths[0]}: {why}; leave out --imatrix.")
    guide = None if order.refine else given
    requests = [Request(each.recipe, None) for each in order.wanted if not each.size]
    targets = foresee(model, requests, with_imatrix=True, launch=launch)
    for request, target in zip(requests, targets, strict=True):
        validate.vet(model, request.recipe, target.tensors, guide, label, refine=guide is None)
    if sizes := [each.size.label for each in order.wanted if each.size]:
        foreseen_bytes(model, sizes, launch)
