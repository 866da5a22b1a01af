"""Lines that are no memory error, and still change what is said."""

import json
from pathlib import Path

import pytest

from lightning_memguard import explain
from lightning_memguard.cli.main import main
from lightning_memguard.diagnosis.log_text import LINE_LIMIT_BYTES
from tests.diagnosis.samples import SAMPLES
from tests.diagnosis.test_logs import findings

TOO_LARGE, WORKER = SAMPLES["too large"].text, SAMPLES["worker killed"].text
SLURM = "slurmstepd: error: Detected 1 oom_kill event in StepId=41.0."


@pytest.mark.parametrize(
    ("log", "first"),
    [
        (SLURM, "#SBATCH --mem="),
        ("srun: error: node3: task 0: Out Of Memory", "#SBATCH --mem="),
        (f"{WORKER}\n{SLURM}", "#SBATCH --mem="),
        ("/var/spool/slurmd/job41/slurm_script: line 9: 77 Killed python a.py", "#SBATCH --mem="),
        ("Last State: Terminated\n  Reason: OOMKilled\n  Exit Code: 137", "resources: {requests"),
        ("train-0   0/1   OOMKilled   2   14m", "resources: {requests"),
        ("Evicted: The node was low on resource: memory.", "resources: {requests"),
        ('"OOMKilled": true,', "docker run --memory="),
        ('"OOMKilled": false,\n"ExitCode": 1\nKilled', "DataLoader("),
        (f"{TOO_LARGE}\nsrun: error: node3: task 0: Exited with exit code 1", "Give explain"),
    ],
)
def test_a_kill_leads_with_the_schedulers_memory_request(log, first):
    assert explain(log).advice[0].startswith(first)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(", "collective timed"),
        ("RuntimeError: Timed out waiting 1800000ms for recv operation", "collective timed"),
        ("OSError: [Errno 24] Too many open files", "ulimit -n"),
        ("RuntimeError: received 0 items of ancdata", "ulimit -n"),
        (
            "[W1230 07:00:01.5 CUDACachingAllocator.cpp:3933] memory allocation failed with OOM on "
            "device 0 while trying to allocate 471859200 bytes (free: 1048576, total: 536870912).",
            "a warning",
        ),
        ("expandable_segments: memory mapping failed with OOM on device 1 while", "a warning"),
    ],
)
def test_other_failures_get_one_line(line, words, capsys):
    assert explain(line) is explain(RuntimeError(line)) is None
    Path("train.log").write_text(f"start\n{line}\n{line}\n")
    assert main(["explain", "train.log"]) == 1
    verdict, pointer = capsys.readouterr().out.splitlines()
    assert verdict.startswith("Found no memory error")
    assert words in pointer
    assert explain(pointer) is None
    assert main(["explain", "--json", "train.log"]) == 1
    pointers = [{"line": 2, "text": pointer.removeprefix("Line 2: ")}]
    assert json.loads(capsys.readouterr().out) == {"version": 1, "errors": [], "pointers": pointers}


@pytest.mark.parametrize("lines", [3, LINE_LIMIT_BYTES // 4])
def test_cr_ends_a_line_only_in_a_log_without_line_feeds(lines):
    start = "Epoch 1/9\r" * lines
    assert findings(f"{start}{TOO_LARGE}\r")[0].line == lines + 1
    assert findings(f"{start}\n\n{TOO_LARGE}\n")[0].line == 3
    assert findings(f"start\n{start}{TOO_LARGE}")[0].line == 2
