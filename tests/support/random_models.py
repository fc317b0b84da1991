"""Random models that the real engine runs: `dense`, `moe`, `mla` and `mamba`.

Each builder takes a path, the options of `build` and its own, and returns the path. By default
rows are 256 or 512 long, so K-quants apply. The tokenizer gives a token per UTF-8 byte, whose id
is that byte; the control tokens follow from 256.
"""

import gguf
import numpy as np

from tests.support import convert

WIDTH = 256
FEED_FORWARD = 512
HEADS = 4
CONTROL_TOKENS = ("<s>", "</s>", "<|im_start|>", "<|im_end|>")
BOS, EOS, IM_START, IM_END = range(256, 260)
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def attention(width):
    """Shapes are NumPy's: (rows, columns), after the experts or heads if there are any."""
    rows = {"attn_q": width, "attn_k": width // 2, "attn_v": width // 2, "attn_output": width}
    return {name: (count, width) for name, count in rows.items()}


ATTENTION = attention(WIDTH)


def dense(path, *, width=WIDTH, **options):
    """A Llama with grouped-query attention."""
    shapes, sizes = attention(width) | _feed_forward("", 2 * width, width), _grouped(width)
    return build(path, "llama", sizes, lambda layer: shapes, width=width, **options)


def moe(path, *, experts=8, used=2, width=WIDTH, **options):
    """A Llama whose feed-forward blocks are routed experts, like Mixtral."""
    inner, sizes = min(width, 512), {"expert_count": experts, "expert_used_count": used}
    sizes |= _grouped(width) | {"feed_forward_length": inner}
    shapes = attention(width) | _experts(experts, inner, width)
    return build(path, "llama", sizes, lambda layer: shapes, width=width, **options)


def mla(path, *, experts=4, used=2, width=WIDTH, **options):
    """A DeepSeek 2, whose attn_k_b and attn_v_b hold a matrix per head.

    Its first layer is dense; the others have routed experts and a shared one.
    """
    rank, plain, rotated, value = min(width, 512), min(width, 256), 32, 64
    heads, inner = _heads(width), min(width, 512)
    sizes = {
        "head_count_kv": 1,
        "q_lora_rank": rank,
        "kv_lora_rank": rank,
        "key_length": rank + rotated,
        "value_length": rank,
        "key_length_mla": plain + rotated,
        "value_length_mla": value,
        "rope_dimension_count": rotated,
        "leading_dense_block_count": 1,
        "expert_count": experts,
        "expert_used_count": used,
        "expert_shared_count": 1,
        "expert_feed_forward_length": inner,
        "expert_weights_scale": 1.0,
    }
    latent = {
        "attn_q_a": (rank, width),
        "attn_q_a_norm": (rank,),
        "attn_q_b": (heads * (plain + rotated), rank),
        "attn_kv_a_mqa": (rank + rotated, width),
        "attn_kv_a_norm": (rank,),
        "attn_k_b": (heads, rank, plain),
        "attn_v_b": (heads, value, rank),
        "attn_output": (width, heads * value),
    }

    def shapes(layer):
        if layer == 0:
            return latent | _feed_forward("", 2 * width, width)
        return latent | _experts(experts, inner, width) | _feed_forward("_shexp", inner, width)

    return build(path, "deepseek2", sizes, shapes, width=width, **options)


def mamba(path, *, width=WIDTH, **options):
    """A recurrent model, in which the input of ssm_dt is a view with gaps between its rows."""
    inner, state, rank = 2 * width, 16, 32
    sizes = {"ssm_conv_kernel": 4, "ssm_inner_size": inner, "ssm_state_size": state}
    sizes |= {"ssm_time_step_rank": rank, "head_count": 0, "feed_forward_length": 0}
    shapes = {"ssm_in": (2 * inner, width), "ssm_conv1d": (inner, 4), "ssm_dt": (inner, rank)}
    shapes |= {"ssm_x": (rank + 2 * state, inner), "ssm_out": (width, inner)}

    def finish(tensors):
        for name in [name for name in tensors if name.endswith("ffn_norm.weight")]:
            del tensors[name]
            block, ones = name.removesuffix("ffn_norm.weight"), np.ones(inner, np.float32)
            tensors[f"{block}ssm_a"] = -np.ones((inner, state), np.float32)
            tensors[f"{block}ssm_d"] = ones
            tensors[f"{block}ssm_conv1d.bias"] = tensors[f"{block}ssm_dt.bias"] = ones / 10

    return build(path, "mamba", sizes, lambda layer: shapes, width=width, alter=finish, **options)


def llama_8b(path, layers=32):
    """With the shapes of Llama 3 8B, for timing. Its layers share their matrices until written."""
    width, inner = 4096, 14336
    shapes = attention(width) | _feed_forward("", inner, width)
    shapes |= dict.fromkeys(("attn_k", "attn_v"), (1024, width))

    def add_matrices(tensors):
        random = np.random.default_rng(1)
        for name in ("token_embd.weight", "output.weight"):
            tensors[name] = truncated(tensors[name])
        for name, shape in shapes.items():
            weights = truncated(random_weights(random, shape))
            tensors |= {f"blk.{layer}.{name}.weight": weights for layer in range(layers)}

    sizes = {"head_count_kv": 8, "feed_forward_length": inner}
    options = {"weight_type": "BF16", "width": width, "layers": layers, "vocabulary_size": 128256}
    return build(path, "llama", sizes, lambda layer: {}, alter=add_matrices, **options)


def build(
    path,
    architecture,
    sizes,
    layer_shapes,
    *,
    weight_type="F32",
    width=WIDTH,
    layers=2,
    vocabulary_size=512,
    seed=0,
    context_length=2048,
    chat_template=CHAT_TEMPLATE,
    add_bos=True,
    tied=False,
    settings=None,
    alter=None,
):
    """Writes a model whose layer number `i` has the weights `layer_shapes(i)`.

    weight_type: "F32", "F16" or "BF16".
    chat_template: None for a model without one.
    tied: the embeddings serve as the output head too.
    settings: more metadata, keyed by GGUFWriter's `add_*` methods: {"add_eos_token": True}.
    alter: called with the dict of float32 tensors by name; it may change, add or delete some.
    """
    shapes = {"token_embd": (vocabulary_size, width), "output_norm": (width,)}
    if not tied:
        shapes["output"] = (vocabulary_size, width)
    for layer in range(layers):
        block = {"attn_norm": (width,), "ffn_norm": (width,)} | layer_shapes(layer)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    random = np.random.default_rng(seed)
    tensors = {f"{name}.weight": random_weights(random, shape) for name, shape in shapes.items()}
    # Tokens, not the blocks' outputs, should dominate the residual, or routing collapses.
    tensors["token_embd.weight"] *= 4 if tied else np.sqrt(width)
    if alter:
        alter(tensors)

    metadata = {
        "name": f"tiny {architecture}",
        "block_count": layers,
        "context_length": context_length,
        "embedding_length": width,
        "feed_forward_length": 2 * width,
        "head_count": _heads(width),
        "layer_norm_rms_eps": 1e-5,
        "add_bos_token": add_bos,
    }
    if chat_template is not None:
        metadata["chat_template"] = chat_template
    writer = gguf.GGUFWriter(path, architecture)
    convert.add_settings(writer, metadata | _tokenizer(vocabulary_size) | sizes | (settings or {}))
    convert.write(writer, tensors.items(), weight_type)
    return path


def random_weights(random, shape):
    values = random.standard_normal(shape, dtype=np.float32)
    if len(shape) == 1:
        # Uneven norms make some columns matter more than others, as in a trained model.
        return np.exp(values * 0.5 - 0.25)
    return values / np.float32(np.sqrt(shape[-1]))


def truncated(values):
    """To BF16, which for large tensors is much quicker than rounding."""
    return (values.view(np.uint32) >> 16).astype(convert.DTYPES["BF16"])


def _heads(width):
    return max(HEADS, width // 128)


def _grouped(width):
    return {"head_count_kv": _heads(width) // 2}


def _feed_forward(suffix, inner, width, *stack):
    return {
        f"ffn_gate{suffix}": (*stack, inner, width),
        f"ffn_up{suffix}": (*stack, inner, width),
        f"ffn_down{suffix}": (*stack, width, inner),
    }


def _experts(count, inner, width):
    return {"ffn_gate_inp": (count, width)} | _feed_forward("_exps", inner, width, count)


def _tokenizer(size):
    # GPT-2's alphabet: a visible Latin-1 character stands for itself, the rest count on from 256.
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    alphabet = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    fillers = [f"filler{index}" for index in range(256 + len(CONTROL_TOKENS), size)]
    normal, control = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    return {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "gpt-2",
        "token_list": [*alphabet, *CONTROL_TOKENS, *fillers],
        "token_types": [normal] * 256 + [control] * len(CONTROL_TOKENS) + [normal] * len(fillers),
        # The engine insists on a merge; these two bytes never occur in UTF-8.
        "token_merges": ["\xfe \xff"],
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
