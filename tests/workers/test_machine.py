import pytest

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
