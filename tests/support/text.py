"""Plain text from the built-in corpus, for tools that cannot read its JSON Lines."""

import json
import random
from pathlib import Path

DATA = Path(__file__).resolve().parents[2] / "data"


def write_text(path: Path, characters: int) -> Path:
    """Writes that many characters of documents, in a fixed order that mixes their kinds.

    Should the corpus run out, it starts over.
    """
    documents = [
        record["text"]
        for file in sorted(DATA.glob("corpus-*.jsonl"))
        for record in map(json.loads, file.read_bytes().splitlines())
        if "text" in record
    ]
    random.Random(0).shuffle(documents)
    text = "\n\n".join(documents).replace("\r", "")
    text *= characters // len(text) + 1
    path.write_text(text[:characters], encoding="utf-8", newline="\n")
    return path
