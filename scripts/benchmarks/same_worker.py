"""One tree's side of `same`: it reads its order as JSON, and fills a folder for each model.

It runs on either tree's imatrix, so it may use only the public names, and nothing of scripts/.
"""

import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf

import imatrix


def work(name: str, order: dict[str, Any]) -> None:
    model = order["models"][name]
    folder = Path(name)
    folder.mkdir()
    small = {"ctx_size": 32, "chunks": 2, "threads": 1, "matmul": order["matmul"]}
    try:
        imatrix.collect(model, order["text"], **small).save(folder / "imatrix.gguf")
        matrix = Path(order["imatrices"], name, "imatrix.gguf")
        made = imatrix.quantize(model, folder / "models", order["types"], imatrix=matrix, threads=1)
    except imatrix.ImatrixError as refusal:
        (folder / "refusal").write_text(str(refusal))
        return
    for kind, each in zip(order["types"], made, strict=True):
        path = Path(each.outputs[0])
        (folder / f"{kind}.json").write_text(json.dumps(digests(path)))
        path.unlink()
    print(f"{Path(imatrix.__file__).parent}: {name}", file=sys.stderr, flush=True)


def digests(model: Path) -> dict[str, str]:
    """Together they cover the whole file."""
    start = gguf.GGUFReader(model).data_offset
    content = model.read_bytes()
    return {
        "header": hashlib.sha256(content[:start]).hexdigest(),
        "tensors": hashlib.sha256(content[start:]).hexdigest(),
    }


if __name__ == "__main__":
    order = json.load(sys.stdin)
    with ThreadPoolExecutor(order["jobs"]) as pool:
        list(pool.map(lambda name: work(name, order), order["models"]))
