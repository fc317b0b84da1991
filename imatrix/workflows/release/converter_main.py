"""Runs llama.cpp's converter. This is a script for the converter's Python, which lacks imatrix.

Usage: python converter_main.py whole|hollow SCRIPT [ARGUMENT ...]
"""

import contextlib
import importlib
import os
import runpy
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

LACKS_A_PACKAGE = 3


def _end_with_the_caller() -> None:
    """The caller holds our standard input open for as long as it lives, and writes nothing."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # transformers may ask a question there.

    def wait() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _write_holes(writer: Any, **_: object) -> None:
    """The converter computes a tensor only as it is written, so this costs next to nothing."""
    writer.write_ti_data_to_file()
    for file, tensors in zip(writer.fout, writer.tensors):  # noqa: B905, for an old Python.
        sizes = [file.tell(), *(tensor.nbytes for tensor in tensors.values())]
        file.truncate(sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))


def main() -> None:
    _end_with_the_caller()
    mode, sys.argv = sys.argv[1], sys.argv[2:]
    folder = Path(sys.argv[0]).resolve().parent
    sys.path[0] = str(folder)
    if mode == "hollow":
        if "NO_LOCAL_GGUF" not in os.environ:  # As the script chooses.
            sys.path.insert(1, str(folder / "gguf-py"))
        with contextlib.suppress(ImportError):  # The script will say what it lacks.
            importlib.import_module("gguf").GGUFWriter.write_tensors_to_file = _write_holes
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        traceback.print_exc()
        # The caller quotes the last line, and transformers explains itself in many.
        sys.stderr.write(f"\n{type(error).__name__}: {' '.join(str(error).split())}\n")
        sys.exit(LACKS_A_PACKAGE if isinstance(error, ImportError) else 1)


if __name__ == "__main__":
    main()
