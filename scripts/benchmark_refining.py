"""The memory and time of refining one layer with DeepSeek-V3's shapes and random weights.

    python -m scripts.benchmark_refining [--experts 2 8] [--chunks N]

It runs once for each number of experts. Memory is that of all processes, less the files that they
map, and needs Linux. The status is 1 if it passes 6 GB.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from imatrix.formats.writing import scratch_folder
from scripts import random_models as models

WIDTH, INNER, HEADS, USED = 7168, 2048, 128, 2
LIMIT = 6e9


def layer(path, experts):
    sizes = {"head_count": HEADS, "head_count_kv": 1, "q_lora_rank": 1536, "kv_lora_rank": 512}
    sizes |= {"key_length": 576, "value_length": 512, "rope_dimension_count": 64}
    sizes |= {"key_length_mla": 192, "value_length_mla": 128, "leading_dense_block_count": 0}
    sizes |= {"expert_count": experts, "expert_used_count": USED, "expert_shared_count": 1}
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
    for suffix, stack in (("exps", (experts,)), ("shexp", ())):
        shapes[f"ffn_gate_{suffix}"] = shapes[f"ffn_up_{suffix}"] = (*stack, INNER, WIDTH)
        shapes[f"ffn_down_{suffix}"] = (*stack, WIDTH, INNER)
    options = {"weight_type": "BF16", "width": WIDTH, "layers": 1}
    return models.build(path, "deepseek2", sizes, lambda _: shapes, **options)


def refine(model, chunks):
    """Its seconds, its processes' seconds on a core, and its most memory."""
    words = ["quantize", model, "-o", model.with_name("out"), "--type", "Q4_K_M", "--refine"]
    words += ["--output-tensor-type", "bf16", "--chunks", chunks]
    started, most, used = time.monotonic(), 0, {}
    with psutil.Popen(
        [sys.executable, "-m", "imatrix", *map(str, words)], stdout=sys.stderr
    ) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                processes = [run, *run.children(recursive=True)]
                used |= {each.pid: sum(each.cpu_times()[:2]) for each in processes}
                sizes = [each.memory_info() for each in processes]
                most = max(most, sum(size.rss - size.shared for size in sizes))
            time.sleep(0.1)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, words)
    return time.monotonic() - started, sum(used.values()), most


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--experts", type=int, nargs="+", default=(2, 8))
    parser.add_argument("--chunks", type=int, default=1)
    arguments, peaks = parser.parse_args(), []
    print("| Experts | Seconds | Core-seconds | Memory, GB |\n|--:|--:|--:|--:|")
    for experts in arguments.experts:
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
            seconds, work, most = refine(layer(Path(folder, "model"), experts), arguments.chunks)
        print(f"| {experts} | {seconds:.0f} | {work:.0f} | {most / 1e9:.2f} |", flush=True)
        peaks.append(most)
    return int(max(peaks) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
