"""Gives whole models to the nodes of a Ray cluster, which write them into the release's folder.

Each file has one writer, since several are unsafe on NFS. Its checkpoint lies in that folder too,
so another node goes on from where a lost one stopped. Only the caller changes the release's state.
"""

import contextlib
import logging
import logging.handlers
import os
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from imatrix.builds import without_digest
from imatrix.errors import ImatrixError, OutputError
from imatrix.formats.model import read_model
from imatrix.options.run import RunOptions
from imatrix.progress import Progress
from imatrix.store import digests
from imatrix.store.outputs import beside, locking
from imatrix.store.workdir import WorkDir
from imatrix.text.chunks import Corpus
from imatrix.workers.cluster import Cluster
from imatrix.workers.group import Handle, WorkerGroup
from imatrix.workers.process import Remote
from imatrix.workflows.release.batches import Batch, Made
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.steps import Steps

if TYPE_CHECKING:
    from imatrix.engine.inspector import Inspector

log = logging.getLogger(__name__)

# Seconds for a lost node to let go of its files. Ray stops it within 60, and NFS's locks last 90.
_LETTING_GO = 180


class _Setting(NamedTuple):
    """What a node must have in order to make the same files as the caller."""

    model: Path
    options: RunOptions
    build: str
    mark: Path  # A file that only those see who share the release's folder.
    current_folder: Path
    text: bytes  # The calibration text's files and texts, pickled. Empty if nothing is refined.
    text_digest: str


class Nodes:
    """Those that can make files. There may be none."""

    def __init__(self, order: Order, steps: Steps, work: WorkDir) -> None:
        self._progress = order.run.progress
        self._said: set[str] = set()
        self._group: WorkerGroup[Node] = WorkerGroup([])
        self._cluster = Cluster([steps.header], order.collecting)
        try:
            self._enlist(order, steps, work)
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._group.workers)

    def make(self, batch: Batch, seconds: Sequence[float]) -> Iterator[Made]:
        """Gives each node's files as soon as they are done. Each request takes about `seconds`."""
        shares = batch.divided(seconds, [self._cores[node] for node in self._group.workers])
        title = "Refining on Ray" if batch.refined else "Quantizing on Ray"
        with Progress(self._progress, title, len(batch.requests), unit="file") as bar:
            results = self._group.unordered(
                lambda node, share: node.make(share), shares, waiting=lambda: bar.advance(0)
            )
            try:
                for made, notes in results:
                    for level, note in notes:
                        self._tell(level, note)
                    yield made
                    bar.advance(len(made))
            except BaseException:
                self.close()  # No node may go on writing files that nobody waits for.
                raise

    def close(self) -> None:
        self._group.close()
        self._cluster.close()

    def _enlist(self, order: Order, steps: Steps, work: WorkDir) -> None:
        text = b""
        text_digest = ""
        if order.refines:
            text_digest = _digest(order.corpus)
            try:
                text = pickle.dumps((order.options.files, order.texts))
            except Exception:  # The texts are the user's own object.
                log.warning("The files are made here, since `texts` cannot be sent to Ray's nodes.")
                return
        setting = _Setting(
            model=steps.header.paths[0].absolute(),
            options=replace(order.run, progress=False),
            build=without_digest(steps.build),
            mark=work.new_file("part").absolute(),
            current_folder=Path.cwd(),
            text=text,
            text_digest=text_digest,
        )
        self._cores: dict[Handle[Node], int] = {}
        for index, machine in enumerate(self._cluster.machines):
            [started] = self._cluster.start(f"{__name__}:Node", index, 1)
            self._cores[started] = order.run.threads or machine.cores
        self._group.workers = sorted(self._cores, key=self._cores.__getitem__, reverse=True)
        obstacles = self._group.each(lambda node, cores: node.join(setting, cores), self._cores)
        for node, obstacle in zip(list(self._group.workers), obstacles, strict=True):
            if obstacle:
                log.warning("Ray's %s makes no files, since %s.", node, obstacle)
                self._group.dismiss(node)

    def _tell(self, level: int, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            log.log(level, "%s", note)


class Node:
    """In a worker on one of them."""

    def join(self, setting: _Setting, cores: int) -> str | None:
        """Gives the reason why this node cannot make the files, if there is one."""
        folder = setting.mark.parent
        if not (os.access(setting.mark, os.F_OK) and os.access(folder, os.W_OK)):
            return f"it cannot write to {folder.parent}; share that folder under the same path"
        self._options = replace(setting.options, threads=cores)
        engine: Remote[Inspector] = Remote(
            "imatrix.engine.inspector:Inspector", self._options.launch
        )
        with engine:
            build = without_digest(engine.call(lambda it: it.build_name()))
        if build != setting.build:
            return f"its llama.cpp is {build}; install {setting.build} there"
        self._header = read_model(setting.model)
        self._corpus: Corpus | None = None
        if not setting.text:
            return None
        # A text's public name depends on how it was given, so its path cannot be made absolute.
        with contextlib.suppress(OSError):
            os.chdir(setting.current_folder)
        try:
            files, texts = pickle.loads(setting.text)
            self._corpus = Corpus(files, texts, self._options.text)
            is_same = _digest(self._corpus) == setting.text_digest
        except (ImatrixError, ImportError, AttributeError) as error:
            return f"it cannot read the calibration text: {str(error).rstrip('.')}"
        return None if is_same else "it has another calibration text under that path; copy it again"

    def make(self, batch: Batch) -> tuple[Made, list[tuple[int, str]]]:
        """With the notes and warnings for the user, by their levels."""
        logger = logging.getLogger("imatrix")
        logger.setLevel(logging.INFO)
        notes = logging.handlers.BufferingHandler(sys.maxsize)
        with contextlib.ExitStack() as stack:
            logger.addHandler(notes)
            stack.callback(logger.removeHandler, notes)
            for output in batch.requests:
                _take_over(output, stack)
            made = batch.make(self._header, self._options, self._corpus)
        return made, [(record.levelno, record.getMessage()) for record in notes.buffer]


def _take_over(output: Path, stack: contextlib.ExitStack) -> None:
    """A node that Ray has lost may still be writing."""
    deadline = time.monotonic() + _LETTING_GO
    while True:
        try:
            return stack.enter_context(locking(beside(output, ".node"), output))
        except OutputError:
            if time.monotonic() > deadline or not output.parent.is_dir():
                raise
            time.sleep(0.5)


def _digest(corpus: Corpus) -> str:
    files = list(map(digests.of_file, corpus.paths))
    return digests.of_value([corpus.names, corpus.particulars(), files])
