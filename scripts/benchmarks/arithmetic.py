"""A task with right answers: sums of two numbers, a page at a time, run by llama-cpp-python."""

import json
import math
import random
from pathlib import Path
from statistics import mean, stdev
from typing import TYPE_CHECKING

import numpy as np

from scripts.benchmarks.harness import Row
from scripts.benchmarks.steps import step

if TYPE_CHECKING:
    from llama_cpp import Llama

_EXAMPLES = 4  # At the top of each page. They show the form, and do not count.
_ON_A_PAGE = 25
_CONTEXT = 512


def answers(model: Path, count: int, threads: int) -> list[bool]:
    """For each sum, whether every token of its result is the model's first choice."""

    def make(path: Path) -> None:
        from llama_cpp import Llama  # Importing it takes over the engine's log.

        engine = Llama(
            str(model),
            n_ctx=_CONTEXT,
            n_threads=threads,
            n_threads_batch=threads,
            logits_all=True,
            verbose=False,
        )
        pages = range(math.ceil(count / _ON_A_PAGE))
        found = [right for page in pages for right in _page(engine, random.Random(page))]
        engine.close()
        path.write_text(json.dumps(found[:count]))

    found: list[bool] = json.loads(step("sums.json", make, model, count).read_text())
    return found


def compared(model: Path, other: Path, count: int, threads: int) -> Row:
    """The share that it gets right, and how much more that is than the other's, paired."""
    ours, theirs = (answers(each, count, threads) for each in (model, other))
    gains = [our - their for our, their in zip(ours, theirs, strict=True)]
    return {"right": mean(ours), "more": mean(gains), "more_error": stdev(gains) / math.sqrt(count)}


def _page(engine: "Llama", numbers: random.Random) -> list[bool]:
    tokens = engine.tokenize(b"")
    spans = []
    for _ in range(_EXAMPLES + _ON_A_PAGE):
        first = numbers.randrange(10, 100)
        second = numbers.randrange(10, 100)
        tokens += engine.tokenize(f"\n{first} + {second} =".encode(), add_bos=False)
        start = len(tokens)
        tokens += engine.tokenize(f" {first + second}".encode(), add_bos=False)
        spans.append((start, len(tokens)))
    engine.reset()
    engine.eval(tokens)
    chosen = np.argmax(engine.scores[: len(tokens)], axis=1).tolist()
    return [chosen[start - 1 : stop - 1] == tokens[start:stop] for start, stop in spans[_EXAMPLES:]]
