"""The key of a run of a model over a text."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from imatrix.options.run import RunOptions
from imatrix.pipeline.model import ModelSpec
from imatrix.store import digests
from imatrix.store.keys import Key, as_flags
from imatrix.text.chunks import EDITION, Corpus

_HASHED_BYTES = 16 << 20  # Tokens are compared as well, so this only has to tell texts apart early.


def choices(model: ModelSpec, options: RunOptions) -> dict[str, Any]:
    """The options that shape the result, as JSON holds them."""
    parts = (options, options.text, options.engine)
    values = {name: value for part in parts for name, value in part.affecting_results().items()}
    return values | {"ctx_size": model.size}


def run_key(method: str, model: ModelSpec, corpus: Corpus, options: RunOptions) -> Key:
    chosen = choices(model, options)
    of_text = "chunks", "until_converged", *options.text.affecting_results()
    text = as_flags({name: chosen.pop(name) for name in of_text})
    text["edition"] = EDITION
    text["text"] = opening_digest(corpus.paths)
    if particulars := corpus.particulars():
        text["text"] = digests.of_value([text["text"], particulars])
    draft = {"draft model": model.draft and model.draft.fingerprint}
    return Key(method, model.header.fingerprint, as_flags(chosen) | draft, text)


def opening_digest(paths: Iterable[Path]) -> str:
    """Of the files' sizes and their first bytes, since a run may read little of a huge text."""
    digest = hashlib.sha256()
    left = _HASHED_BYTES
    for path in filter(Path.is_file, paths):  # Reading a pipe would take its text away.
        digest.update(b"%d " % path.stat().st_size)
        if left:
            with path.open("rb") as file:
                data = file.read(left)
            digest.update(data)
            left -= len(data)
    return digest.hexdigest()[:32]
