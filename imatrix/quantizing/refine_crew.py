"""Workers that sum correlations, in windows that the model alone decides.

The sums are float32, so their last bits depend on how windows and tasks are cut, and the output's
bytes on those bits. The machine therefore decides how many workers there are, and nothing else.
"""

import dataclasses
import itertools
import logging
import math
import statistics
from collections.abc import Callable, Iterable, Iterator

from imatrix.collection import resources
from imatrix.collection.crew import Crew, Team
from imatrix.collection.options import Options, format_size
from imatrix.collection.resources import Division
from imatrix.collection.setup import Subject
from imatrix.collection.tally import Chunk
from imatrix.errors import OptionError
from imatrix.formats.model import EMBEDDINGS
from imatrix.quantizing.refine_jobs import slab_rows

log = logging.getLogger(__name__)

# Each window costs a walk over the whole graph, so a small model is not cut finer than this.
SMALL_WINDOW = 128 << 20
FEWEST_WINDOWS = 8
TASK_CHUNKS = 8  # Enough that sending the sums back is a small part of a task.


def copies(workers: int) -> int:
    """Of a window's correlations: two for each worker while its task is sent, and the total.

    Encoding takes three: the total, the encoder's, and their factors.
    """
    return 2 * workers + 1


class RefiningCrew(Crew):
    depth = 1

    def __init__(self, subject: Subject, options: Options) -> None:
        subject.setup = dataclasses.replace(subject.setup, correlate=True)
        super().__init__(subject, options)

    def batches(
        self, chunks: Iterable[Chunk], limit: Callable[[int], int | None] = lambda position: None
    ) -> Iterator[list[Chunk]]:
        source = iter(chunks)
        return ([first, *itertools.islice(source, TASK_CHUNKS - 1)] for first in source)

    def costs(self, workers: int) -> dict[str, int]:
        """With one worker, however many there are."""
        owners = self.graph.owners
        return {name: self._cost(name, owners.get(name) == name) for name in self.subject.tensors}

    def _cost(self, name: str, summed: bool) -> int:
        tensor = self.subject.tensors[name]
        return tensor.nbytes + summed * copies(1) * 4 * tensor.matrices * tensor.shape[0] ** 2

    def divide(self, team: Team) -> Division:
        subject, needs, options = self.subject, self.needs, self.options
        lookups = set(EMBEDDINGS) - set(subject.header.head_names)
        matrices = {name for name, t in subject.tensors.items() if t.shape[1] > 1} - lookups
        costs = [self._cost(name, name in matrices) for name in subject.tensors]
        # Half as much again as the dearest weight is a whole layer in most models.
        room = max(max(costs) * 3 // 2, min(SMALL_WINDOW, sum(costs) // FEWEST_WINDOWS))

        widths = [subject.tensors[name].shape[0] for name in matrices]
        slabs = 16 * team.cores * max(width * slab_rows(width) for width in widths)
        self._memory, self._fixed = team.memory, 2 * needs.parent + slabs
        carried = 4 * subject.size * statistics.median_low(widths)  # Between two layers.

        tasks = math.ceil((options.chunks or 1 << 31) / TASK_CHUNKS)
        fewer = range(min(len(team.workers), tasks), 0, -1)
        counts = [resources.wanted_workers(team.cores, count) for count in fewer]
        for count in [options.workers] if options.workers else counts:
            if (needed := self._needed(count, room, carried)) <= team.memory:
                return Division((max(1, team.cores // count),) * count, room)
        crowd = f" with {count} workers" if count > 1 else ""
        raise OptionError(
            f"This model cannot be refined in {format_size(team.memory)} of memory{crowd}, even "
            f"layer by layer; the smallest --max-memory that works is {format_size(needed)}."
        )

    def allow_for(self, carried: int) -> None:
        """Lets workers go if a chunk proves to carry so many bytes that they no longer fit."""
        room, count = self.division.room or 0, len(self.pool.workers)
        while count > 1 and self._needed(count, room, carried) > self._memory:
            count -= 1
        self.pool.shrink(count)
        if (needed := self._needed(count, room, carried)) > 1.05 * self._memory:
            log.warning("Refining this model may take up to %s of memory.", format_size(needed))

    def _needed(self, workers: int, room: int, carried: int) -> int:
        # A task's carry is held on its way in and out, at both ends, and once more to be sent.
        worker = self.needs.worker + 5 * TASK_CHUNKS * carried
        return self._fixed + workers * worker + room * copies(workers) // copies(1)
