"""The bytes for which a token stands."""

import ctypes
from typing import Any

from imatrix.engine.abi.library import llama


def token_piece(vocabulary: Any, token: int) -> bytes:
    """A special token is spelled out."""
    length = -llama.llama_token_to_piece(vocabulary, token, None, 0, 0, True)
    room = ctypes.create_string_buffer(length)
    llama.llama_token_to_piece(vocabulary, token, room, length, 0, True)
    return room.raw
