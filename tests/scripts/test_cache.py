import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cache import cached


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IMATRIX_DEV_CACHE", str(tmp_path))


def test_a_failed_build_leaves_nothing_and_is_tried_again(tmp_path):
    def fail(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("models/a", fail)
    assert not list((tmp_path / "models").iterdir())
    assert cached("models/a", lambda path: path.write_text("whole")).read_text() == "whole"


def test_concurrent_users_share_one_finished_build():
    builds = []

    def make(path):
        builds.append(path)
        path.write_text("half")
        time.sleep(0.05)
        path.write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: cached("a", make).read_text(), range(4)))
    assert seen == ["whole"] * 4
    assert len(builds) == 1
