"""Folders laid out as the kernel shows cgroups to a job."""

import builtins
import sys

import pytest
from torch.utils.data import DataLoader

from lightning_memguard import HostGuard
from lightning_memguard.probes import host
from lightning_memguard.probes.cgroup import JobMemory, job_memory
from lightning_memguard.probes.process import MachineMemory
from lightning_memguard.units import GIB
from tests.host.data import Rows
from tests.host.tools import Model
from tests.support.trainers import quiet_trainer

NO_LIMIT_V1 = 9223372036854771712
OTHER_MOUNTS = (
    "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
    "37 36 0:33 / /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
)


def mount_v1(shown="/"):
    return f"40 36 0:36 {shown} /sys/fs/cgroup/memory rw,relatime - cgroup cgroup rw,memory\n"


def mount_v2(folder="/sys/fs/cgroup"):
    return f"30 24 0:26 / {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def v1(limit=NO_LIMIT_V1, usage=GIB, inactive=0, kills=0, inherited=None):
    return {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": usage,
        "memory.stat": f"inactive_file 1\nhierarchical_memory_limit {inherited or limit}\n"
        f"total_inactive_file {inactive}",
        "memory.oom_control": f"oom_kill_disable 0\nunder_oom 0\noom_kill {kills}",
    }


def v2(limit="max", usage=GIB, inactive=0, kills=0):
    return {
        "memory.max": limit,
        "memory.current": usage,
        "memory.stat": f"anon 5\ninactive_anon 7\ninactive_file {inactive}",
        "memory.events": f"low 0\nhigh 0\nmax 4\noom 9\noom_kill {kills}\noom_group_kill 8",
    }


def with_stat(files, **gib):
    """A cgroup's files, with more fields in its memory.stat."""
    fields = "".join(f"\n{name} {size * GIB}" for name, size in gib.items())
    return files | {"memory.stat": files["memory.stat"] + fields}


def lay_out(root, membership, mounts, cgroups):
    files = {"proc/self/cgroup": membership, "proc/self/mountinfo": OTHER_MOUNTS + mounts}
    for folder, contents in cgroups.items():
        files |= {f"sys/fs/cgroup/{folder}/{name}": f"{text}\n" for name, text in contents.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


JOB = "system.slice/slurmstepd.scope/job_7"
POD = "kubepods.slice/pod1.slice"
CASES = {
    "Docker on v2": (
        *("0::/\n", mount_v2(), {"": v2(8 * GIB, 5 * GIB, 2 * GIB, kills=1)}),
        JobMemory(8 * GIB, 3 * GIB, 1),
    ),
    "Docker on v1, whose mount starts at the container": (
        *("4:memory:/docker/abc\n", mount_v1("/docker/abc"), {"memory": v1(8 * GIB, 5 * GIB, GIB)}),
        JobMemory(8 * GIB, 4 * GIB, 0),
    ),
    "a hybrid host, with memory on v1": (
        "5:cpu,cpuacct:/other\n4:memory:/job\n0::/job\n",
        mount_v2("/sys/fs/cgroup/unified") + mount_v1(),
        {"memory": v1(), "memory/job": v1(2 * GIB), "unified/job": {"cgroup.procs": 1}},
        JobMemory(2 * GIB, GIB, 0),
    ),
    "Kubernetes on v2, where the pod is tighter than the container": (
        f"0::/{POD}/cri-containerd:abc.scope\n",
        mount_v2(),
        {
            "kubepods.slice": v2(60 * GIB, 30 * GIB),
            POD: v2(4 * GIB, 3 * GIB),
            f"{POD}/cri-containerd:abc.scope": v2(6 * GIB),
        },
        JobMemory(4 * GIB, 3 * GIB, 0),
    ),
    "Kubernetes on v1, which hides the pod": (
        *("4:memory:/pod/abc\n", mount_v1("/pod/abc"), {"memory": v1(inherited=4 * GIB)}),
        JobMemory(4 * GIB, GIB, 0),
    ),
    "Slurm on v2, where job and step have the same limit and the task none": (
        f"0::/{JOB}/step_0/task_0\n",
        mount_v2(),
        {
            JOB: v2(16 * GIB, 9 * GIB, kills=2),
            f"{JOB}/step_0": v2(16 * GIB, 5 * GIB),
            f"{JOB}/step_0/task_0": v2(),
        },
        JobMemory(16 * GIB, 9 * GIB, 2),
    ),
    "Slurm on v1, which counts a kill in the task": (
        "4:memory:/slurm/job_7/task_0\n",
        mount_v1(),
        {
            "memory": v1(usage=50 * GIB),
            "memory/slurm/job_7": v1(16 * GIB, 9 * GIB),
            "memory/slurm/job_7/task_0": v1(kills=1, inherited=16 * GIB),
        },
        JobMemory(16 * GIB, 9 * GIB, 1),
    ),
    "a path outside the cgroup namespace": (
        *("0::/../other\n", mount_v2(), {"": v2(8 * GIB)}),
        JobMemory(8 * GIB, GIB, 0),
    ),
    "a mount point with a space": (
        *("0::/\n", mount_v2(r"/sys/fs/cgroup/a\040b"), {"a b": v2(8 * GIB)}),
        JobMemory(8 * GIB, GIB, 0),
    ),
    "more cache than use": (
        *("0::/\n", mount_v2(), {"": v2(8 * GIB, GIB, 2 * GIB)}),
        JobMemory(8 * GIB, 0, 0),
    ),
    "a dataset in the active file cache on v2, with its directory entries": (
        "0::/\n",
        mount_v2(),
        {"": with_stat(v2(64 * GIB, 63 * GIB, 3 * GIB), active_file=52, slab_reclaimable=2)},
        JobMemory(64 * GIB, 6 * GIB, 0),
    ),
    "active file cache on v1, of which some waits to be written": (
        "4:memory:/\n",
        mount_v1(),
        {
            "memory": with_stat(
                v1(64 * GIB, 63 * GIB, 3 * GIB),
                active_file=1,
                total_active_file=54,
                total_dirty=3,
                total_writeback=1,
            )
        },
        JobMemory(64 * GIB, 10 * GIB, 0),
    ),
    "a checkpoint that is being written": (
        "0::/\n",
        mount_v2(),
        {"": with_stat(v2(8 * GIB, 8 * GIB, 5 * GIB), active_file=1, file_dirty=4)},
        JobMemory(8 * GIB, 3 * GIB, 0),
    ),
    "shared memory, which counts as file but cannot be dropped": (
        *("0::/\n", mount_v2(), {"": with_stat(v2(8 * GIB, 7 * GIB), file=6, shmem=6)}),
        JobMemory(8 * GIB, 7 * GIB, 0),
    ),
    "memory.high of an ancestor, below memory.max": (
        "0::/user/job\n",
        mount_v2(),
        {"user": v2(usage=3 * GIB) | {"memory.high": 4 * GIB}, "user/job": v2(8 * GIB)},
        JobMemory(4 * GIB, 3 * GIB, 0, throttles=True),
    ),
    "memory.high equal to memory.max": (
        *("0::/\n", mount_v2(), {"": v2(8 * GIB) | {"memory.high": 8 * GIB}}),
        JobMemory(8 * GIB, GIB, 0),
    ),
    "no limit on v2": ("0::/user.slice\n", mount_v2(), {"user.slice": v2()}, None),
    "no limit on v1": ("4:memory:/\n", mount_v1(), {"memory": v1()}, None),
    "no mount": ("0::/\n", "", {}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_comes_with_its_own_working_set(tmp_path, case):
    *layout, expected = CASES[case]
    assert job_memory(lay_out(tmp_path, *layout)) == expected


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert job_memory(tmp_path) is None


def test_a_limit_that_is_set_in_mid_run_is_seen(tmp_path):
    assert job_memory(lay_out(tmp_path, "0::/\n", mount_v2(), {"": v2()})) is None
    lay_out(tmp_path, "0::/\n", mount_v2(), {"": v2(4 * GIB, 2 * GIB)})
    assert job_memory(tmp_path) == JobMemory(4 * GIB, 2 * GIB, 0)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (with_stat(v2(64 * GIB, 63 * GIB, 3 * GIB), active_file=54), None),
        (with_stat(v2(64 * GIB, 63 * GIB), active_file=2), "kills it"),
        (v2(usage=63 * GIB) | {"memory.high": 64 * GIB}, "throttles it"),
    ],
)
def test_a_job_is_stopped_for_its_own_memory_and_not_for_cache(files, words, tmp_path, monkeypatch):
    root = lay_out(tmp_path / "root", "0::/\n", mount_v2(), {"": files})
    monkeypatch.setattr(host, "job_memory", lambda: job_memory(root))
    monkeypatch.setattr(host, "machine_memory", lambda: MachineMemory(512 * GIB, 400 * GIB))
    guard = HostGuard(stop=True)
    trainer = quiet_trainer(guard)
    trainer.fit(Model(), DataLoader(Rows(8)))
    assert trainer.global_step == (1 if words else 8)
    assert [words in event.message for event in guard.events] == ([True] if words else [])


def test_no_file_is_opened_on_windows(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(builtins, "open", None)
        assert job_memory(tmp_path) is None
