"""Runs llama.cpp's converter. This is a script for the converter's Python, which lacks imatrix.

Usage: python converter_main.py whole|hollow trusted|untrusted SCRIPT [ARGUMENT ...]
"""

import importlib
import os
import runpy
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

LACKS_A_PACKAGE = 3
NEEDS_TRUST = 4


def _end_with_the_caller() -> None:
    """The caller holds our standard input open for as long as it lives, and writes nothing."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # transformers may ask a question there.

    def wait() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _leave_out_weights() -> None:
    """The converter computes most tensors only as it writes them, so this costs next to nothing."""
    try:
        writer = importlib.import_module("gguf").GGUFWriter
    except ImportError:  # The script will say what it lacks.
        return
    add = writer.add_tensor

    def add_without_values(self: Any, name: str, *arguments: Any, **options: Any) -> None:
        add(self, name, *arguments, **options)
        if name in self.tensors[-1]:  # NVFP4 is computed at once, and would all stay in memory.
            self.tensors[-1][name].tensor = None

    writer.add_tensor = add_without_values
    writer.write_tensors_to_file = _write_holes


def _write_holes(writer: Any, **_: object) -> None:
    writer.write_ti_data_to_file()
    for file, tensors in zip(writer.fout, writer.tensors):  # noqa: B905, for an old Python.
        sizes = [file.tell(), *(tensor.nbytes for tensor in tensors.values())]
        file.truncate(sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))


def _govern_remote_code(trusted: bool) -> None:
    """The converter trusts the code of some models by itself, and has no option for the rest."""
    try:
        loader: Any = importlib.import_module("transformers.dynamic_module_utils")
    except ImportError:
        return
    resolve = loader.resolve_trust_remote_code

    def refuse(*_: object, **__: object) -> None:
        sys.exit(NEEDS_TRUST)  # The converter catches exceptions, to try another tokenizer.

    def answer(given: Any, name: Any, has_local_code: bool, *rest: Any, **options: Any) -> Any:
        if given is None and not has_local_code:  # transformers would ask the user.
            given = True
        return resolve(given, name, has_local_code, *rest, **options)

    if trusted:
        loader.resolve_trust_remote_code = answer
    else:  # The first also fetches code from any other repository that a model names.
        loader.get_cached_module_file = refuse
        loader.get_class_in_module = refuse


def main() -> None:
    _end_with_the_caller()
    _, mode, trust, *sys.argv = sys.argv
    folder = Path(sys.argv[0]).resolve().parent
    sys.path[0] = str(folder)
    if "NO_LOCAL_GGUF" not in os.environ:  # As the script chooses.
        sys.path.insert(1, str(folder / "gguf-py"))
    if mode == "hollow":
        _leave_out_weights()
    _govern_remote_code(trust == "trusted")
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        traceback.print_exc()
        # The caller quotes the last line, and transformers explains itself in many.
        sys.stderr.write(f"\n{type(error).__name__}: {' '.join(str(error).split())}\n")
        sys.exit(LACKS_A_PACKAGE if isinstance(error, ImportError) else 1)


if __name__ == "__main__":
    main()
