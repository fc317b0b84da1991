"""The projector of a run. It has one process on this machine, however many workers there are."""

import collections
import functools
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from imatrix.errors import CrashError, EngineError, ModelError, OptionError, doing
from imatrix.formats.model import ModelHeader
from imatrix.media import Layout, Projection, Rows
from imatrix.options.run import RunOptions
from imatrix.text.clips import SOUND, Clip, read_projector
from imatrix.text.faults import MediaError
from imatrix.workers.machine import Machine
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.engine.model.media_encoder import MediaEncoder

_REMEMBERED = 8  # Datasets often ask several questions in a row about one image.


class Projector:
    """Once it is closed, it starts again when it is needed."""

    def __init__(self, header: ModelHeader, model: Path, options: RunOptions) -> None:
        self.header = header
        self._model = model
        self._options = options
        self._remote: Remote[MediaEncoder] | None = None
        self._recent = collections.OrderedDict[str, Projection]()

    @classmethod
    def of(cls, model: Path, options: RunOptions) -> "Projector | None":
        """The one that --mmproj names, loaded and found fit for the model."""
        if not (header := read_projector(options.text.mmproj)):
            return None
        if options.nextn:
            raise OptionError("A NextN layer takes no images or sound; leave out --nextn.")
        projector = cls(header, model, options)
        projector._started()
        return projector

    def close(self) -> None:
        if self._remote:
            self._remote.close()
        self._remote = None

    def project(self, clip: Clip, earlier: int) -> Projection:
        """`earlier` counts the clips before it in its record, of which only images matter."""
        kind, data = clip.read()
        if kind == SOUND:
            earlier = 0
        identity = f"{self.header.fingerprint} {hashlib.sha256(data).hexdigest()} {earlier}"
        if identity not in self._recent:
            layout = self._lay_out(clip.place, kind, data, earlier)
            encode = functools.partial(self._encode, clip.place, data, earlier)
            self._recent[identity] = Projection(identity, layout, encode)
            if len(self._recent) > _REMEMBERED:
                self._recent.popitem(last=False)
        return self._recent[identity]

    def _lay_out(self, place: str, kind: str, data: bytes, earlier: int) -> Layout:
        try:
            found = self._started().call(lambda it: it.lay_out(data, kind == SOUND, earlier))
        except CrashError:
            self.close()
            raise MediaError(place, f"has {kind} that llama.cpp crashes on", "replace it") from None
        if not isinstance(found, Layout):
            raise MediaError(place, *found)
        return found

    def _encode(self, place: str, data: bytes, earlier: int) -> Rows:
        remote = self._started()
        try:
            rows = remote.call(lambda it: it.encode(data, earlier))
        except EngineError as error:
            self.close()
            raise EngineError(f"While encoding the image or sound of {place}, {error}") from None
        self.header.require_unchanged()
        if not np.isfinite(rows).all():
            raise ModelError(
                f"{self.header.paths[0]} gave NaN or infinity for {place}; "
                "the usual cure is the projector in BF16, since F16 overflows sooner."
            )
        return rows

    def _started(self) -> "Remote[MediaEncoder]":
        if self._remote:
            return self._remote
        options = self._options
        path = str(self.header.paths[0])
        threads = options.threads or Machine.here().cores
        remote: Remote[MediaEncoder] = Remote(
            "imatrix.engine.model.media_encoder:MediaEncoder", options.launch
        )
        try:
            with doing(f"loading {path}"):
                remote.call(lambda it: it.open(path, str(self._model), options.engine, threads))
        except BaseException:
            remote.close()
            raise
        self._remote = remote
        return remote
