import pytest

from imatrix.options.engine import EngineOptions
from imatrix.options.run import RunOptions
from imatrix.workers import machine
from imatrix.workers.machine import Machine

VERSION_2 = {
    "proc/self/cgroup": "0::/jobs/one",
    "sys/fs/cgroup/jobs/memory.max": "1000",
    "sys/fs/cgroup/jobs/memory.current": "700",
    "sys/fs/cgroup/jobs/memory.stat": "anon 400\nactive_file 100\ninactive_file 200",
    "sys/fs/cgroup/jobs/one/memory.max": "max",
    "sys/fs/cgroup/jobs/one/cpu.max": "50000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/one\n3:cpu:/one",
    "sys/fs/cgroup/memory/one/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/one/memory.usage_in_bytes": "700",
    "sys/fs/cgroup/memory/one/memory.stat": "total_active_file 100\ntotal_inactive_file 200",
    "sys/fs/cgroup/cpu/one/cpu.cfs_quota_us": "100000",
    "sys/fs/cgroup/cpu/one/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_container_offers_its_limit_less_what_it_uses_besides_the_page_cache(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert Machine.here(tmp_path) == Machine(cores=1, memory=600)
    assert Machine.here(tmp_path / "elsewhere").memory > 1 << 20


@pytest.mark.parametrize(
    ("system", "files", "engine", "expected"),
    [
        ("Linux", ["dev/nvidia0", "lib/libggml-cuda.so"], {}, True),
        ("Linux", ["dev/dri/renderD128", "bin/libggml-vulkan.so"], {}, True),
        ("Darwin", ["lib/libggml-metal.dylib"], {}, True),
        ("Linux", [], {"rpc": "127.0.0.1:1"}, True),
        ("Linux", ["dev/nvidia0", "lib/libggml-cuda.so"], {"device": "none"}, False),
        ("Linux", ["dev/nvidia0", "lib/libggml-blas.so"], {}, False),
        ("Linux", ["lib/libggml-vulkan.so"], {}, False),
    ],
)
def test_a_gpu_is_expected_where_the_machine_and_the_build_both_have_one(
    tmp_path, monkeypatch, system, files, engine, expected
):
    for name in ["lib/libllama.so", "include/llama.h", *files]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setattr(machine.platform, "system", lambda: system)
    monkeypatch.delenv("GGML_BACKEND_PATH", raising=False)
    options = RunOptions(llama_cpp=tmp_path, engine=EngineOptions(**engine))
    assert machine.expects_gpu(options, tmp_path) == expected
