"""Takes the chunks through the base and then through each model, keeping each as it is done.

The base's outputs wait in a file. Where there is no room for all of them, the text goes in rounds.
"""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from imatrix.errors import FormatError, ModelError
from imatrix.evaluation.scores import Score
from imatrix.options.run import RunOptions
from imatrix.pipeline.model import ModelSpec
from imatrix.stages.evaluate import bases, figures, subjects
from imatrix.stages.evaluate.bases import Base, SavedBase
from imatrix.stages.evaluate.examiner import Examiner
from imatrix.stages.evaluate.figures import Values
from imatrix.stages.evaluate.passages import Passages
from imatrix.stages.evaluate.records import Records
from imatrix.stages.evaluate.scorer import Comparing, Scorer, Sketching
from imatrix.stages.evaluate.subjects import Candidate, Reference
from imatrix.stages.evaluate.transcripts import Transcript
from imatrix.stages.evaluate.workspace import Workspace
from imatrix.store import migrations
from imatrix.store.keys import Key
from imatrix.store.outputs import beside, free_bytes, on_disk, require_room

log = logging.getLogger(__name__)


@dataclass
class Rounds:
    reference: Reference
    scorer: Scorer
    space: Workspace
    asked: RunOptions
    on_score: Callable[[Score], object]
    save_base: Path | None
    scratch_bytes: int | None
    examiner: Examiner | None
    scores: list[Score] = field(default_factory=list)
    """The base's, and then each model's."""

    def run(self, candidates: Sequence[Candidate]) -> None:
        facts = self.reference.facts
        passages = self.reference.passages
        columns = facts.width if facts.embeds else passages.scored
        self._shape = 1 if facts.embeds else len(figures.ROWS), columns
        self._own = self.space.journal(Key("own figures"), 4 * columns)
        for candidate in candidates:
            if candidate.error:
                log.warning("%s", candidate.error)
        journals = [self._journal(candidate) for candidate in candidates]
        distinct = {journal.path: journal for journal in journals if journal}.values()
        self._expect(sum(len(passages) - journal.count for journal in distinct))
        if self.reference.model:
            self._expect(len(passages) - self._own.count)
        if done := sum(journal.count for journal in distinct):
            log.info("Going on from an earlier run, which left %d scored chunks.", done)

        stop = 0
        while stop < len(passages):
            live = [j for c, j in zip(candidates, journals, strict=True) if j and not c.error]
            base = self._base(min(len(passages) - 1, *(j.count for j in (self._own, *live))))
            offset = base.passages.first - passages.first
            stop = min(offset + len(base.passages), len(passages))
            for index in range(self._own.count, stop):
                self._own.append(base.own(index - offset).astype("<f4").tobytes())
            last = stop == len(passages)
            if last:
                self._finish_base()
            for number, (candidate, journal) in enumerate(zip(candidates, journals, strict=True)):
                self.scorer.bar.show(f"model {number + 1} of {len(candidates)}")
                if journal and not candidate.error and journal.count < stop:
                    with candidate.failing_alone():
                        self._compare(candidate, journal, base, offset, stop)
                    if candidate.error:
                        log.warning("%s", candidate.error)
                        self._expect(journal.count - len(passages))
                if last:
                    self._finish(candidate, journal)

    def _journal(self, candidate: Candidate) -> Records | None:
        if candidate.error or not candidate.header:
            return None
        key = subjects.scoring_key(candidate.header, self.asked.engine, self.scorer.build)
        return self.space.journal(key, 4 * math.prod(self._shape))

    def _base(self, start: int) -> Base:
        """One that has the chunk at `start`, and as many after it as it can."""
        reference = self.reference
        if reference.file:
            return reference.file
        if self.save_base:
            return self._saved(Path(os.path.realpath(self.save_base)))
        path = self.space.file(Key("predictions"))
        with contextlib.suppress(FormatError):
            left = SavedBase.open(path).passages
            offset = left.first - reference.passages.first
            if 0 <= offset <= start < offset + len(left):
                return self._filled(path, reference.passages.part(offset, offset + len(left)))
        with on_disk(path.parent):
            path.write_bytes(b"")
        free = free_bytes(path)
        room = free // 2 if self.scratch_bytes is None else min(free // 2, self.scratch_bytes)
        stop = start + max(1, room // self._chunk_bytes)
        return self._filled(path, reference.passages.part(start, stop))

    def _saved(self, target: Path) -> Base:
        facts = self.reference.facts
        passages = self.reference.passages
        # An interrupted run may have got so far.
        if self.asked.resume is not False and bases.is_sound(target):
            base = SavedBase.open(target)
            same_text = base.passages.digest() == passages.digest()
            if same_text and (base.facts, base.transcript) == (facts, self._transcript):
                self._expect(self._own.count - len(passages))
                return base
        partial = beside(target, ".partial")
        if self.asked.resume is False:
            with on_disk(target.parent):
                partial.unlink(missing_ok=True)
        base = self._filled(partial, passages)
        base.file.move(target)
        return SavedBase.open(target)

    def _filled(self, path: Path, passages: Passages) -> SavedBase:
        """Runs the base model on those of the passages that the file still lacks."""
        reference = self.reference
        transcript = self._transcript if self.save_base else None
        base = SavedBase.resume(path, reference.facts, passages, transcript)
        expected = passages.first - reference.passages.first + len(passages) - self._own.count
        left = len(passages) - base.file.count
        self._expect(left - max(expected, 0))
        if left:
            assert reference.model
            remedy = f"choose another {'--save-base' if self.save_base else '--scratch-dir'}"
            require_room(path.parent, left * self._chunk_bytes, "Keeping the predictions", remedy)
            self.scorer.bar.show("base")
            file = replace(base.file, header={}, table=b"")  # The worker needs only its layout.
            width = reference.facts.width
            reader = Sketching(passages.first_scored, reference.model.paths[0], width, file)
            indices = range(base.file.count, len(passages))
            self.scorer.score(
                reference.model,
                reference.backends,
                reader,
                base,
                indices,
                lambda record: base.file.seal(),
                self.space.work,
            )
        return base

    def _compare(
        self, candidate: Candidate, journal: Records, base: Base, offset: int, stop: int
    ) -> None:
        assert candidate.header
        reference = self.reference
        model = self.scorer.model(candidate.header, self.asked.engine, base.passages.size)
        backends = self._backends(candidate, model)
        reader = Comparing(base.passages.first_scored, base.path, isinstance(base, SavedBase))
        indices = range(journal.count - offset, stop - offset)
        accept = functools.partial(candidate.require, reference.facts, reference.name)

        def keep(record: bytes) -> None:
            base.verify(journal.count - offset)
            by_token = np.frombuffer(record, "<f4").reshape(self._shape[::-1])
            journal.append(by_token.T.tobytes())

        self.scorer.score(model, backends, reader, base, indices, keep, self.space.work, accept)

    def _backends(self, candidate: Candidate, model: ModelSpec) -> Mapping[str, str]:
        """The base itself runs as it did, so that only the options under test set the two apart."""
        reference = self.reference
        if candidate.bytes != reference.facts.bytes:
            return {}
        if not migrations.is_model(reference.facts.fingerprint, model.header):
            return {}
        if reference.model:
            return reference.backends
        return self.scorer.backends(model, reference.facts.matmul)

    def _finish_base(self) -> None:
        reference = self.reference
        self._own_values = _values(self._own)
        values = figures.of_base(self._own_values, reference.facts.embeds)
        score = self._figures(Score(reference.name, reference.facts.bytes), values)
        self._report(replace(score, answers=self.examiner.of_base() if self.examiner else None))

    def _finish(self, candidate: Candidate, journal: Records | None) -> None:
        if candidate.error or not journal:
            self._report(Score(candidate.name, candidate.bytes, error=str(candidate.error)))
            return
        values = _values(journal).reshape(-1, *self._shape)
        blank = Score(candidate.name, candidate.bytes, calibrated_on=candidate.calibrated_on)
        score = self._figures(blank, values)
        if score.error:
            candidate.error = ModelError(score.error)
        elif self.examiner:
            assert candidate.header
            size = self.reference.passages.size
            with candidate.failing_alone():
                model = self.scorer.model(candidate.header, self.asked.engine, size)
                answers, broken = self.examiner.judge(model)
                score = replace(score, answers=answers, broken=broken)
        self._report(score)
        if candidate.error:
            log.warning("%s", candidate.error)

    def _figures(self, blank: Score, values: Values) -> Score:
        reference = self.reference
        embeds = reference.facts.embeds
        return figures.score(blank, values, self._own_values, reference.passages, embeds)

    def _report(self, score: Score) -> None:
        self.scores.append(score)
        self.on_score(score)

    @property
    def _transcript(self) -> Transcript | None:
        return self.examiner.transcript if self.examiner else None

    @property
    def _chunk_bytes(self) -> int:
        passages = self.reference.passages
        return bases.record_bytes(self.reference.facts, passages.size, passages.scored)

    def _expect(self, chunks: int) -> None:
        self.scorer.bar.total = (self.scorer.bar.total or 0) + chunks * self.reference.passages.size


def _values(journal: Records) -> Values:
    return np.stack([np.frombuffer(journal.read(index), "<f4") for index in range(journal.count)])
