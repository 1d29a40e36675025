"""The CPU and memory limits of containers and cluster jobs, read from a mock cgroup file system."""

import pytest

from fmri_tcca import parallel
from fmri_tcca.parameters import Scheduling
from fmri_tcca.study import executors
from fmri_tcca.workflow import limits

# The contents of /proc/self/cgroup.
V1_MEMBERSHIP = "4:memory:/other\n3:cpuset:/set\n2:cpu,cpuacct:/job/step\n0::/"
V2_MEMBERSHIP = "0::/job/step"


def make_v1_quota_files(cgroup_name, quota_us):
    """Return the contents, by relative path, of the cgroup v1 files that set `quota_us` per 50,000 µs."""
    return {f"cpu/{cgroup_name}/cpu.cfs_quota_us": quota_us, f"cpu/{cgroup_name}/cpu.cfs_period_us": 50_000}


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    """Simulate a machine with 8 cores, and return a function that writes its cgroup files."""
    membership_path = tmp_path / "membership"
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    monkeypatch.setattr(parallel, "PROCESS_CGROUP_FILE", membership_path)
    monkeypatch.setattr(parallel, "CGROUP_ROOT", tmp_path)

    def write_cgroup_files(membership, limit_files):
        """Write the process's `membership`, unless it is None, and the contents of `limit_files` by relative path."""
        if membership is not None:
            membership_path.write_text(f"{membership}\n")
        for relative_path, contents in limit_files.items():
            path = tmp_path / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{contents}\n")

    return write_cgroup_files


@pytest.mark.parametrize(
    ("membership", "limit_files", "expected_core_count"),
    [
        (None, {}, 8),
        (V2_MEMBERSHIP, {"job/step/cpu.max": "max 100000"}, 8),
        (V2_MEMBERSHIP, {"job/step/cpu.max": "1600000 100000"}, 8),
        (V2_MEMBERSHIP, {"job/step/cpu.max": "400000 100000", "job/cpu.max": "250000 100000"}, 3),
        (V2_MEMBERSHIP, {"cpu.max": "50000 100000"}, 1),
        (V1_MEMBERSHIP, make_v1_quota_files("job/step", -1) | make_v1_quota_files("job", 100_000), 2),
        (V1_MEMBERSHIP, make_v1_quota_files(".", 200_000), 4),
        (V1_MEMBERSHIP, make_v1_quota_files("other", 50_000) | make_v1_quota_files("set", 50_000), 8),
    ],
)
def test_lowest_cpu_quota_limits_core_count(mock_cgroups, membership, limit_files, expected_core_count):
    mock_cgroups(membership, limit_files)
    assert parallel.count_available_cores() == expected_core_count
    for scheduling in (Scheduling(), Scheduling(jobs=64), Scheduling(nprocs=64)):
        assert executors.count_usable_cores(scheduling) == expected_core_count


@pytest.mark.parametrize(
    ("membership", "limit_files"),
    [
        (V2_MEMBERSHIP, {"job/step/memory.max": "max", "job/memory.max": 2**20}),
        (V2_MEMBERSHIP, {"job/step/memory.high": "max", "job/memory.max": 2**21, "job/memory.high": 2**20}),
        (V1_MEMBERSHIP, {"memory/other/memory.limit_in_bytes": 2**20, "memory/job/memory.limit_in_bytes": 2**10}),
    ],
)
def test_process_cgroups_limit_available_memory(mock_cgroups, membership, limit_files):
    """Only the process's memory cgroup and its ancestors apply."""
    mock_cgroups(membership, limit_files)
    assert limits.get_available_memory() == 2**20
