"""What a time depends on: the processor, its cores, and whether other work is using them."""

import platform
import re
import sys
from pathlib import Path

import psutil


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()


def processor() -> str:
    if sys.platform == "linux":
        described = Path("/proc/cpuinfo").read_text()
        if name := re.search(r"model name\s*: (.*)", described):
            features = re.findall(r"\b(?:avx2|avx512f|avx512_bf16|amx_bf16)\b", described)
            return " ".join([name[1], *sorted(set(features))])
    return platform.processor() or platform.machine()


def busy() -> bool:
    return psutil.cpu_percent(interval=0.5) > 20
