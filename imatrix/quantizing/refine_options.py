"""Which of `collect`'s options refining takes, and the defaults that differ."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from imatrix.collection.options import FilePath, Options, as_paths
from imatrix.corpus.chunks import Corpus
from imatrix.errors import OptionError

_KEYWORDS = (
    *("files", "texts", "chunks", "from_chunk", "ctx_size", "parse_special", "field", "encoding"),
    *("nextn", "workers", "max_memory", "matmul", "resume", "n_gpu_layers", "device"),
)


def take(options: dict[str, Any], refine: bool, has_imatrix: bool) -> dict[str, Any]:
    """Removes the options for refining from `quantize`'s, and returns those that were given."""
    taken = {name: options.pop(name, None) for name in _KEYWORDS}
    given = {name: v for name, v in taken.items() if v is not None and v is not False}
    if refine and has_imatrix:
        raise OptionError(
            "--refine collects its own importances from text, so it takes no --imatrix; "
            "leave one of them out."
        )
    if given and not refine:
        name = next(iter(given))
        flag = {"files": "-f", "texts": "texts"}.get(name, "--" + name.replace("_", "-"))
        raise OptionError(f"{flag} is only for refining; add --refine, or leave it out.")
    return given


def request(
    files: FilePath | Sequence[FilePath] = (), texts: Iterable[Any] | None = None, **keywords: Any
) -> tuple[Corpus, Options]:
    # Not "auto", which would let the clock decide the output's bytes.
    options = Options.of({"matmul": "blas", **keywords})
    engine = options.engine
    if engine.n_gpu_layers or set(engine.device) - {"none"}:
        flag = "--n-gpu-layers" if engine.n_gpu_layers else "--device"
        raise OptionError(f"--refine runs layer by layer on the CPU alone; leave out {flag}.")
    engine = dataclasses.replace(engine, n_gpu_layers=0, device=("none",))
    corpus = Corpus(as_paths([files]), texts, options.text)
    return corpus, dataclasses.replace(options, engine=engine)
