import os
import signal
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

import tests.support.llama_tools
from imatrix.pipeline import checkpoint
from tests.support import random_models as models
from tests.support.llama_tools import Peer
from tests.support.real_models import prepare
from tests.support.text import write_text

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")

# What --quick runs: every command, and the tests that need no real model, GPU or cluster.
QUICK = (
    "analysis/", "formats/", "options/", "store/", "text/",
    "cli/test_every_command.py", "cli/test_files.py", "cli/test_flags.py", "cli/test_main.py",
    "check/test_mending.py", "collect/test_collector.py", "collect/test_convergence.py",
    "evaluate/test_bases.py", "pipeline/test_drivers.py", "plan/test_allocation.py",
    "quantize/test_batch.py", "release/test_card.py", "release/test_config.py",
    "test_diagnosis.py", "test_matrix.py", "test_units.py",
)  # fmt: skip
_SLOW_FIXTURES = {"smollm2", "gpt2", "minilm", "t5", "zoo"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="every command, in about three minutes")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        listed = (item for item in items if item.nodeid.removeprefix("tests/").startswith(QUICK))
        items[:] = [item for item in listed if _SLOW_FIXTURES.isdisjoint(item.fixturenames)]


@pytest.fixture(scope="session", autouse=True)
def nothing_inherited(tmp_path_factory):
    """A shell's & and nohup ignore signals, and users export settings: neither may reach a test."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.name == "posix":
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_IGN:
                signal.signal(number, lambda *_: None)  # Which a child gets as the default.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "")  # Readline exports it behind os.environ's back.
        for name in list(os.environ):
            if name.startswith("LLAMA_ARG_") or name in (
                "COLUMNS",
                "FORCE_COLOR",
                "RAY_ADDRESS",
                "IMATRIX_LLAMA_CPP",
            ):
                patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests from reading or changing what the user's own runs have cached."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMATRIX_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def saving_at_every_window():
    """Tests interrupt a run at its nth save, which no clock may decide."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "SHARE_OF_TIME", 1e9)
        yield


@pytest.fixture(scope="session")
def dense_model(tmp_path_factory):
    return models.dense(tmp_path_factory.mktemp("model") / "dense.gguf")


@pytest.fixture(scope="session")
def moe_model(tmp_path_factory):
    return models.moe(tmp_path_factory.mktemp("model") / "moe.gguf")


@pytest.fixture(scope="session")
def mla_model(tmp_path_factory):
    return models.mla(tmp_path_factory.mktemp("model") / "mla.gguf")


@pytest.fixture(scope="session")
def smollm2():
    return prepare("smollm2-bf16")


@pytest.fixture(scope="session")
def gpt2():
    return prepare("gpt2-f16")


@pytest.fixture(scope="session")
def minilm():
    return prepare("minilm-f16")


@pytest.fixture(scope="session")
def t5():
    return prepare("t5-f16")


@pytest.fixture(scope="session")
def peer():
    return Peer()


@pytest.fixture(scope="session")
def zoo():
    return tests.support.llama_tools.zoo()


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """Over 16 chunks of 512 tokens for SmolLM2, and about 100 for the tiny models."""
    return write_text(tmp_path_factory.mktemp("text") / "text.txt", 48_000)


@pytest.fixture(scope="session")
def cli():
    """Runs the command, capturing its output as text; keywords go to `subprocess.run`."""

    def run(*args, **options):
        command = [sys.executable, "-m", "imatrix", *map(str, args)]
        return subprocess.run(command, **{"capture_output": True, "encoding": "utf-8"} | options)

    return run


@pytest.fixture(scope="session")
def peer_imatrix(peer, text_file, tmp_path_factory):
    """Gives llama-imatrix's file for a model, made once."""
    made = {}

    def make(model, *arguments):
        if (model, arguments) not in made:
            output = tmp_path_factory.mktemp("imatrix") / "peer.gguf"
            small = "-t", 1, "-c", 128, "--chunks", 8
            made[model, arguments] = peer.collect(model, text_file, output, *small, *arguments)
        return made[model, arguments]

    return make


@pytest.fixture(scope="session")
def peer_accepts(peer, tmp_path_factory):
    """Whether llama-quantize really succeeds."""
    output = tmp_path_factory.mktemp("accepted") / "model.gguf"

    def run(imatrix, model, kind, *options):
        arguments = "--allow-requantize", *options, "--imatrix", imatrix, model, output, kind
        return peer.run("quantize", *arguments, check=False).returncode == 0

    return run


@pytest.fixture(scope="session")
def thin_model(tmp_path_factory):
    """One layer, for types that are slow to encode."""
    return models.dense(tmp_path_factory.mktemp("model") / "thin.gguf", layers=1)


@pytest.fixture(scope="module", autouse=True)
def _our_log():
    """An earlier file may have imported llama_cpp, which takes over the engine's log."""
    if library := sys.modules.get("imatrix.engine.abi.library"):
        library.llama.llama_log_set(library._log_callback, None)
