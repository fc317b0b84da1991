"""The memory and time of refining one layer with DeepSeek-V3's shapes and random weights.

    python -m scripts.benchmark_refining [--experts 8 256] [--chunks N]

It runs once for each number of experts. Memory is that of all processes, less the files that they
map, and needs Linux. The status is 1 if it passes 6 GB. 256 experts need 45 GB of disk.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from imatrix.store.outputs import scratch_folder
from tests.support import convert, random_models as models

WIDTH, INNER, HEADS, USED = 7168, 2048, 128, 8
LIMIT = 6e9
FEED_FORWARD = {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}


def stack(folder, experts, shape, random):
    """The experts of one tensor in BF16. They wait in a nameless file, as memory is too small."""
    with tempfile.TemporaryFile(dir=folder) as file:
        weights = np.memmap(file, convert.DTYPES["BF16"], "w+", shape=(experts, *shape))
    for expert in weights:
        expert[:] = models.random_weights(random, shape).view(np.uint32) >> 16
    return weights


def layer(path, experts):
    sizes = {"head_count": HEADS, "head_count_kv": 1, "q_lora_rank": 1536, "kv_lora_rank": 512}
    sizes |= {"key_length": 576, "value_length": 512, "rope_dimension_count": 64}
    sizes |= {"key_length_mla": 192, "value_length_mla": 128, "leading_dense_block_count": 0}
    sizes |= {"expert_count": experts, "expert_used_count": min(USED, experts)}
    sizes |= {"expert_shared_count": 1}
    sizes |= {"expert_feed_forward_length": INNER, "expert_weights_scale": 1.0}
    shapes = {
        "attn_q_a": (1536, WIDTH),
        "attn_q_a_norm": (1536,),
        "attn_q_b": (HEADS * 192, 1536),
        "attn_kv_a_mqa": (576, WIDTH),
        "attn_kv_a_norm": (512,),
        "attn_k_b": (HEADS, 512, 128),
        "attn_v_b": (HEADS, 128, 512),
        "attn_output": (WIDTH, HEADS * 128),
        "ffn_gate_inp": (experts, WIDTH),
    }
    shapes |= {f"{name}_shexp": shape for name, shape in FEED_FORWARD.items()}

    def add_experts(tensors):
        random = np.random.default_rng(1)
        for name, shape in FEED_FORWARD.items():
            tensors[f"blk.0.{name}_exps.weight"] = stack(path.parent, experts, shape, random)

    options = {"weight_type": "BF16", "width": WIDTH, "layers": 1, "alter": add_experts}
    return models.build(path, "deepseek2", sizes, lambda _: shapes, **options)


def refine(model, chunks):
    """Its seconds, its processes' seconds on a core, its most memory, and the experts left out."""
    words = ["quantize", model, "-o", model.with_name("out"), "--type", "Q4_K_M", "--refine"]
    words += ["--output-tensor-type", "bf16", "--chunks", chunks, "--json"]
    started, most, used = time.monotonic(), 0, {}
    with psutil.Popen(
        [sys.executable, "-m", "imatrix", *map(str, words)], stdout=subprocess.PIPE
    ) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                processes = [run, *run.children(recursive=True)]
                used |= {each.pid: sum(each.cpu_times()[:2]) for each in processes}
                sizes = [each.memory_info() for each in processes]
                most = max(most, sum(size.rss - size.shared for size in sizes))
            time.sleep(0.1)
        printed = run.stdout.read()
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, words)
    reasons = json.loads(printed)["refinement"]["standard"].get("blk.0.ffn_up_exps.weight", {})
    return time.monotonic() - started, sum(used.values()), most, sum(reasons.values())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--experts", type=int, nargs="+", default=(8, 256))
    parser.add_argument("--chunks", type=int, default=8)
    arguments, peaks = parser.parse_args(), []
    print("| Experts | Fitted | Seconds | Core-seconds | Memory, GB |\n|--:|--:|--:|--:|--:|")
    for experts in arguments.experts:
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
            model = layer(Path(folder, "model"), experts)
            seconds, work, most, left_out = refine(model, arguments.chunks)
        figures = f"{seconds:.0f} | {work:.0f} | {most / 1e9:.2f}"
        print(f"| {experts} | {experts - left_out} | {figures} |", flush=True)
        peaks.append(most)
    return int(max(peaks) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
