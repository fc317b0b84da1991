"""Collects from a model of every architecture, and checks the results against llama.cpp's tools.

With --vulkan it checks only the sums on a device, on Mesa's software driver.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import imatrix
from tests.support import architectures, builds
from tests.support.distances import FROM_CPU, FROM_HOST, largest_distance, pooled_distance
from tests.support.text import write_text


def examine_on_vulkan(model: Path) -> str:
    """On few tokens, since the driver is slow."""
    options = {"ctx_size": 16, "chunks": 1, "threads": 1, "matmul": "ggml"}
    with tempfile.TemporaryDirectory() as folder:
        text = write_text(Path(folder, "text.txt"), 4000)
        device = imatrix.collect(model, text, sums="device", **options)
        host = imatrix.collect(model, text, sums="host", **options)
        cpu = imatrix.collect(model, text, device="none", **options)
    from_host = largest_distance(device, host)
    from_cpu = np.max([pooled_distance(device[name], cpu[name]) for name in cpu])
    found = f"host {from_host:.0e}, CPU {from_cpu:.0e}"
    assert from_host < FROM_HOST and from_cpu < FROM_CPU, found
    return found


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="models (all)")
    parser.add_argument("--only", action="append", choices=architectures.STEPS, help="a step (all)")
    parser.add_argument("--jobs", type=int, default=2, help="models at a time (%(default)s)")
    parser.add_argument("--vulkan", action="store_true")
    arguments = parser.parse_args()
    known = architectures.models()
    if arguments.vulkan:
        os.environ.update(builds.software_vulkan(), GGML_BACKEND_PATH=str(builds.vulkan_backend()))

    def passes(name: str) -> bool:
        try:
            if arguments.vulkan:
                found = examine_on_vulkan(known[name])
            else:
                found = architectures.examine(known[name], arguments.only or architectures.STEPS)
        except (AssertionError, imatrix.ImatrixError, subprocess.CalledProcessError) as error:
            print(f"FAILED {name}: {error}", flush=True)
            return False
        print(f"ok     {name}: {found}", flush=True)
        return True

    with ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes = list(pool.map(passes, arguments.names or known))
    print(f"{outcomes.count(True)} passed, {outcomes.count(False)} failed")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
