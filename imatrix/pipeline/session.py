"""A model on its workers."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from imatrix.errors import MismatchError, ModelError, OptionError, doing
from imatrix.matrix import in_model_order
from imatrix.options.engine import EngineOptions
from imatrix.options.run import RunOptions
from imatrix.pipeline import memory
from imatrix.pipeline.accumulators import Accumulator, Squares
from imatrix.pipeline.messages import Effect, Outcome, Replay, Task, Trial
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.stats import Chunk
from imatrix.text.tokenizer import Tokenizer
from imatrix.text.windows import Tokens
from imatrix.units import format_size
from imatrix.workers.cluster import Cluster
from imatrix.workers.group import Handle, WorkerGroup
from imatrix.workers.launchers import Launcher, Local
from imatrix.workers.machine import Machine
from imatrix.workers.resources import Needs, Plan, wanted_workers

if TYPE_CHECKING:
    from imatrix.pipeline.worker import Worker

log = logging.getLogger(__name__)

CPU_STEP = 1024  # More tokens at a time take more memory, and are no faster.


class ModelRunner:
    """Starts a model's workers. It can then tokenize, and after `load` run chunks.

    `recorded` holds the `settings` of an earlier part of the same run, which are then kept.
    `consumer_bytes` is for a consumer that replays, and gives its memory with so many cores. The
    model then goes through in windows that follow from it alone, and not from the machine.
    """

    def __init__(
        self,
        model: ModelSpec,
        options: RunOptions,
        recorded: Mapping[str, Any] | None = None,
        accumulator: type[Accumulator] = Squares,
        consumer_bytes: Callable[[int], int] | None = None,
    ) -> None:
        model.advise()
        self.model, self.options, self.accumulator = model, options, accumulator
        self._recorded, self._consumer_bytes = recorded or {}, consumer_bytes
        self.group: WorkerGroup[Worker] = WorkerGroup([])
        self._machines: list[tuple[Machine, list[Handle[Worker]]]] = []
        self._loaded = False
        self._said: set[str] = set()
        #: What the workers have read back from devices.
        self.device_bytes = 0
        #: Each build of llama.cpp that has had a part in the run.
        self.builds: list[str] = list(self._recorded.get("builds", ()))
        self._launcher: Launcher = (
            Local(options.launch) if options.ray is None else Cluster(model.headers, options)
        )
        try:
            self._start()
            self._survey()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        """All start now, since that takes as long as what the first has to do meanwhile."""
        options = self.options
        for index, found in enumerate(self._launcher.machines):
            cores = options.threads or min(found.cores, self._recorded.get("threads", found.cores))
            count = options.workers or wanted_workers(cores, options.chunks)
            workers = list(self._launcher.start("imatrix.pipeline.worker:Worker", index, count))
            self.group.workers += workers
            self._machines.append((Machine(cores, options.max_memory or found.memory), workers))
        self.cores = max(machine.cores for machine, _ in self._machines)

    def _survey(self) -> None:
        engine, path = self.options.engine, self.model.paths[0]
        if engine.n_gpu_layers is None and self._recorded.get("offload"):
            engine = EngineOptions(**{**self._recorded["offload"], **engine.given()})
        self.setup = dataclasses.replace(
            self.model.setup,
            engine=engine,
            accumulator=self.accumulator,
            replays=bool(self._consumer_bytes),
        )
        with doing(f"opening {path}"):
            self.survey = self.group.call(lambda worker: worker.survey(self.setup))
        if self.options.ppl and not self.survey.predicts:
            remedy = "so it has no perplexity; leave out --ppl"
            if self._consumer_bytes:  # Of those that replay, only measuring needs predictions.
                remedy = "which is what a plan is measured by; quantize it with --type"
            raise OptionError(f"{path} does not predict the next token, {remedy}.")
        self.tokenizer = Tokenizer(self._tokenize, **self.survey.vocabulary)

    def _tokenize(self, text: str, parse_special: bool) -> Tokens:
        # Until they load, only the worker that surveyed has the vocabulary.
        prepare = None if self._loaded else lambda worker: worker.survey(self.setup)
        return self.group.call(lambda worker: worker.tokenize(text, parse_special), prepare)

    def load(self) -> None:
        with doing(f"loading {self.model.paths[0]}"):
            threads = self._settle()
            graphs = self.group.each(lambda worker, count: worker.load(self.setup, count), threads)
        self.graph, self._loaded = graphs[0], True
        if any(graph.digest != self.graph.digest for graph in graphs):
            raise MismatchError(
                "The nodes run this model in different ways; give all the same build of "
                "llama.cpp and the same kind of GPU, or add --device none."
            )
        now = sorted({graph.build for graph in graphs})
        if self.builds and self.builds[0] not in now:
            log.info(
                "This run began on another build of llama.cpp (%s), and is now on %s.",
                *(self.builds[0], now[0]),
            )
        self.builds += [build for build in now if build not in self.builds]
        if not self.graph.owners:
            raise ModelError(
                f"{self.model.paths[0]} multiplies by none of its weights, so it has no imatrix."
            )
        self.neutral = in_model_order(self.model.quantizable - self.graph.owners.keys())
        if self.neutral:
            some = ", ".join(self.neutral[:3]) + (", ..." if self.neutral[3:] else "")
            hint = " --nextn runs the NextN layer." if "nextn." in " ".join(self.neutral) else ""
            log.info(
                "The model never multiplies by %d of its weights (%s); they get neutral entries.%s",
                *(len(self.neutral), some, "" if self.model.nextn_layers else hint),
            )

    def _settle(self) -> dict[Handle["Worker"], int]:
        """Decides on streaming and on who multiplies. Gives the workers to keep, with threads."""
        options, needs = self.options, self.needs()
        alive = [each for each in self._machines if set(each[1]) & set(self.group.workers)]
        self._memory = min(machine.memory for machine, _ in alive)
        placed = self._placed = memory.settle(self.survey.placement, needs, self._memory)
        for note in placed.notes:
            log.info("%s", note)
        if options.sums == "device" and not placed.offloading:
            raise OptionError("--sums device needs a GPU, and this run has none; leave it out.")
        plans = [memory.plan(machine, needs, placed, options, len(on)) for machine, on in alive]
        # All machines go through the same windows, so the smallest sets their size.
        self._room = min((plan.room for plan in plans if plan.room is not None), default=None)
        streaming = self._room is not None

        if "matmul" in self._recorded:
            backends, repack = self._recorded["matmul"], self._recorded["repack"]
        else:
            # A repacked model is a private copy, so it suits one worker with memory to spare.
            alone = (options.workers or 1) == 1 and not streaming and not placed.offloading
            may_repack = alone and needs.resident(1) + needs.weights <= self._memory
            backends, repack = self.group.call(
                lambda w: w.choose_matmul(self.model.samples(), options.matmul, may_repack)
            )
        if repack := repack and not streaming:
            plans = [Plan(1, machine.cores) for machine, _ in alive]
        self._most_workers = max(plan.workers for plan in plans)

        engine = placed.options
        if streaming:
            if options.engine.batch_size or options.engine.ubatch_size:
                log.warning("-b and -ub have no effect, since a streamed chunk is computed whole.")
            engine = dataclasses.replace(engine, batch_size=None, ubatch_size=None)
        elif self.model.size > CPU_STEP and not (
            placed.offloading or engine.ubatch_size or self.model.nextn_layers
        ):
            engine = dataclasses.replace(engine, ubatch_size=CPU_STEP)
        self.setup = dataclasses.replace(
            self.setup,
            engine=engine,
            offloading=placed.offloading,
            streaming=streaming,
            backends=backends,
            repack=repack,
        )
        return {
            worker: plan.threads
            for (_, workers), plan in zip(alive, plans, strict=True)
            for worker in workers[: plan.workers]
        }

    @property
    def settings(self) -> dict[str, Any]:
        """What was decided for the user. It is published with the result: no host's name."""
        # Windows on a device are cut to the room that it has at the time.
        placed = self.setup.engine.given() if self._placed.window_room is None else {}
        kept = [
            "n_gpu_layers",
            "tensor_split",
            *["n_cpu_moe", "ubatch_size"] * self._placed.offloading,
        ]
        offload = {key: placed[key] for key in kept if key in placed}
        return {
            "matmul": dict(self.setup.backends),
            "repack": self.setup.repack,
            "threads": self.cores,
            "offload": offload,
            "builds": self.builds,
        }

    def needs(self, carried: int | None = None) -> Needs:
        consumer = self._consumer_bytes(self.cores) if self._consumer_bytes else None
        return memory.needs(self.model, self.survey, self.accumulator, consumer, carried)

    def allow_for(self, carried: int) -> None:
        """Lets workers go if a chunk proves to carry so many bytes that they no longer fit."""
        needs, counts = self.needs(carried), range(1, len(self.group.workers) + 1)
        count = max((n for n in counts if needs.streamed(n) <= self._memory), default=1)
        self.group.shrink(count)
        if needs.streamed(count) > 1.05 * self._memory:
            log.warning("This run may take up to %s of memory.", format_size(needs.streamed(count)))

    def windows(self, start: int = 0) -> list[tuple[range, int]]:
        """Each window of the graph from `start` on, with the bytes that a chunk carries out."""
        if (room := self._room) is None:
            return [(range(start, self.graph.nodes), 0)]
        workers = 1 if self.setup.replays else min(len(self.group.workers), self._most_workers)
        costs = memory.costs(self.model, self.accumulator, set(self.graph.owners.values()), workers)
        return self.group.call(lambda worker: worker.windows(costs, room, start))

    def run(self, tasks: Iterable[Task]) -> Iterator[Outcome]:
        """In the tasks' order. `Needs` allows for the results that wait behind a slow task."""
        with doing(f"running {self.model.paths[0]}"):
            for outcome in self.group.map(lambda worker, task: worker.run(task), tasks):
                self.device_bytes += outcome.device_bytes
                for note in (note for note in outcome.notes if note not in self._said):
                    self._said.add(note)
                    log.warning("%s", note)
                yield outcome

    def replay(
        self, chunks: Sequence[Chunk], window: range, trials: Sequence[Trial]
    ) -> list[list[Effect]]:
        """For each chunk, each trial's effect. The files that the trials write must exist."""
        replays = (Replay(chunk, n, len(chunks), window, trials) for n, chunk in enumerate(chunks))
        with doing(f"running {self.model.paths[0]}"):
            return list(self.group.map(lambda worker, replay: worker.replay(replay), replays))

    def close(self) -> None:
        self.group.close()
        self._launcher.close()
