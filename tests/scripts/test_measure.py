import sys

import pytest

from scripts.benchmarks.measure import measure

# Both processes hold the same 200 MB after the fork, and the child adds 100 MB of its own.
FORKING = """
import os, time
shared = b"s" * 200_000_000
if os.fork():
    os.wait()
else:
    own = b"o" * 100_000_000
    time.sleep(1)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports proportional set size")
def test_memory_covers_children_and_counts_shared_pages_once():
    assert 300e6 < measure([sys.executable, "-c", FORKING]).peak_bytes < 350e6


def test_a_failed_command_is_an_error_not_a_time():
    with pytest.raises(RuntimeError, match="status 1:\nbroken"):
        measure([sys.executable, "-c", "raise SystemExit('broken')"])
