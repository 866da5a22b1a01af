"""One seed of the benchmark's main scenarios, under glibc's default malloc settings."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "leaks.py"

LEAKS = [
    "outputs_with_ragged_batches",
    "running_total_with_saved_tensors",
    "metric_never_reset",
    "arrays_in_a_global_dict",
    "unclosed_figures",
    "validation_outputs",
    "prediction_outputs",
    "cache_in_the_workers",
    "copy_on_write_list",
    "descriptors_of_kept_batches",
    "native_allocations",
    "reference_cycles",
    "cleared_graphs_that_will_not_fit",
    "files_open_in_the_workers",
    "subprocesses_never_waited_for",
    "second_loader_in_a_cycle",
]
# Warm-up, jumps and caches are curves, which test_trend.py covers at less cost.
HEALTHY = [
    "bounded_deque",
    "memory_mapped_dataset",
    "workers_restarting_each_epoch",
    "validation_outputs_cleared",
]

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and glibc"),
    pytest.mark.timeout(900),
]


@pytest.fixture
def runs(tmp_path):
    file = tmp_path / "runs.json"
    command = [sys.executable, BENCHMARK, *LEAKS, *HEALTHY, "--seeds", "0", "--json", file]
    command.append("--ignore-shm")
    done = subprocess.run(command, capture_output=True, text=True)
    assert file.exists(), done.stdout + done.stderr
    return {run["name"]: run for run in json.loads(file.read_text())}


def test_every_leak_is_named_within_400_batches_and_healthy_runs_are_quiet(runs):
    assert {name: runs[name]["messages"] for name in HEALTHY} == {name: [] for name in HEALTHY}
    for name in LEAKS:
        run = runs[name]
        assert len(run["messages"]) == 1, run
        assert all(word in run["messages"][0] for word in run["words"]), run
        assert run["batches"] <= 400, run
