"""What refining needs of the disk: all chunks go through a window before any goes on."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from imatrix.errors import OutputError
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import Chunk
from imatrix.stages.refine.output import GrowingModel
from imatrix.store.outputs import free_bytes
from imatrix.units import byte_size


class Room:
    """It counts on no memory, so that a run can go on where there is less."""

    def __init__(self, session: Session, models: Sequence[GrowingModel]) -> None:
        self._models = list(models)
        windows, sizes = zip(*session.windows(), strict=True)
        session.allow_for(max(sizes))
        sites = session.graph.sites
        watched = (sum(site.inputs for site in sites if site.node in window) for window in windows)
        uses = collections.Counter(site.weight for site in sites)
        waiting = sum(site.inputs for site in sites if uses[site.weight] > 1)
        ends = 3 * max(sizes)  # At both ends of a window, and in the last checkpoint.
        #: For each chunk: the original model's bytes, and each quantized one's.
        self._shared = ends + max(sizes) + 2 * max(watched) + waiting  # It is a window ahead.
        self._each = ends + max(site.inputs + site.lacking + 2 * site.carried for site in sites)

    def chunks(self, text: Iterator[Chunk]) -> list[Chunk]:
        """All of them, if there is room to refine the models one at a time."""
        if any(model.checkpoint.saved for model in self._models):
            return list(text)
        each = self._shared + self._each
        outputs = sum(model.target.nbytes for model in self._models)
        free = free_bytes(self._models[0].checkpoint.folder)
        most = max(0, free - outputs) // each
        chunks = list(itertools.islice(text, most + 1))
        if len(chunks) > most:
            remedy = f"add --chunks {most}" if most else "choose another output"
            more = f", with {len(self._models) - 1} more," if len(self._models) > 1 else ""
            raise OutputError(
                f"{self._models[0].target.paths[0]}{more} needs {byte_size(outputs)} and, while it "
                f"is refined, {byte_size(each)} for each chunk; its disk has {byte_size(free)} "
                f"free, so make room or {remedy}."
            )
        return chunks

    def models(self, models: Sequence[GrowingModel], chunks: int) -> int:
        """How many of the first fit side by side."""
        left = free_bytes(models[0].checkpoint.folder) - chunks * self._shared
        needs = itertools.accumulate(model.target.nbytes + chunks * self._each for model in models)
        return max(1, sum(need <= left for need in needs))
