import hashlib
import os
import random

import pytest

from imatrix.store import digests
from tests.support.runs import flip_a_bit


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_WORTH_REMEMBERING", 0)
    monkeypatch.setenv("IMATRIX_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "file").write_bytes(random.Random(0).randbytes(3_000_001))
    return path


def test_spans_have_the_digests_of_their_bytes(path):
    chance, data = random.Random(1), path.read_bytes()
    spans = [(chance.randrange(len(data)), chance.randrange(len(data))) for _ in range(20)]
    expected = [hashlib.sha256(data[start:][:length]).hexdigest() for start, length in spans]
    assert digests.of_spans(path, spans) == expected


def test_a_file_is_read_once_until_it_changes_even_if_its_time_is_set_back(path, monkeypatch):
    first, before = digests.of_file(path), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(digests, "of_spans")
        assert digests.of_file(path) == first
    flip_a_bit(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.of_file(path) == hashlib.sha256(path.read_bytes()).hexdigest() != first


def test_a_remembered_digest_that_is_damaged_is_computed_again(path):
    expected = digests.of_file(path)
    flip_a_bit(next(path.parent.glob("cache/digests-*")), -1)
    assert digests.of_file(path) == expected
