"""Writes a model's tensors into any number of targets, encoding each once for each of its types."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Self

import numpy as np

from imatrix.encode.jobs import Conversion, Floats, Job, Written
from imatrix.encode.pruned_layers import prune
from imatrix.encode.targets import Target, padded_size
from imatrix.engine.choice import Choice
from imatrix.errors import doing
from imatrix.formats.model import ModelHeader
from imatrix.matrix import Entry
from imatrix.options.run import Launch
from imatrix.workers.process import Remote, first_done

if TYPE_CHECKING:
    from imatrix.encode.encoder import Encoder

_PATH_KEYS = "quantize.imatrix.file", "quantize.imatrix.dataset"
_PATH_BYTES = 127  # llama-quantize keeps no more of a path.


class Writer:
    """Every tensor has its place from the start, so they can be written in any order."""

    def __init__(
        self, model: ModelHeader, threads: int, launch: Launch, advance: Callable[[int], None]
    ) -> None:
        """`advance` hears of the source's bytes as they are encoded."""
        self._model = model
        self._threads = threads
        self._encoder: Remote[Encoder] = Remote(
            "imatrix.encode.encoder:Encoder", launch, on_report=advance
        )
        self._conversions: dict[str, dict[int, Conversion]] = {}

    def lay_out(self, targets: Iterable[Target]) -> None:
        """Gives files that are new their headers and their full size. Others are gone on with."""
        tensors = self._model.tensors
        self._conversions = {}
        for target in targets:
            parts = target.parts(self._model)
            headers = self._headers(target, parts)
            for path, part, header in zip(target.paths, parts, headers, strict=True):
                sizes = list(map(padded_size, part))
                with path.open("ab") as file:
                    if not file.tell():
                        file.write(header)
                        file.truncate(len(header) + sum(sizes))
                offset = path.stat().st_size - sum(sizes)  # An older release's header may differ.
                for choice, size in zip(part, sizes, strict=True):
                    kinds = self._conversions.setdefault(choice.name, {})
                    new = Conversion(tensors[choice.name], choice.number, [])
                    kinds.setdefault(choice.number, new).places.append((path, offset))
                    offset += size

    def job(self, names: Iterable[str], importances: Mapping[str, Floats]) -> Job:
        """For tensors in all of their types."""
        conversions = [
            conversion._replace(importances=importances.get(name))
            for name in names
            for conversion in self._conversions[name].values()
        ]
        return Job(conversions)

    def write(self, jobs: Sequence[Job]) -> Written:
        return self.finish(self.start(jobs))

    def start(self, jobs: Sequence[Job]) -> Future[Written]:
        """They are done after those that were started before."""
        return self._encoder.submit(lambda encoder: encoder.encode(jobs, self._threads))

    def finish(self, started: Future[Written]) -> Written:
        with doing(f"quantizing {self._model.paths[0]}"):
            return first_done([started]).result()

    def device_failure(self) -> str | None:
        return self._encoder.call(lambda encoder: encoder.device_failure())

    def _headers(self, target: Target, parts: Sequence[Sequence[Choice]]) -> list[bytes]:
        source = self._model.paths[0]
        tensors = self._model.tensors
        pruning = prune(self._model, target.pruned)
        changes = _without_folders(self._model), target.overrides, target.keys, pruning.keys
        first = [pair for keys in changes for pair in keys.items()]
        listings = [
            (
                [*(() if index else first), *target.split_keys(index)],
                [(pruning.names[c.name], c.number, tensors[c.name].shape) for c in part],
            )
            for index, part in enumerate(parts)
        ]
        with doing(f"reading the header of {source}"):
            return self._encoder.call(lambda it: it.headers(source, target.file_type, listings))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._encoder.close()


def _without_folders(model: ModelHeader) -> dict[str, bytes]:
    """Older releases of llama-quantize record whole paths, and the source may be their work."""
    names = {}
    for key, path in model.metadata.items():
        if not key.startswith(_PATH_KEYS) or not isinstance(path, str):
            continue
        if (name := PureWindowsPath(path).name) != path:  # Windows' rules know both separators.
            is_cut = len(path.encode()) >= _PATH_BYTES  # Then it may end in a folder.
            names[key] = b"" if is_cut else name.encode()
    return names


def importances_of(entry: Entry, columns: int) -> Floats:
    """A row for each matrix, rounded as when llama-quantize reads them from a saved file."""
    seen = entry.counts > 0
    values = entry.importance.astype(np.float32)
    squares = entry.squares[seen]
    counts = entry.counts[seen, None]
    values[seen] = squares.astype(np.float32) / counts.astype(np.float32)
    return values.reshape(-1, columns)
