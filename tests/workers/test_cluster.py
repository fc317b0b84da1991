"""On real Ray clusters, which listen on loopback alone."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import psutil
import pytest

import imatrix
from imatrix.errors import EngineError, MismatchError, ModelError, OptionError
from imatrix.formats.model import read_model
from imatrix.options.collect import CollectOptions
from imatrix.options.run import RunOptions
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.session import Session
from imatrix.workers import cluster
from imatrix.workers.machine import Machine
from imatrix.workers.messages import Call
from tests.release import test_run as releases
from tests.support.nodes import Node

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray's clusters need Linux")

SMALL = {"ctx_size": 64, "matmul": "ggml"}


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    # Not tmp_path, which is too long for the sockets that Ray keeps there.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        for name, value in {**cluster.ENVIRONMENT, **token, "RAY_TMPDIR": folder}.items():
            patch.setenv(name, value)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="module")
def head(private_ray, tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("head"))
    yield node
    node.kill()


@pytest.fixture(scope="module")
def other_nodes(head):
    nodes = []
    yield nodes
    for node in nodes:
        node.kill()


@pytest.fixture
def second(head, other_nodes, tmp_path_factory):
    """Shared, until a test kills it."""
    if not other_nodes or not other_nodes[-1].alive:
        other_nodes.append(Node(tmp_path_factory.mktemp("second"), head.address))
    return other_nodes[-1]


@pytest.fixture(scope="module")
def lines(text_file):
    return [line for line in text_file.read_text("utf-8")[:6000].splitlines() if line.strip()]


@pytest.fixture(scope="module")
def single(moe_model, lines):
    return imatrix.collect(moe_model, texts=lines, workers=1, **SMALL)


def assert_equal(result, expected):
    assert result.chunk_count == expected.chunk_count > 10
    assert result.keys() == expected.keys()
    for name, entry in expected.items():
        np.testing.assert_array_equal(result[name].counts, entry.counts)
        np.testing.assert_allclose(result[name].squares, entry.squares, rtol=1e-6)


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def command_line(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def engines(*nodes):
    return [p for node in nodes for p in node.processes() if "worker.serve()" in command_line(p)]


def ended(processes):
    return not any(map(command_line, processes))  # A zombie has none.


def test_an_interrupted_command_leaves_nothing_running_and_resumes(
    head, second, moe_model, text_file, cli, tmp_path
):
    output, text = tmp_path / "out.gguf", tmp_path / "text.txt"
    text.write_text(text_file.read_text("utf-8")[:12_000], "utf-8")
    args = ["collect", "-m", moe_model, "-f", text, "-c", 64, "--matmul", "ggml", "-o", output]
    args = [*map(str, args), "--ray", head.address, "--json"]
    command = [sys.executable, "-m", "imatrix", *args]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        eventually(lambda: output.exists() or run.poll() is not None)
        working = engines(head, second)
        helpers = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGINT)
        stopped = json.loads(run.communicate()[0])
    assert (run.returncode, stopped["stopped"], len(working)) == (130, "signal", 2)
    eventually(lambda: ended(working + helpers))

    resumed = cli(*args, "--resume")
    assert 0 < stopped["chunks"] < json.loads(resumed.stdout)["chunks"]
    assert f"Resuming after {stopped['chunks']} chunks" in resumed.stderr
    assert_equal(imatrix.load(output), imatrix.collect(moe_model, text, **SMALL))


@pytest.mark.parametrize("impostor", [False, True])
def test_a_node_without_the_model_is_named_before_work_starts(
    head, second, moe_model, dense_model, monkeypatch, impostor
):
    shutil.copy(moe_model, head.folder / f"{impostor}.gguf")
    if impostor:
        shutil.copy(dense_model, second.folder / f"{impostor}.gguf")
    monkeypatch.chdir(head.folder)
    kind, cause = (MismatchError, "another model") if impostor else (ModelError, "Every node")
    with pytest.raises(kind, match=rf"node 127\.0\.0\.1 \({second.id[:8]}\).*{cause}"):
        # One path, which leads to another folder on each node.
        imatrix.collect(f"/proc/self/cwd/{impostor}.gguf", ray=head.address)


def test_all_nodes_stream_if_one_must_and_a_node_may_die_midway(
    head, second, moe_model, lines, single, monkeypatch, caplog
):
    inspect, run = cluster.Cluster._inspect, Session.run
    windows = []

    def with_one_small_node(self, *args):
        inspect(self, *args)
        self.machines[1] = Machine(1, needs.beside_window(1) + 2 * needs.window)

    def killing_in_the_second_window(self, tasks):
        windows.append(len(self.group.workers))
        for count, result in enumerate(run(self, tasks)):
            if (len(windows), count) == (2, 5):
                second.kill()
            yield result

    options = RunOptions(**SMALL, workers=1)
    with Session(options) as session:
        session.open(ModelSpec(read_model(moe_model), options))
        needs = session.needs()
    monkeypatch.setattr(cluster.Cluster, "_inspect", with_one_small_node)
    monkeypatch.setattr(Session, "run", killing_in_the_second_window)
    assert_equal(imatrix.collect(moe_model, texts=lines, ray=head.address, **SMALL), single)
    assert windows[:3] == [2, 2, 1]
    assert caplog.text.count(f"lost node 127.0.0.1 ({second.id[:8]})") == 1


def test_a_node_that_does_not_share_a_releases_folder_makes_no_files(
    head, second, tmp_path, monkeypatch, caplog
):
    model = releases.tiny(tmp_path / "Tiny.gguf")
    imatrix.collect(model, output=tmp_path / "given.gguf", ctx_size=64, chunks=2, threads=1)
    options = releases.SMALL | {"imatrix": tmp_path / "given.gguf", "ray": head.address}
    stages = set()
    monkeypatch.chdir(head.folder)
    # One path, which leads to another folder on each node.
    imatrix.release(
        model, "/proc/self/cwd/out", releases.TYPES, progress=lambda r: stages.add(r[0]), **options
    )
    assert f"({second.id[:8]}) makes no files, since it cannot write to" in caplog.text
    assert stages == {"Evaluating", "Quantizing on Ray"}
    assert len(list(head.folder.glob("out/Tiny-Q*.gguf"))) == 2


def test_a_release_has_the_same_files_though_a_node_dies_while_it_refines(
    head, second, text_file, tmp_path, monkeypatch, caplog
):
    def folders_in_use():
        with contextlib.suppress(psutil.Error):
            files = [Path(file.path) for each in engines(second) for file in each.open_files()]
            return [file.parent for file in files if file.name.endswith(".node.lock")]
        return []

    def kill_after_its_first_save(report):
        if report.description == "Refining on Ray" and second.alive:
            eventually(folders_in_use)
            [folder] = folders_in_use()
            eventually(lambda: any(folder.glob("*.checkpoint/state.json")))
            second.kill()

    caplog.set_level("INFO")
    monkeypatch.chdir(tmp_path)
    releases.tiny(tmp_path / "Tiny.gguf", layers=4)
    shutil.copy(text_file, "text.txt")
    Path("release.toml").write_text(
        'model = "Tiny.gguf"\nfiles = ["text.txt"]\n'
        'file = [{type = "Q4_0"}, {type = "Q8_0"}, {type = "Q4_0", refine = true},'
        ' {type = "Q5_0", refine = true}]'
    )
    options = releases.SMALL | {"config": "release.toml"}
    alone = imatrix.release(output="alone", **options)
    shared = imatrix.release(
        output="shared", ray=head.address, progress=kill_after_its_first_save, **options
    )
    assert f"lost node 127.0.0.1 ({second.id[:8]})" in caplog.text
    assert "Resuming after" in caplog.text and "makes no files" not in caplog.text
    for ours, theirs in zip(shared.models, alone.models, strict=True):
        assert Path(ours.path).read_bytes() == Path(theirs.path).read_bytes()
    assert shared.card.read_text("utf-8") == alone.card.read_text("utf-8")
    assert not [path for path in Path("shared/.imatrix").iterdir() if path.is_dir()]


def test_a_node_killed_midway_changes_nothing(head, second, moe_model, lines, single, caplog):
    def texts():
        yield from lines[: len(lines) // 2]
        assert len(engines(head)) == len(engines(second)) == 1
        second.kill()
        yield from lines[len(lines) // 2 :]

    assert_equal(imatrix.collect(moe_model, texts=texts(), ray=head.address, **SMALL), single)
    assert second.id[:8] in caplog.text


def test_a_node_with_gpus_gets_an_actor_for_each_and_may_die_while_loading(
    head, moe_model, lines, single, tmp_path, monkeypatch, caplog
):
    # Ray takes a node's word for its GPUs, and the engine runs on the CPU if it finds none.
    nodes = [Node(tmp_path, head.address, cpus=count, gpus=count) for count in (2, 1)]
    load = Session.load

    def after_a_loss(self):
        assert [len(engines(node)) for node in (head, *nodes)] == [0, 2, 1]
        nodes[0].kill()
        load(self)

    monkeypatch.setattr(Session, "load", after_a_loss)
    try:
        options = {"ray": head.address, "split_mode": "none", **SMALL}
        assert_equal(imatrix.collect(moe_model, texts=lines, **options), single)
    finally:
        for node in nodes:
            node.kill()
    assert nodes[0].id[:8] in caplog.text


def test_the_callers_connection_is_used_and_stays_and_busy_cpus_are_refused(head, moe_model):
    script = """if True:
        import sys, ray, imatrix
        ray.init(sys.argv[1])
        print(imatrix.collect(sys.argv[2], ray="auto", chunks=3, ctx_size=64).chunk_count)
        hog = ray.remote(num_cpus=1)(type("Hog", (), {"ready": lambda self: "ready"}))
        hogs = [hog.remote() for _ in range(int(ray.cluster_resources()["CPU"]))]
        print(*{ray.get(one.ready.remote()) for one in hogs})
        while ray.available_resources().get("CPU"):
            pass
        imatrix.collect(sys.argv[2], ray="auto")
    """
    command = [sys.executable, "-c", script, head.address, moe_model]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if line in ("3", "ready")]
    assert lines == ["3", "ready"], done.stderr
    assert "has no free CPU" in done.stderr


def test_a_local_cluster_keeps_to_loopback_and_leaves_no_trace(
    moe_model, lines, single, monkeypatch, capfd
):
    for name in (*cluster.ENVIRONMENT, "RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
        monkeypatch.delenv(name)

    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return dict(os.environ), handlers, sys.excepthook, list(sys.path), os.getpgrp()

    before, earlier = state(), set(psutil.Process().children(recursive=True))
    with imatrix.Collector(moe_model, ray="local", threads=1, **SMALL) as collector:
        for line in lines:
            collector.add_text(line)
        started = set(psutil.Process().children(recursive=True)) - earlier
        commands = " ".join(map(command_line, started))
        hosts = set()
        for process in started:
            with contextlib.suppress(psutil.Error):
                for link in process.net_connections():
                    hosts |= {
                        end.ip.removeprefix("::ffff:") for end in (link.laddr, link.raddr) if end
                    }
    assert_equal(collector.result(), single)
    assert "gcs_server" in commands and "dashboard.py" not in commands
    assert hosts == {"127.0.0.1"}
    assert state() == before
    assert capfd.readouterr().out == ""
    eventually(lambda: ended(started))


def test_a_local_cluster_does_not_outlive_a_killed_command(moe_model, text_file, tmp_path):
    output = tmp_path / "out.gguf"
    args = ["collect", "-m", moe_model, "-f", text_file, "-c", "32", "-t", "1", "-o", output]
    with subprocess.Popen([sys.executable, "-m", "imatrix", *args, "--ray", "local"]) as run:
        eventually(lambda: output.exists() or run.poll() is not None)
        started = psutil.Process(run.pid).children(recursive=True)
        assert "gcs_server" in " ".join(map(command_line, started))
        run.kill()
    eventually(lambda: ended(started), seconds=15)


def test_an_address_where_nothing_listens_is_refused(moe_model):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(EngineError, match=r"No Ray cluster answers at 127\.0\.0\.1"):
            imatrix.collect(moe_model, ray=f"127.0.0.1:{deaf.getsockname()[1]}")


def test_an_address_where_something_else_listens_is_given_up(moe_model, monkeypatch):
    monkeypatch.setattr(cluster, "JOINING", 1)
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(EngineError, match="did not connect"),
    ):
        imatrix.collect(moe_model, ray=f"127.0.0.1:{mute.getsockname()[1]}")


@pytest.mark.parametrize("address", ["", "localhost", "localhost:x", "ray://localhost:1", True])
def test_what_is_no_address_is_refused_with_the_forms_that_are(moe_model, address):
    with pytest.raises(OptionError, match="local, auto or a head's HOST:PORT"):
        imatrix.collect(moe_model, ray=address)


def test_without_ray_the_package_is_named(moe_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(OptionError, match="pip install 'ray>="):
        imatrix.collect(moe_model, ray="local")


def test_rays_threads_of_one_core_count_as_one(head, moe_model, monkeypatch):
    ask = cluster.Cluster.ask

    def with_two_threads_a_core(self, actor, request):
        answer = ask(self, actor, request)
        if Call.of(request).method == "inspect":
            answer.result()
            (answer := Future()).set_result((Machine(8, 1 << 30), 2))
        return answer

    monkeypatch.setattr(cluster.Cluster, "ask", with_two_threads_a_core)
    node = Node(head.folder, head.address, cpus=8)
    try:
        with contextlib.closing(cluster.Cluster([], CollectOptions(ray=head.address))) as found:
            assert max(machine.cores for machine in found.machines) == 4
    finally:
        node.kill()


def test_rays_private_functions_are_still_there():
    program = """if True:
        import inspect, ray._private.node as node, ray._private.services as services, ray
        assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
        assert "fate_share" in inspect.signature(services.start_reaper).parameters
        inspect.signature(ray._private.state.available_resources_per_node).bind()
    """
    subprocess.run([sys.executable, "-c", program], check=True)
