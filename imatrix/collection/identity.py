"""What makes two runs the same run, for resuming one and for merging its shards."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from imatrix.collection.options import Options
from imatrix.collection.setup import Subject
from imatrix.corpus.chunks import Corpus
from imatrix.errors import MismatchError

_HASHED_BYTES = 16 << 20  # Tokens are compared as well, so this only has to tell texts apart early.
_OPTIONS = (
    *("chunks", "from_chunk", "shard", "until_converged"),
    *("process_output", "nextn", "ppl", "matmul"),
)


def choices(subject: Subject, options: Options) -> dict[str, Any]:
    """The options that shape the result, as JSON holds them."""
    values = {
        "ctx_size": subject.size,
        **{name: getattr(options, name) for name in _OPTIONS},
        **vars(options.text),
        **options.engine.affecting_results(),
    }
    return dict(json.loads(json.dumps(values)))


def identify(subject: Subject, corpus: Corpus, options: Options) -> dict[str, Any]:
    # The output changes as the run goes, so of an --in-file that it replaces only the name counts.
    added = [Path(path).resolve() for path in options.in_file]
    replaced = options.output is not None and Path(options.output).resolve()
    return {
        "model": subject.header.fingerprint,
        "draft model": subject.draft and subject.draft.fingerprint,
        "text": _files_digest(corpus.paths),
        "--in-file": [path == replaced or _files_digest([path]) for path in added],
        "options": choices(subject, options),
    }


def require_same(earlier: Mapping[str, Any], now: Mapping[str, Any], checkpoint: Path) -> None:
    for what in sorted(now.keys() - {"options"}):
        if earlier.get(what) != now[what]:
            raise refusal(checkpoint, f"another {what}")
    before, after = earlier.get("options", {}), now["options"]
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            was, is_now = (_spelled(name, options.get(name)) for options in (before, after))
            raise refusal(checkpoint, f"{was}, and this one has {is_now}")


def refusal(checkpoint: Path, difference: str) -> MismatchError:
    return MismatchError(
        f"{checkpoint} is from a run with {difference}; repeat that run's command, "
        "or leave out --resume to start afresh."
    )


def digest(identity: Mapping[str, Any], *ignored: str) -> str:
    options = {name: value for name, value in identity["options"].items() if name not in ignored}
    text = json.dumps({**identity, "options": options}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _spelled(name: str, value: Any) -> str:
    flag = "--" + name.replace("_", "-")
    if value is None or value is False:
        return f"no {flag}"
    shown = "/".join(map(str, value)) if name == "shard" else value
    return flag if value is True else f"{flag} {shown}"


def _files_digest(paths: list[Path]) -> str:
    digest, left = hashlib.sha256(), _HASHED_BYTES
    for path in filter(Path.is_file, paths):  # Reading a pipe would take its text away.
        digest.update(b"%d " % path.stat().st_size)
        if left:
            with path.open("rb") as file:
                data = file.read(left)
            digest.update(data)
            left -= len(data)
    return digest.hexdigest()[:32]
