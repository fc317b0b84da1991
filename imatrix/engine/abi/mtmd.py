"""libmtmd, with which llama.cpp turns images and sound into rows that a model takes."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import byref, c_float, c_int32, c_size_t, c_void_p
from typing import Any

import numpy as np

from imatrix.engine.abi import log
from imatrix.engine.abi.binding import Binding
from imatrix.engine.abi.devices import Device
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.params import filled
from imatrix.errors import EngineError
from imatrix.media import AXES, EMBEDDED, Inputs, Layout, Rows

_log_callback = llama.ggml_log_callback(
    log.receiver(llama.GGML_LOG_LEVEL_ERROR, llama.GGML_LOG_LEVEL_CONT)
)
_open_no_video = ctypes.CFUNCTYPE(c_void_p)(lambda: None)


class Unreadable(Exception):
    """A file is no image or sound that llama.cpp can decode."""


@functools.cache
def _library() -> Binding:
    llama.require("--mmproj", "llama_batch_ext_add_embd")
    mtmd = Binding(llama.build, "mtmd")
    mtmd.require("--mmproj", "mtmd_helper_get_media_meta", "mtmd_helper_video_init_params.decoder")
    mtmd.mtmd_helper_log_set(_log_callback, None)
    return mtmd


def add_entry(batch: int, sequence: int, inputs: Inputs, place: int) -> None:
    """Adds a chunk's token or row to a batch, with its position."""
    if (row := inputs.rows.get(place)) is None:
        index = llama.llama_batch_ext_add_token(batch, sequence, int(inputs.tokens[place]))
    else:
        embedding = llama.llama_embd(row.ctypes.data, 1, len(row))
        index = llama.llama_batch_ext_add_embd(batch, sequence, embedding)
    if index < 0:
        raise EngineError(f"llama.cpp could not take an image or a sound: {log.last_errors()}")
    llama.llama_batch_ext_set_pos(batch, index, inputs.positions[place].ctypes.data)


def takes_mixed_batches(context: int, width: int) -> bool:
    """Whether tokens and rows may share a batch. Only the wording of a refusal tells."""
    # The positions go backwards, so that it is refused either way, and nothing is computed.
    positions = np.repeat(np.array([[1], [0]], np.int32), AXES, axis=1)
    inputs = Inputs(np.array([0, EMBEDDED], np.int32), positions, {1: np.zeros(width, np.float32)})
    batch = llama.llama_batch_ext_init(context)
    try:
        for place in range(2):
            add_entry(batch, 0, inputs, place)
        llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, batch)
    finally:
        llama.llama_batch_ext_free(batch)
    return "decreasing" in log.last_errors()


class Mtmd:
    """A projector, for as long as the process lives. `pointer` is null if it did not load.

    `earlier` counts the images before this one in its prompt, since some models number them.
    """

    def __init__(
        self, path: str, model: int, threads: int, device: Device | None, warmup: bool = False
    ) -> None:
        self._mtmd = mtmd = _library()
        self.width = int(llama.llama_model_n_embd_inp(model))
        params = filled(
            mtmd.mtmd_context_params_default(),
            use_gpu=bool(device),
            device=device.handle if device else None,
            n_threads=threads,
            print_timings=False,
            warmup=warmup or bool(device),  # It takes its room there before the model is placed.
        )
        self.pointer = mtmd.mtmd_init_from_file(os.fsencode(path), model, params)
        # What cannot be decoded is otherwise given to ffmpeg.
        self._decoder = filled(mtmd.mtmd_helper_video_decoder(), open=_open_no_video)
        self._decoding = mtmd.mtmd_helper_init_opt_default()
        self._decoding.video_params.decoder = ctypes.addressof(self._decoder)

    def takes(self, sound: bool) -> bool:
        mtmd = self._mtmd
        return bool((mtmd.mtmd_support_audio if sound else mtmd.mtmd_support_vision)(self.pointer))

    def looks_ahead(self) -> bool:
        """Whether an image's rows attend to those that follow them."""
        return self.takes(False) and self._mtmd.mtmd_decode_use_non_causal(self.pointer, None)

    def has_coordinates(self) -> bool:
        return bool(self._mtmd.mtmd_decode_use_mrope(self.pointer))

    def lacks_tokens(self) -> bool:
        """Whether it would frame a large image with a token that the model does not have."""
        mtmd = self._mtmd
        if not self.takes(False):
            return False
        with contextlib.ExitStack() as stack:
            blank = mtmd.mtmd_bitmap_init(1024, 1024, None)
            stack.callback(mtmd.mtmd_bitmap_free, blank)
            parts = self._tokenized([blank], stack)
            return any(self._layout(p).tokens.min() < 0 for p in parts if not self._is_media(p))

    def measure(self, data: bytes) -> tuple[int, float]:
        """Its pixels and its seconds, from its header."""
        meta = self._mtmd.mtmd_helper_media_meta()
        if self._mtmd.mtmd_helper_get_media_meta(data, len(data), self._decoding, byref(meta)):
            raise Unreadable
        return meta.width * meta.height, meta.duration

    def lay_out(self, data: bytes, earlier: int) -> Layout:
        with self._parts(data, earlier, blank=True) as (parts, skipped):
            whole = Layout.joined([self._layout(part) for part in parts])
        return Layout(*(values[skipped:] for values in whole))

    def encode(self, data: bytes, earlier: int) -> Rows:
        mtmd = self._mtmd
        found = []
        with self._parts(data, earlier, blank=False) as (parts, skipped):
            for part in parts:
                count = mtmd.mtmd_input_chunk_get_n_tokens(part)
                skipped -= count
                if skipped >= 0 or not self._is_media(part):
                    continue
                if mtmd.mtmd_encode_chunk(self.pointer, part):
                    raise EngineError(f"llama.cpp could not encode it: {log.last_errors()}")
                start = mtmd.mtmd_get_output_embd(self.pointer)
                found.append(np.array((c_float * self.width * count).from_address(start)))
        return np.concatenate(found)

    @contextlib.contextmanager
    def _parts(self, data: bytes, earlier: int, blank: bool) -> Iterator[tuple[list[int], int]]:
        """Its runs of tokens and of rows, and how many of those belong to the `earlier` ones."""
        mtmd = self._mtmd
        with contextlib.ExitStack() as stack:
            bitmap = mtmd.mtmd_helper_bitmap_init_from_buf(
                self.pointer, data, len(data), blank, self._decoding
            ).bitmap
            if not bitmap:
                raise Unreadable
            stack.callback(mtmd.mtmd_bitmap_free, bitmap)
            before = []
            if earlier:
                size = mtmd.mtmd_bitmap_get_nx(bitmap), mtmd.mtmd_bitmap_get_ny(bitmap)
                before = [mtmd.mtmd_bitmap_init(*size, None)] * earlier
                stack.callback(mtmd.mtmd_bitmap_free, before[0])
            skipped = sum(map(mtmd.mtmd_input_chunk_get_n_tokens, self._tokenized(before, stack)))
            yield self._tokenized([*before, bitmap], stack), skipped

    def _tokenized(self, bitmaps: list[int], stack: contextlib.ExitStack) -> list[int]:
        mtmd = self._mtmd
        parts = mtmd.mtmd_input_chunks_init()
        stack.callback(mtmd.mtmd_input_chunks_free, parts)
        prompt = mtmd.mtmd_default_marker() * len(bitmaps)
        text = mtmd.mtmd_input_text(text=prompt, text_len=len(prompt), parse_special=True)
        array = (c_void_p * len(bitmaps))(*bitmaps)
        if mtmd.mtmd_tokenize(self.pointer, parts, byref(text), array, len(bitmaps)):
            raise Unreadable
        count = mtmd.mtmd_input_chunks_size(parts)
        return [mtmd.mtmd_input_chunks_get(parts, index) for index in range(count)]

    def _is_media(self, part: int) -> bool:
        mtmd = self._mtmd
        return bool(mtmd.mtmd_input_chunk_get_type(part) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT)

    def _layout(self, part: int) -> Layout:
        mtmd = self._mtmd
        count = mtmd.mtmd_input_chunk_get_n_tokens(part)
        if not self._is_media(part):
            start = mtmd.mtmd_input_chunk_get_tokens_text(part, byref(c_size_t()))
            return Layout.of_text(np.array((c_int32 * count).from_address(start), np.int32))
        layout = Layout.of_text(np.full(count, EMBEDDED, np.int32))
        image = mtmd.mtmd_input_chunk_get_tokens_image(part)
        if image and self.has_coordinates():
            layout.steps[:-1] = 0
            layout.steps[-1] = mtmd.mtmd_input_chunk_get_n_pos(part)
            layout.offsets[:] = self._coordinates(image, count, 0)
            layout.slopes[:] = self._coordinates(image, count, 1) - layout.offsets
        return layout

    def _coordinates(self, image: int, count: int, start: int) -> Any:
        get = self._mtmd.mtmd_image_tokens_get_decoder_pos
        places = (get(image, start, index) for index in range(count))
        return np.array([(each.t, each.y, each.x, each.z) for each in places], np.int32)
