import os
import subprocess
import sys

import numpy as np
import pytest

from imatrix.errors import OutputError
from imatrix.formats.writing import check_writable, replacing
from imatrix.matrix import Imatrix
from tests.imatrices import Q, entry, written

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes or size limits")


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = written(tmp_path / "out", b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@posix
@pytest.mark.parametrize("name", ["out.gguf", "out.dat"])
@pytest.mark.parametrize("room", [50, 2000, 4000])
def test_running_out_of_room_is_an_error_that_leaves_the_old_file(tmp_path, name, room):
    import resource

    path = written(tmp_path / name, b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OutputError, match=f"{name} cannot be written: File too large"):
            Imatrix({Q: entry(np.ones(1000), 1)}).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@posix
def test_replacing_keeps_a_link_and_the_files_mode(tmp_path):
    target = written(tmp_path / "target", b"old")
    target.chmod(0o640)
    (tmp_path / "link").symlink_to(target)
    with replacing(tmp_path / "link") as temporary:
        temporary.write_bytes(b"new")
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o640)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("", "is a folder"), ("absent/out", "folder does not exist"), ("./in", "also an input")],
)
def test_an_output_that_cannot_work_is_refused_beforehand(tmp_path, name, cause):
    source = written(tmp_path / "in", b"input")
    with pytest.raises(OutputError, match=cause):
        check_writable(f"{tmp_path}/{name}", [source])


@posix
def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OutputError, match="is a pipe"), replacing(tmp_path / "pipe"):
        pass
    assert (tmp_path / "pipe").is_fifo()


def test_checking_an_output_leaves_nothing_behind(tmp_path):
    check_writable(tmp_path / ("n" * 200), [tmp_path / "absent"])
    assert list(tmp_path.iterdir()) == []


def test_what_a_killed_writer_left_goes_at_the_next_write(tmp_path):
    program = (
        "import os, sys; from imatrix.formats.writing import replacing\n"
        "with replacing(sys.argv[1]): os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "[a].gguf"])
    (leftover,) = tmp_path.iterdir()
    with replacing(tmp_path / "[a].gguf") as ours, replacing(tmp_path / "[a].gguf"):
        assert (leftover.exists(), ours.exists()) == (False, True)
