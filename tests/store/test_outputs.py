import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

from imatrix.errors import OutputError
from imatrix.formats.file_kinds import TEXT
from imatrix.matrix import Imatrix
from imatrix.store.outputs import beside, claiming, replacing, replacing_together, scratch_folder
from tests.support.imatrices import Q, entry, written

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

    Imatrix({Q: entry(np.ones(2), 1)}).save(path := tmp_path / name)
    old = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OutputError, match=f"{name} cannot be written: File too large"):
            Imatrix({Q: entry(np.ones(1000), 1)}).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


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
    with pytest.raises(OutputError, match=cause), claiming(f"{tmp_path}/{name}", TEXT, [source]):
        pass


@posix
def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OutputError, match="is a pipe"), replacing(tmp_path / "pipe"):
        pass
    assert (tmp_path / "pipe").is_fifo()


def test_checking_an_output_leaves_nothing_behind(tmp_path):
    with claiming(tmp_path / ("n" * 255), TEXT, [tmp_path / "absent"]):
        pass
    assert list(tmp_path.iterdir()) == []


def test_what_a_killed_writer_left_goes_at_the_next_write(tmp_path):
    program = (
        "import os, sys; from imatrix.store.outputs import replacing\n"
        "with replacing(sys.argv[1]): os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "[a].gguf"])
    (leftover,) = tmp_path.glob("*.tmp")
    with replacing(tmp_path / "[a].gguf") as ours, replacing(tmp_path / "[a].gguf"):
        assert (leftover.exists(), ours.exists()) == (False, True)


@posix
def test_an_output_has_one_owner_under_any_name_until_that_ends_however(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    program = (
        "import sys; from imatrix.store.outputs import claiming\n"
        "with claiming(sys.argv[1], None): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "out"], **pipes) as owner:
        owner.stdout.readline()
        with pytest.raises(OutputError, match="another run"), claiming(tmp_path / "link", TEXT):
            pass
        owner.kill()
    with (
        claiming(tmp_path / "out", TEXT),
        pytest.raises(OutputError),
        claiming(tmp_path / "out", TEXT),
    ):
        pass
    assert [file.name for file in tmp_path.iterdir()] == ["link"]


def test_long_names_keep_their_neighbours_apart(tmp_path):
    first, second = (beside(tmp_path / ("é" * 126 + end), ".checkpoint") for end in "ab")
    first.mkdir(), second.mkdir()
    assert beside("a/b.gguf", ".checkpoint") == Path("a/b.gguf.checkpoint")


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a folder in memory")
def test_large_temporary_files_are_kept_out_of_memory(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", scratch_folder()], text=True)
    assert kind.strip() != "tmpfs"


def test_a_refused_run_leaves_the_owners_temporary_file(tmp_path, monkeypatch):
    """From another container, the owner's process does not seem to exist."""
    monkeypatch.setattr(psutil, "pid_exists", lambda _: False)
    with claiming(tmp_path / "out", TEXT), replacing(tmp_path / "out") as temporary:
        with pytest.raises(OutputError, match="another run"), claiming(tmp_path / "out", TEXT):
            pass
        assert temporary.exists()


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_a_set_that_is_half_replaced_lacks_its_first_file(tmp_path, monkeypatch, moves):
    parts, replace = [written(tmp_path / name, b"old") for name in "abc"], Path.replace
    allowed = iter(range(moves))

    def failing(self, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        replace(self, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(KeyboardInterrupt), replacing_together([parts]) as [files]:
        for file in files:
            file.write_bytes(b"new")
    assert sorted(tmp_path.iterdir()) == parts[1:]
