"""Feeds damaged files to the parsers of imatrices and of model headers.

    python -m scripts.fuzz [--seconds 600] [--seed 0]

A file must either be refused with an ImatrixError, or load into something that the rest of the
package can inspect, merge and save. Anything else is a finding, and its file is kept.
"""

import argparse
import logging
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from tests.support.fuzz import exercise, mutate, samples

SLOW_SECONDS = 1.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("error")
    logging.disable(logging.WARNING)
    chance = random.Random(options.seed)
    outcomes = Counter[str]()
    findings: set[str] = set()
    with tempfile.TemporaryDirectory() as folder:
        seeds = list(samples(Path(folder)).values())
        path = Path(folder, "case")
        end = time.monotonic() + options.seconds
        while time.monotonic() < end:
            path.write_bytes(mutate(chance.choice(seeds), chance))
            started = time.process_time()
            try:
                outcomes[exercise(path)] += 1
                assert time.process_time() - started < SLOW_SECONDS, "too slow"
            except Exception as finding:
                place = str(traceback.extract_tb(finding.__traceback__)[-1])
                if place not in findings:
                    findings.add(place)
                    kept = Path(f"finding-{options.seed}-{len(findings)}.bin")
                    kept.write_bytes(path.read_bytes())
                    print(f"{kept}:\n{traceback.format_exc()}", flush=True)
    print(f"{outcomes.total()} files {dict(outcomes)}, {len(findings)} findings")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
