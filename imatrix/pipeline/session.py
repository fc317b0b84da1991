"""A model on its workers: the one way in which a stage runs it.

with Session(options, settings) as session:
    session.open(model)
    chunks = session.select(corpus)
    session.load()
    drive(session, checkpoint, stage, chunks)
"""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from imatrix import interrupts
from imatrix.engine.placed import Placement, Traits
from imatrix.errors import EngineError, MismatchError, ModelError, OptionError, TextError, doing
from imatrix.matrix import in_model_order
from imatrix.options.engine import EngineOptions
from imatrix.options.run import RunOptions
from imatrix.pipeline import memory
from imatrix.pipeline.messages import (
    Outcome,
    Purpose,
    Reader,
    Replay,
    Replayed,
    Setup,
    Survey,
    Task,
    Trial,
)
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.projector import Projector
from imatrix.pipeline.stats import Chunk, numbered
from imatrix.text.chunks import Corpus
from imatrix.text.tokenizer import Request, Tokenizer, Tokens
from imatrix.units import format_size
from imatrix.workers.group import Handle, WorkerGroup
from imatrix.workers.launchers import Launcher, Local
from imatrix.workers.machine import Machine, expects_gpu
from imatrix.workers.messages import Call
from imatrix.workers.resources import Needs, Share, wanted_workers

if TYPE_CHECKING:
    from imatrix.engine.model.speaker import Speaker
    from imatrix.pipeline.worker import Worker

log = logging.getLogger(__name__)

T = TypeVar("T")

_WORKER = "imatrix.pipeline.worker:Worker"
CPU_STEP = 1024  # More tokens at a time take more memory, and are no faster.
_REPLAYS_A_WORKER = 4  # Few, since a worker idles between them, yet all end at about one time.
_LANES = 2  # Chunks that are scored side by side: the fewer threads share one, the less they wait.


class Session:
    """`settings` are what was decided for the user, and are published: they hold no host's name.

    Those from an earlier part of the same run are kept, and `load` fills in the rest.
    """

    def __init__(
        self,
        options: RunOptions,
        settings: dict[str, Any] | None = None,
        launcher: Launcher | None = None,
    ) -> None:
        self.options = options
        self.settings = {} if settings is None else settings
        #: Each build of llama.cpp that has had a part in the run.
        self.builds: list[str] = list(self.settings.get("builds", ()))
        #: What the workers have read back from devices.
        self.device_bytes = 0
        self.group: WorkerGroup[Worker] = WorkerGroup([])
        self._machines: list[tuple[Machine, list[Handle[Worker]]]] = []
        self._said: set[str] = set()
        self._projector: Projector | None = None
        self._launcher = launcher or Local(options.launch)
        self._exits = contextlib.ExitStack()
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        """Signals are then taken only where a stage's state is whole."""
        self._exits.enter_context(interrupts.deferred())
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()
        self._exits.__exit__(*exception)

    def close(self) -> None:
        self.group.close()
        self._launcher.close()
        if self._projector:
            self._projector.close()

    def _start(self) -> None:
        """All start now, since that takes as long as what the first has to do meanwhile.

        A GPU needs only one, and each would open it, so there the others wait until they are due.
        """
        options = self.options
        alone = isinstance(self._launcher, Local) and expects_gpu(options)
        for index, found in enumerate(self._launcher.machines):
            cores = options.threads or min(found.cores, self.settings.get("threads", found.cores))
            machine = Machine(cores, options.max_memory or found.memory)
            self._machines.append((machine, []))
            self._grow(index, 1 if alone else self._wanted(machine))
        self.cores = max(machine.cores for machine, _ in self._machines)

    def _wanted(self, machine: Machine) -> int:
        return self.options.workers or wanted_workers(machine.cores, self.options.chunks)

    def _grow(self, index: int, count: int) -> None:
        _, workers = self._machines[index]
        if count > len(workers):
            more = self._launcher.start(_WORKER, index, count - len(workers))
            workers += more
            self.group.workers += more

    def open(self, model: ModelSpec, survey: Survey | None = None) -> None:
        """Reads no weights. With the `survey` of a model just like it, there is no `tokenizer`."""
        self.model = model
        self._loaded = False
        self._stage_bytes = 0
        engine = model.options.engine
        if engine.n_gpu_layers is None and self.settings.get("offload"):
            engine = EngineOptions(**self.settings["offload"] | engine.given())
        self.setup = dataclasses.replace(model.setup, engine=engine)
        # Before the survey, which asks how much of a GPU is free.
        self._projector = self._projector or Projector.of(model.paths[0], self.options)
        self.survey = survey or self._ask("opening", lambda worker: worker.survey(self.setup))
        self.tokenizer = Tokenizer.remote(self._tokenize_all, **self.survey.vocabulary)
        self.tokenizer.project = self._projector.project if self._projector else None

    def _tokenize_all(self, requests: Sequence[Request]) -> list[Tokens]:
        # Until they load, only the worker that surveyed has the vocabulary.
        prepare = None if self._loaded else lambda worker: worker.survey(self.setup)
        return self.group.call(lambda worker: worker.tokenize_all(requests), prepare)

    def traits(self) -> Traits:
        return self._ask("opening", lambda worker: worker.traits())

    def choose_matmul(self, way: str, may_repack: bool = False) -> tuple[dict[str, str], bool]:
        """Who multiplies by each kind of weight, and whether the engine repacks them instead."""
        samples = self.model.samples()
        return self._ask("timing", lambda worker: worker.choose_matmul(samples, way, may_repack))

    def select(self, corpus: Corpus) -> Iterator[Chunk]:
        """Reads the first at once, so that a text that is too short is refused before loading."""
        numbers = self.options.chunk_numbers()
        text = corpus.chunks(self.tokenizer, self.model.size, framed=self.survey.encoder)
        taken = itertools.islice(enumerate(text), numbers.start, numbers.stop, numbers.step)
        chunks = (chunk._replace(media=corpus.media) for chunk in numbered(taken))
        if (first := next(chunks, None)) is None:
            sharded = numbers.step > 1
            culprit = "--shard and --from-chunk leave" if sharded else "--from-chunk leaves"
            raise TextError(
                f"{culprit} none of the {corpus.estimate_chunks()} chunks of "
                f"{', '.join(corpus.names)}; lower that, or give more text."
            )

        def then_losses() -> Iterator[Chunk]:
            yield first
            yield from chunks
            corpus.tell_losses()

        return then_losses()

    def load(self, stage_bytes: int = 0) -> None:
        """To sum. `stage_bytes` is the memory that the stage takes beside the workers."""
        self._stage_bytes = stage_bytes
        shares = self._place()
        if "matmul" in self.settings:
            self._load(shares, self.settings["matmul"], self.settings["repack"])
        else:
            # A repacked model is a private copy, so it suits one worker with memory to spare.
            alone = (self.options.workers or 1) == 1 and not self.setup.offloading
            may_repack = alone and not self.setup.streaming and self._has_room_to_repack()
            self._load(shares, *self.choose_matmul(self.options.matmul, may_repack))
        self._record_settings()
        if self.setup.sent is not None:
            return
        if not self.graph.owners:
            raise ModelError(
                f"{self.model.paths[0]} multiplies by none of its weights, so it has no imatrix."
            )
        self.neutral = in_model_order(self.model.quantizable - self.graph.owners.keys())
        if self.neutral:
            some = ", ".join(self.neutral[:3]) + (", ..." if len(self.neutral) > 3 else "")
            has_nextn = "nextn." in " ".join(self.neutral) and not self.model.nextn_layers
            log.info(
                "The model never multiplies by %d of its weights (%s); they get neutral entries.%s",
                len(self.neutral),
                some,
                " --nextn runs the NextN layer." if has_nextn else "",
            )

    def load_to_score(self, reader: Reader, backends: Mapping[str, str], chunks: int) -> None:
        """Without `backends`, the engine multiplies as it will wherever the model is used."""
        shares = self._place()
        lanes = min(self.model.options.workers or min(_LANES, self.cores), chunks)
        # A GPU has room for one context, and NUMA pins every context's threads to the same cores.
        if self.setup.offloading or self.setup.engine.numa:
            lanes = 1
        while lanes > 1 and self.needs().resident(lanes) > self._memory:
            lanes -= 1
        self.setup = dataclasses.replace(self.setup, reader=reader, lanes=lanes)
        within_limit = not self.options.max_memory or self._has_room_to_repack(lanes)
        self._load(shares, backends, not backends and within_limit)

    def _has_room_to_repack(self, contexts: int = 1) -> bool:
        needs = self.needs()
        return needs.resident(contexts) + needs.weights <= self._memory

    def _place(self) -> list[Share]:
        """Decides on devices and on streaming. Gives what each machine has room for."""
        options = self.options
        needs = self.needs()
        alive = set(self.group.workers)
        self._machines = [each for each in self._machines if alive.intersection(each[1])]
        self._memory = min(machine.memory for machine, _ in self._machines)
        most = min(self._wanted(machine) for machine, _ in self._machines)
        placed = memory.settle(self.model, self.survey.placement, needs, self._memory, most)
        self._placed = placed
        self._tell(placed.notes, logging.INFO)
        if options.sums == "device" and not placed.offloading:
            raise OptionError("--sums device needs a GPU, and this run has none; leave it out.")
        shares = [
            memory.share(machine, needs, placed, options, self._wanted(machine))
            for machine, _ in self._machines
        ]
        # All machines go through the same windows, so the smallest sets their size.
        self._room = min((each.room for each in shares if each.room is not None), default=None)
        self.setup = dataclasses.replace(
            self.setup,
            engine=self._with_batches(placed),
            offloading=placed.offloading,
            streaming=self._room is not None,
            on_host=memory.kept_on_host(self.model) if placed.window_room is not None else (),
        )
        return shares

    def _with_batches(self, placed: Placement) -> EngineOptions:
        engine = placed.options
        asked = self.options.engine
        if self._room is not None:
            if asked.batch_size or asked.ubatch_size:
                self._tell(["-b and -ub have no effect, since a streamed chunk is computed whole."])
            return dataclasses.replace(engine, batch_size=None, ubatch_size=None)
        is_free = not (placed.offloading or engine.ubatch_size or self.model.nextn_layers)
        if is_free and self.model.size > CPU_STEP and self.setup.purpose is Purpose.SUM:
            return dataclasses.replace(engine, ubatch_size=CPU_STEP)
        return engine

    def _load(self, shares: Sequence[Share], backends: Mapping[str, str], repack: bool) -> None:
        repack = repack and not self.setup.streaming
        if repack:
            shares = [Share(1, machine.cores) for machine, _ in self._machines]
        self._most_workers = max(share.workers for share in shares)
        self.setup = dataclasses.replace(self.setup, backends=backends, repack=repack)
        for index, share in enumerate(shares):
            self._grow(index, share.workers)
        jobs = {
            worker: (self._setup_of(number), share.threads)
            for (_, workers), share in zip(self._machines, shares, strict=True)
            for number, worker in enumerate(workers[: share.workers])
        }
        with doing(f"loading {self.model.paths[0]}"):
            graphs = self.group.each(lambda worker, job: worker.load(*job), jobs)
        self.graph = graphs[0]
        self._loaded = True
        if any(graph.digest != self.graph.digest for graph in graphs):
            raise MismatchError(
                "The nodes run this model in different ways; give all the same build of "
                "llama.cpp and the same kind of GPU, or add --device none."
            )
        now = sorted({graph.build for graph in graphs})
        if self.builds and self.builds[0] not in now:
            began = self.builds[0]
            log.info(
                "This run began on another build of llama.cpp (%s), and is now on %s.",
                began,
                now[0],
            )
        self.builds += [build for build in now if build not in self.builds]

    def _setup_of(self, number: int) -> Setup:
        """Where windows go to several cards, each of a machine's workers has one of them."""
        if self._placed.window_room is None:
            return self.setup
        engine = dataclasses.replace(self.setup.engine, device=(self.setup.engine.device[number],))
        return dataclasses.replace(self.setup, engine=engine)

    def _record_settings(self) -> None:
        kept = ["n_gpu_layers", "tensor_split"]
        if self.setup.offloading:
            kept += ["n_cpu_moe", "ubatch_size"]
        # Windows on a device are cut to the room that it has at the time.
        placed = self.setup.engine.given() if self._placed.window_room is None else {}
        self.settings["matmul"] = dict(self.setup.backends)
        self.settings["repack"] = self.setup.repack
        if self.setup.purpose is Purpose.SUM:  # The bytes of the others do not depend on them.
            self.settings["threads"] = self.cores
        self.settings["offload"] = {key: placed[key] for key in kept if key in placed}
        self.settings["builds"] = self.builds

    def needs(self, carried: int | None = None) -> Needs:
        projector = self._projector.header.nbytes if self._projector else 0
        return memory.needs(self.model, self.survey, self._stage_bytes + projector, carried)

    def allow_for(self, carried: int) -> None:
        """Lets workers go if a chunk proves to carry so many bytes that they no longer fit."""
        needs = self.needs(carried)
        counts = range(1, len(self.group.workers) + 1)
        count = max((n for n in counts if needs.streamed(n) <= self._memory), default=1)
        self.group.shrink(count)
        if needs.streamed(count) > 1.05 * self._memory:
            log.warning("This run may take up to %s of memory.", format_size(needs.streamed(count)))

    def spare_memory(self) -> int:
        """Half of what a streamed run leaves, since others may want the rest."""
        return max(0, self._memory - self.needs().streamed(len(self.group.workers))) // 2

    def windows(self, start: int = 0) -> list[tuple[range, int]]:
        """Each window of the graph from `start` on, with the bytes that a chunk carries out."""
        room = self._room
        assert room is not None
        workers = min(len(self.group.workers), self._most_workers)
        if self.setup.purpose is Purpose.REPLAY:  # Its windows follow from the model alone.
            workers = 1
        costs = memory.costs(self.model, set(self.graph.owners.values()), workers)
        return self.group.call(lambda worker: worker.windows(costs, room, start))

    def run(self, tasks: Iterable[Task]) -> Iterator[Outcome]:
        """In the tasks' order. `Needs` allows for the results that wait behind a slow task."""
        with doing(f"running {self.model.paths[0]}"):
            for outcome in self.group.map(lambda worker, task: worker.run(task), tasks):
                self.device_bytes += outcome.device_bytes
                self._tell(outcome.notes)
                yield outcome

    def replay(
        self, chunks: Sequence[Chunk], window: range, trials: Sequence[Trial]
    ) -> Iterator[Replayed]:
        """In the chunks' order. The files that the trials write must exist."""
        step = self.graph.task_chunks or 1
        if not trials[0].summed:  # Otherwise the tasks decide the order in which sums are added.
            step = -(-len(chunks) // (_REPLAYS_A_WORKER * len(self.group.workers)))
        replays = (
            Replay(chunks[first : first + step], first, len(chunks), window, trials)
            for first in range(0, len(chunks), step)
        )
        with doing(f"running {self.model.paths[0]}"):
            yield from self.group.map(lambda worker, replay: worker.replay(replay), replays)

    def correlating_device(self) -> str | None:
        """The name of the device that sums and factors correlations, unless the host does."""
        on_device = self.setup.offloading and self.options.sums != "host"
        return self.setup.engine.device[0] if on_device else None

    def heed_device(self, failure: str | None) -> None:
        """Takes the reason why the host has taken over from that device, if it has."""
        if not failure:
            return
        if self.options.sums == "device":
            raise EngineError(f"--sums device cannot work: {failure}; leave it out.")
        self._tell([f"Summing correlations on the host, which is slower, since {failure}."])

    def speak(self, request: Callable[["Speaker"], T]) -> T:
        """With a model that is loaded whole. It scores no more chunks until it is loaded again."""
        call = Call.of(request)
        result: T = self._ask("running", lambda worker: worker.speak(call))
        return result

    def _ask(self, verb: str, request: Callable[["Worker"], T]) -> T:
        with doing(f"{verb} {self.model.paths[0]}"):
            return self.group.call(request)

    def _tell(self, notes: Iterable[str], level: int = logging.WARNING) -> None:
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                log.log(level, "%s", note)
