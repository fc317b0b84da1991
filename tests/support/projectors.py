"""Tiny random projectors that libmtmd runs, files for them, and llama.cpp's own way with both."""

import ctypes
import io
import struct
import wave
import zlib

import gguf
import numpy as np

from tests.support.random_models import CONTROL_TOKENS, WIDTH, _tokenizer, random_weights

INNER = 16
PATCH = 4
TILE = 16  # Pixels. It gives four rows.


def vocabulary():
    """The `settings` of a random model that has the tokens which `tiling` needs."""
    tokens = _tokenizer(512)["token_list"]
    start = 256 + len(CONTROL_TOKENS)
    tokens[start : start + 3] = "<fake_token_around_image>", "<global-img>", "ĊĊ"
    return {"token_list": tokens}


def tiling(path, width=WIDTH, seed=0):
    """SmolVLM's kind, which gives up to four tiles and an overview, each between tokens."""
    keys = {"projector.scale_factor": 2, "preproc_image_size": 2 * TILE}
    shapes = {"v.position_embd.weight": ((TILE // PATCH) ** 2, INNER)}
    shapes["mm.model.fc.weight"] = (width, 4 * INNER)
    return _vision(path, "idefics3", width, keys, shapes, seed)


def with_coordinates(path, width=WIDTH):
    """Qwen2-VL's kind, whose rows have a place in the image beside their position."""
    shapes = {"v.patch_embd.weight.1": (INNER, 3, PATCH, PATCH)}
    shapes |= {"mm.0.weight": (INNER, 4 * INNER), "mm.0.bias": (INNER,)}
    shapes |= {"mm.2.weight": (width, INNER), "mm.2.bias": (width,)}
    return _vision(path, "qwen2vl_merger", width, {}, shapes)


def looking_ahead(path):
    """Gemma 3's kind, whose rows all attend to each other."""
    shapes = {"v.position_embd.weight": ((TILE // PATCH) ** 2, INNER)}
    shapes |= {"mm.input_projection.weight": (INNER, WIDTH), "mm.soft_emb_norm.weight": (INNER,)}
    return _vision(path, "gemma3", WIDTH, {}, shapes)


def hearing(path):
    """Qwen2-Audio's kind."""
    shapes = {"a.position_embd.weight": (1500, INNER)}
    shapes |= {"a.conv1d.1.weight": (INNER, 128, 3), "a.conv1d.1.bias": (INNER, 1)}
    shapes |= {"a.conv1d.2.weight": (INNER, INNER, 3), "a.conv1d.2.bias": (INNER, 1)}
    shapes |= {"mm.a.fc.weight": (WIDTH, INNER), "mm.a.fc.bias": (WIDTH,)}
    shapes |= {name: shape for name, shape in _layer("a").items() if "attn_k.bias" not in name}
    return _write(path, "audio", "qwen2a", WIDTH, {"num_mel_bins": 128}, shapes, 0)


def png(width=24, height=16, seed=0, claimed=None):
    """Of random pixels. Its header gives the `claimed` size, if there is one."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, 3 * width), dtype=np.uint8)
    header = struct.pack(">II5B", *(claimed or (width, height)), 8, 2, 0, 0, 0)
    body = zlib.compress(np.pad(pixels, [(0, 0), (1, 0)]).tobytes())
    data = b"\x89PNG\r\n\x1a\n"
    for part in (b"IHDR" + header, b"IDAT" + body, b"IEND"):
        data += struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part))
    return data


def wav(samples=16_000, rate=16_000):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.random.default_rng(0).integers(-9999, 9999, samples, "<i2").data)
    return file.getvalue()


def surprises(model, projector, prompt, files, answer):
    """As llama-mtmd-cli has them: the prompt's length, and -ln p of each byte of the `answer`."""
    from imatrix.engine.abi.binding import Binding
    from imatrix.engine.abi.library import llama, start
    from imatrix.engine.model.loading import Model
    from imatrix.options.engine import EngineOptions

    start()
    mtmd = Binding(llama.build, "mtmd")
    with Model(model, EngineOptions(device="none")) as loaded:
        context = loaded.new_context(2048, 1)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = params.warmup = False
        params.n_threads = 1
        pointer = mtmd.mtmd_init_from_file(bytes(projector), loaded.pointer, params)
        how = mtmd.mtmd_helper_init_opt_default()
        read = mtmd.mtmd_helper_bitmap_init_from_buf
        bitmaps = [read(pointer, data, len(data), False, how).bitmap for data in files]
        position = ctypes.c_int32()

        def feed(words, bitmaps):
            parts = mtmd.mtmd_input_chunks_init()
            text = mtmd.mtmd_input_text(words, len(words), False, True)
            array = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
            assert not mtmd.mtmd_tokenize(pointer, parts, ctypes.byref(text), array, len(bitmaps))
            assert not mtmd.mtmd_helper_eval_chunks(
                pointer, context.pointer, parts, position.value, 0, 2048, True,
                ctypes.byref(position),
            )  # fmt: skip
            return mtmd.mtmd_helper_get_n_tokens(parts)

        length = feed(prompt.encode(), bitmaps)
        found = []
        for byte in answer.encode():
            logits = context.logits(-1, 1)[0].astype(float)
            found.append(np.log(np.exp(logits).sum()) - logits[byte])
            feed(bytes([byte]), [])
        mtmd.mtmd_free(pointer)
    return length, np.array(found)


def _layer(prefix):
    names = ["attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"]
    shapes = {f"{name}.weight": (INNER, INNER) for name in names}
    shapes |= {f"{name}.bias": (INNER,) for name in [*names, "ln1", "ln2"]}
    shapes |= {"ln1.weight": (INNER,), "ln2.weight": (INNER,)}
    return {f"{prefix}.blk.0.{name}": shape for name, shape in shapes.items()}


def _vision(path, kind, width, keys, shapes, seed=0):
    keys = {"image_size": TILE, "patch_size": PATCH, **keys}
    keys |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    shapes = {"v.patch_embd.weight": (INNER, 3, PATCH, PATCH), **_layer("v"), **shapes}
    return _write(path, "vision", kind, width, keys, shapes, seed)


def _write(path, sense, kind, width, keys, shapes, seed):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_string("clip.projector_type", kind)
    writer.add_bool(f"clip.has_{sense}_encoder", True)
    writer.add_float32(f"clip.{sense}.attention.layer_norm_epsilon", 1e-5)
    keys = {"embedding_length": INNER, "feed_forward_length": INNER, "block_count": 1, **keys}
    for name, value in (keys | {"attention.head_count": 1, "projection_dim": width}).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"clip.{sense}.{name}", value)
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        values = random_weights(random, shape)
        writer.add_tensor(name, values.astype(np.float16) if len(shape) == 3 else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
