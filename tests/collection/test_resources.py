import pytest
from hypothesis import given
from hypothesis import strategies as st

from imatrix.collection import resources
from imatrix.collection.options import parse_size
from imatrix.collection.resources import Needs, divide, wanted_workers
from imatrix.errors import OptionError

GB = 1 << 30
LARGE = Needs(weights=100 * GB, sums=GB, parent=GB // 10, worker=GB, smallest_window=2 * GB)


@pytest.mark.parametrize(
    ("cores", "chunks", "workers"),
    [
        (1, None, 1),
        (2, None, 2),
        (2, 1, 1),
        (12, None, 12),
        (64, None, 16),
        (64, 5, 5),
        (24, 100, 12),
    ],
)
def test_workers_follow_the_cores_and_the_work(cores, chunks, workers):
    assert wanted_workers(cores, chunks) == workers


def test_less_memory_means_fewer_workers_with_more_threads():
    assert divide(64, 256 * GB, LARGE, 16, False) == resources.Division((4,) * 16)
    assert divide(64, 120 * GB, LARGE, 16, False) == resources.Division((16,) * 4)


def test_a_model_that_does_not_fit_is_streamed():
    division = divide(64, 64 * GB, LARGE, 16, False)
    assert len(division.threads) == 16
    assert division.room == 64 * GB - LARGE.parent - 3 * GB - 16 * GB


@given(st.integers(1, 128), st.integers(1, 300 * GB), st.booleans())
def test_a_division_fits_or_the_refusal_names_a_budget_that_does(cores, memory, insist):
    workers = wanted_workers(cores, None)
    try:
        division = divide(cores, memory, LARGE, workers, insist)
    except OptionError as refusal:
        least = parse_size(str(refusal).split()[-1].rstrip("."))
        assert least > memory
        division, memory = divide(cores, least, LARGE, workers, insist), least
        with pytest.raises(OptionError):
            divide(cores, least - GB, LARGE, workers, insist)
    count = len(division.threads)
    assert 0.9 * cores <= sum(division.threads) <= cores
    assert (division.room or LARGE.weights) + count * LARGE.worker < memory


def test_a_containers_limits_are_read_up_the_tree(tmp_path):
    files = {
        "proc/self/cgroup": "0::/jobs/one\n",
        "sys/fs/cgroup/jobs/memory.max": "1000\n",
        "sys/fs/cgroup/jobs/one/memory.max": "max\n",
        "sys/fs/cgroup/jobs/one/cpu.max": "150000 100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(resources._limits("memory.max", tmp_path)) == [[1000]]
    assert list(resources._limits("cpu.max", tmp_path)) == [[150000, 100000]]
    assert list(resources._limits("cpu.max", tmp_path / "elsewhere")) == []
