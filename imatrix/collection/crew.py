"""A model's workers: starts them, settles what is automatic, and runs chunks on them."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from imatrix.collection import resources
from imatrix.collection.cluster import Cluster
from imatrix.collection.options import Options, format_size
from imatrix.collection.pool import Caller, Pool
from imatrix.collection.resources import Division, Needs
from imatrix.collection.setup import Graph, Subject, Survey, Task
from imatrix.collection.sites import Local, Site
from imatrix.collection.tally import Chunk, Tally
from imatrix.corpus.tokenizer import Tokenizer
from imatrix.engine.options import EngineOptions
from imatrix.errors import MismatchError, ModelError, OptionError
from imatrix.matrix import in_model_order

log = logging.getLogger(__name__)

_PROCESS = 75 << 20  # Python, NumPy and the engine's code.
_PER_TOKEN = 300  # Of the vocabulary.
_SMALL_SUMS = 100 << 20  # These go back after each chunk, so that no clock can change their bits.
_TRANSFER_RATE = 500e6  # Bytes of sums a second, from a worker into the total.


@dataclasses.dataclass
class Team:
    """One machine's workers."""

    cores: int
    memory: int
    workers: list[Caller]


class Crew:
    """Once made it can tokenize; after `load` it can run chunks.

    `recorded` holds the `settings` of an earlier part of the same run, which are then kept. A crew
    that needs memory in another way overrides `depth`, `divide`, `costs` and `batches`.
    """

    depth = 2  # Of `Pool.map`. The results that wait take memory, which `Needs` allows for.

    def __init__(
        self,
        subject: Subject,
        options: Options,
        recorded: Mapping[str, Any] | None = None,
    ) -> None:
        self.subject, self.options, self._recorded = subject, options, recorded or {}
        self.pool = Pool([])
        self._teams: list[Team] = []
        self._anew: tuple[Any, ...] = ()
        self._worthwhile = 0.0  # Chunks that take ten times as long as sending their sums back.
        self._site: Site = (
            Local(options.verbose) if options.ray is None else Cluster(subject, options)
        )
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        options = self.options
        # All start now, since that takes as long as what the first has to do meanwhile.
        for index, machine in enumerate(self._site.machines):
            cores = min(machine.cores, self._recorded.get("threads", machine.cores))
            cores = options.threads or cores
            count = options.workers or resources.wanted_workers(cores, options.chunks)
            workers = list(self._site.start(index, count))
            self.pool.workers += workers
            self._teams.append(Team(cores, options.max_memory or machine.memory, workers))
        engine = options.engine
        if engine.n_gpu_layers is None and self._recorded.get("offload"):
            engine = EngineOptions(**{**self._recorded["offload"], **engine.given()})
        self.setup = dataclasses.replace(self.subject.setup, engine=engine)
        self.survey: Survey = self.pool.call("survey", self.setup)
        if self.options.ppl and not self.survey.predicts:
            raise OptionError(
                f"{self.subject.paths[0]} does not predict the next token, so it has no "
                "perplexity; leave out --ppl."
            )
        self._anew = ("survey", self.setup)  # Until they load, only one has the vocabulary.
        self.tokenizer = Tokenizer(
            lambda text, special: self.pool.call("tokenize", text, special, anew=self._anew),
            **self.survey.vocabulary,
        )

    def load(self) -> None:
        survey, subject = self.survey, self.subject
        for note in survey.notes:
            log.info("%s", note)
        self.needs = self._needs()
        teams = [team for team in self._teams if set(team.workers) & set(self.pool.workers)]
        memory = min(team.memory for team in teams)
        divisions = [self.divide(team) for team in teams]
        # All machines go through the same windows, so the smallest sets their size.
        room = min((d.room for d in divisions if d.room is not None), default=None)
        streaming = room is not None
        # A repacked model is a private copy, so it suits one worker with memory to spare.
        alone = (self.options.workers or 1) == 1 and not streaming and not survey.offloading
        may_repack = alone and self.needs.resident(1) + subject.nbytes <= memory
        if self._recorded:
            ways, repack = self._recorded["matmul"], self._recorded["repack"]
        else:
            asked = self.options.matmul
            ways, repack = self.pool.call("choose_matmul", subject.samples(), asked, may_repack)
        if repack and not streaming:
            divisions = [Division((team.cores,)) for team in teams]
        self.division = Division(max((division.threads for division in divisions), key=len), room)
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
        loads = {
            worker: (self.setup, threads)
            for team, division in zip(teams, divisions, strict=True)
            for worker, threads in zip(team.workers, division.threads, strict=False)
        }
        graphs: list[Graph] = self.pool.each("load", loads)
        self.graph, self._anew = graphs[0], ()
        if any(graph.digest != self.graph.digest for graph in graphs):
            raise MismatchError(
                "The nodes run this model in different ways; give all the same build of "
                "llama-cpp-python and the same kind of GPU, or add --device none."
            )
        if not self.graph.owners:
            raise ModelError(
                f"{subject.paths[0]} multiplies by none of its weights, so it has no imatrix."
            )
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
            "threads": max(team.cores for team in self._teams),
            "offload": offload,
        }

    def _needs(self) -> Needs:
        subject, vocabulary = self.subject, self.tokenizer.size
        logits = 4 * subject.size * vocabulary if self.survey.has_logits else 0
        return Needs(
            weights=subject.nbytes,
            sums=sum(map(subject.sums_bytes, subject.tensors)),
            parent=_PROCESS,
            worker=_PROCESS + _PER_TOKEN * vocabulary + self.survey.buffers + logits,
            smallest_window=max(self._costs(1).values()),
        )

    def costs(self, workers: int) -> dict[str, int]:
        """The memory that each weight takes on a machine while its window runs."""
        return self._costs(min(workers, len(self.division.threads)))

    def _costs(self, workers: int) -> dict[str, int]:
        subject = self.subject
        return {
            name: tensor.nbytes + 3 * workers * subject.sums_bytes(name)
            for name, tensor in subject.tensors.items()
        }

    def divide(self, team: Team) -> Division:
        """One machine's workers and their threads, and a window's room if it must stream."""
        options, needs, memory = self.options, self.needs, team.memory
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
            return Division((max(1, team.cores // count),) * count)
        return resources.divide(team.cores, memory, needs, len(team.workers), bool(options.workers))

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
        source, given, workers = iter(chunks), 0, len(self.pool.workers)
        for first in source:
            # Tasks grow with the work done, so that no worker is left with a long one at the end.
            size = 1 + min(int(self._worthwhile * workers), given // (4 * workers))
            if end := limit(first.position):
                size = min(size, end - first.position)
            given += size
            yield [first, *itertools.islice(source, size - 1)]

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Tally, dict[int, bytes]]]:
        for tally, carried, seconds in self.pool.map("run", tasks, self.depth):
            nbytes = 2 * sum(entry.squares.nbytes for entry in tally.matrix.values())
            self._worthwhile = (nbytes > _SMALL_SUMS) * 10 * nbytes / _TRANSFER_RATE / seconds
            yield tally, carried

    def close(self) -> None:
        self.pool.close()
        self._site.close()
