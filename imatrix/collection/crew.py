"""A model's workers: starts them, settles what is automatic, and runs chunks on them."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from imatrix.collection import resources
from imatrix.collection.options import Options, format_size
from imatrix.collection.pool import Pool
from imatrix.collection.resources import Division, Machine, Needs
from imatrix.collection.setup import Graph, Subject, Survey, Task
from imatrix.collection.tally import Chunk, Tally
from imatrix.corpus.tokenizer import Tokenizer
from imatrix.engine.options import EngineOptions
from imatrix.engine.process import Remote
from imatrix.errors import OptionError
from imatrix.matrix import in_model_order

log = logging.getLogger(__name__)

_PROCESS = 75 << 20  # Python, NumPy and the engine's code.
_PER_TOKEN = 300  # Of the vocabulary.
_CORRELATED_CHUNKS = 8
_TRANSFER_RATE = 500e6  # Bytes of sums a second, from a worker into the total.


def start_worker(verbose: bool) -> Remote:
    # Threads that spin while they wait would take the cores from those that multiply.
    quiet = {"OMP_WAIT_POLICY": "passive"}
    return Remote("imatrix.collection.worker:Worker", verbose=verbose, environment=quiet)


class Crew:
    """Once made it can tokenize; after `load` it can run chunks.

    `recorded` holds the `settings` of an earlier part of the same run, which are then kept.
    To `correlate` is to sum x xᵀ as well, which is so large that the model is always streamed.
    """

    def __init__(
        self,
        subject: Subject,
        options: Options,
        recorded: Mapping[str, Any] | None = None,
        correlate: bool = False,
    ) -> None:
        self._correlate = correlate
        self.subject, self.options, self._recorded = subject, options, recorded or {}
        self._machine = Machine.here()
        self._cores = options.threads or min(
            self._machine.cores, self._recorded.get("threads", self._machine.cores)
        )
        self._wanted = options.workers or resources.wanted_workers(self._cores, options.chunks)
        # All start now, since that takes as long as what the first has to do meanwhile.
        self.pool = Pool([])
        self._seconds_per_chunk = 0.0
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        self.pool.workers += (start_worker(self.options.verbose) for _ in range(self._wanted))
        engine = self.options.engine
        if engine.n_gpu_layers is None and self._recorded.get("offload"):
            engine = EngineOptions(**{**self._recorded["offload"], **engine.given()})
        self.setup = dataclasses.replace(
            self.subject.setup, engine=engine, correlate=self._correlate
        )
        self.survey: Survey = self.pool.call("survey", self.setup)
        if self.options.ppl and not self.survey.predicts:
            raise OptionError(
                f"{self.subject.paths[0]} does not predict the next token, so it has no "
                "perplexity; leave out --ppl."
            )
        self.tokenizer = Tokenizer(
            lambda text, special: self.pool.call("tokenize", text, special),
            **self.survey.vocabulary,
        )

    def load(self) -> None:
        survey, subject = self.survey, self.subject
        for note in survey.notes:
            log.info("%s", note)
        self.needs = self._needs()
        memory = self.options.max_memory or self._machine.memory
        self.division = self._divide(memory)
        streaming = self.division.room is not None
        # A repacked model is a private copy, so it suits one worker with memory to spare.
        alone = (self.options.workers or 1) == 1 and not streaming and not survey.offloading
        may_repack = alone and self.needs.resident(1) + subject.nbytes <= memory
        if self._recorded:
            ways, repack = self._recorded["matmul"], self._recorded["repack"]
        else:
            asked = self.options.matmul
            ways, repack = self.pool.call("choose_matmul", subject.samples(), asked, may_repack)
        if repack and not streaming:
            self.division = Division((self._cores,))
        engine = survey.engine
        if streaming:  # A chunk in steps would pass through each window several times.
            engine = dataclasses.replace(engine, batch_size=None, ubatch_size=None)
        self.setup = dataclasses.replace(
            self.setup,
            engine=engine,
            offloading=survey.offloading,
            streaming=streaming,
            ways=ways,
            repack=repack and not streaming,
        )
        threads = self.division.threads
        self.pool.keep(len(threads))
        self.graph: Graph = self.pool.each("load", [(self.setup, n) for n in threads])[0]
        self.neutral = in_model_order(subject.quantizable - self.graph.owners.keys())
        if self.neutral:
            some = ", ".join(self.neutral[:3]) + (", ..." if self.neutral[3:] else "")
            hint = " --nextn runs the NextN layer." if "nextn." in " ".join(self.neutral) else ""
            log.info(
                "The model never multiplies by %d of its weights (%s); they get neutral entries.%s",
                *(len(self.neutral), some, "" if subject.nextn_layers else hint),
            )

    @property
    def settings(self) -> dict[str, Any]:
        """What was decided for the user. It is published with the result: no host's name."""
        placed = self.setup.engine.given()
        offload = {key: placed[key] for key in ("n_gpu_layers", "tensor_split") if key in placed}
        return {
            "matmul": dict(self.setup.ways),
            "repack": self.setup.repack,
            "threads": self._cores,
            "offload": offload,
        }

    def _needs(self) -> Needs:
        subject, vocabulary = self.subject, self.tokenizer.size
        logits = 4 * subject.size * vocabulary if self.survey.has_logits else 0
        return Needs(
            weights=math.inf if self._correlate else subject.nbytes,
            sums=sum(map(subject.sums_bytes, subject.tensors)),
            parent=_PROCESS,
            worker=_PROCESS + _PER_TOKEN * vocabulary + self.survey.buffers + logits,
            smallest_window=max(self.costs(1).values()),
        )

    def costs(self, workers: int) -> dict[str, int]:
        """The memory that each weight takes while its window runs."""
        subject = self.subject
        return {
            name: tensor.nbytes
            + 3 * workers * subject.sums_bytes(name)
            + (2 * workers + 1) * self._correlate * subject.products_bytes(name)
            for name, tensor in subject.tensors.items()
        }

    def _divide(self, memory: int) -> Division:
        options, needs = self.options, self.needs
        if obstacle := self._obstacle_to_streaming():
            if options.max_memory and needs.resident(1) > memory:
                raise OptionError(
                    f"--max-memory {format_size(memory)} needs layer streaming, which cannot be "
                    f"combined with {obstacle}, or allow {format_size(needs.resident(1))}."
                )
            if needs.weights > memory and self.survey.offloading:
                log.info("If the CPU's part of the model exceeds memory, use --device none.")
            # Each worker would hold its own copy of the weights.
            count = options.workers or 1
            return Division((max(1, self._cores // count),) * count)
        return resources.divide(self._cores, memory, needs, self._wanted, bool(options.workers))

    def _obstacle_to_streaming(self) -> str | None:
        if self.survey.offloading:
            return "a GPU; add --device none"
        if (mode := self.survey.engine.load_mode) not in ("auto", "mmap"):
            return f"--load-mode {mode}; leave that out"
        return None

    def batches(
        self, chunks: Iterable[Chunk], limit: Callable[[int], int | None] = lambda position: None
    ) -> Iterator[list[Chunk]]:
        """A chunk a task, unless sending the sums back would then take over a tenth of the time.

        No task goes past `limit` of its first position.
        """
        source = iter(chunks)
        for first in source:
            transfer = self.needs.sums / _TRANSFER_RATE
            size = 1
            if transfer > 0.2 and self._seconds_per_chunk:
                size += int(10 * transfer * len(self.pool.workers) / self._seconds_per_chunk)
            if self._correlate:  # Products are float32, so their bits depend on the batches.
                size = _CORRELATED_CHUNKS
            if end := limit(first.position):
                size = min(size, end - first.position)
            yield [first, *itertools.islice(source, size - 1)]

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Tally, dict[int, bytes]]]:
        for tally, carried, seconds in self.pool.map("run", tasks):
            self._seconds_per_chunk = seconds
            yield tally, carried

    def close(self) -> None:
        self.pool.close()
