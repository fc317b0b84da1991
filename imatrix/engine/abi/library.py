"""The llama.cpp of this process, which importing this module loads."""

import ctypes
import functools
import hashlib
from typing import Any

from imatrix import builds
from imatrix.engine.abi import log, proofs
from imatrix.engine.abi.binding import Binding

llama = Binding(builds.find())
_log_callback = llama.ggml_log_callback(
    log.receiver(llama.GGML_LOG_LEVEL_ERROR, llama.GGML_LOG_LEVEL_CONT)
)
llama.llama_log_set(_log_callback, None)

#: What a build may lack and still collect, with the names that each needs.
FEATURES = {
    # Before these structures, the quantizer took C++ containers.
    "quantizing": ("llama_model_imatrix_data", "llama_model_tensor_override"),
    "a NextN layer": (
        "llama_model_params.load_mtp",
        "llama_set_embeddings_nextn",
        "llama_batch_ext_set_embd_state",
    ),
}


def start() -> None:
    """Proves the build and loads its backends. It comes before any other use of the engine."""
    for name in proofs.ALL:
        prove(name)


@functools.cache
def prove(name: str) -> None:
    proofs.ALL[name](llama)


def require(feature: str) -> None:
    llama.require(feature, *FEATURES[feature])


@functools.cache
def build_name() -> str:
    """Tells builds apart in what we write. It holds no path, since such files are published."""
    path = llama.build.library("llama")
    assert path
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    version = llama.ggml_version().decode()
    commit = llama.ggml_commit().decode()
    return f"ggml {version}, commit {commit}, library {digest[:8]}"


def identity() -> tuple[str, bytes]:
    """Differs between builds that may differ in speed."""
    return build_name(), llama.llama_print_system_info()


def metadata(model: Any, key: str) -> str:
    """A scalar of a loaded model's header as text; empty if there is none."""
    length = llama.llama_model_meta_val_str(model, key.encode(), None, 0)
    text = ctypes.create_string_buffer(max(length, 0) + 1)
    llama.llama_model_meta_val_str(model, key.encode(), text, len(text))
    return text.value.decode(errors="replace")


def token_piece(vocabulary: Any, token: int) -> bytes:
    """The bytes for which a token stands. A special token is spelled out."""
    length = -llama.llama_token_to_piece(vocabulary, token, None, 0, 0, True)
    room = ctypes.create_string_buffer(length)
    llama.llama_token_to_piece(vocabulary, token, room, length, 0, True)
    return room.raw
