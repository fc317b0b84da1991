"""The models of a release that are made together, here or on a node."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from imatrix.formats.model import ModelHeader
from imatrix.options.run import RunOptions
from imatrix.text.chunks import Corpus
from imatrix.workflows.batch import Request, quantize_all

#: The files of each request, by its output.
Made = dict[Path, list[Path]]


@dataclass(frozen=True)
class Batch:
    """Its paths are absolute."""

    requests: dict[Path, Request]
    """By their outputs."""
    imatrix: Path | None = None
    refined: bool = False
    quiet: bool = False

    def make(self, header: ModelHeader, options: RunOptions, corpus: Corpus | None) -> Made:
        results = quantize_all(
            header,
            list(self.requests.values()),
            replace(options, resume=True),
            imatrix=self.imatrix,
            corpus=corpus if self.refined else None,
            quiet=self.quiet,
        )
        return {path: result.outputs for path, result in zip(self.requests, results, strict=True)}

    def divided(self, seconds: Sequence[float], cores: Sequence[int]) -> list["Batch"]:
        """Shares that take about equally long, given each request's time and each machine's cores.

        The largest machine comes first. One that would only delay the end gets no share.
        """
        shares: list[dict[Path, Request]] = [{} for _ in cores]
        loads = [0.0] * len(cores)
        for cost, path in sorted(zip(seconds, self.requests, strict=True), reverse=True):
            ends = [(load + cost) / count for load, count in zip(loads, cores, strict=True)]
            first = ends.index(min(ends))
            loads[first] += cost
            shares[first][path] = self.requests[path]
        return [replace(self, requests=share) for share in shares if share]
