"""What MemGuard costs a healthy run, by the instructions that valgrind counts.

Counts repeat where times do not, and cover all threads. They leave out the kernel's work and the
wait for memory, so they understate MemGuard's time. Needs Linux and valgrind. Use 3.23 or later:
earlier versions emulate fused multiply-add, and are several times slower.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from overhead_cases import CASES, VARIANTS, fit, free_port, prepare

FORK = multiprocessing.get_context("fork")
RESULTS = "counts.json"


class Counter:
    """Counts the instructions of the steps after the warm-up."""

    def __init__(self, case, folder):
        self.case, self.folder, self.now, self.marks = case, folder, 0.0, []
        # Under valgrind the real clock would make timed work too frequent for each step, and a
        # reading that has a budget too rare. Here a step takes its usual time and readings none.
        time.monotonic, time.thread_time = lambda: self.now, float

    def before(self, step, rank):
        self.now = step * self.case.usual_s
        if step in (0, self.case.steps):
            # A child inherits the count, and valgrind reports it when the child ends.
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
            self.marks.append(pid)

    def per_step(self):
        logs = [(self.folder / str(pid)).read_text() for pid in self.marks]
        first, last = (int(re.search(r"refs: +(\S+)", log)[1].replace(",", "")) for log in logs)
        return (last - first) / self.case.steps


def train(case, variant, rank, port, folder, results):
    counter = Counter(case, folder)
    fit(case, variant, counter, rank, port, "cpu")
    if rank == 0:
        results.put((variant, counter.per_step()))


def count(case, folder):
    """Each variant's instructions a step."""
    results, processes = FORK.Queue(), []
    for variant in VARIANTS:
        port = free_port()
        for rank in range(case.ranks):
            args = (case, variant, rank, port, folder, results)
            processes.append(FORK.Process(target=train, args=args))
            processes[-1].start()
    for process in processes:
        process.join()
    return dict(results.get(timeout=1) for _ in VARIANTS)


def one_round():
    """Run this script under valgrind, with a new hash seed. Returns the counts by case."""
    with tempfile.TemporaryDirectory() as folder:
        tool = ["--tool=cachegrind", "--cache-sim=no", f"--cachegrind-out-file={os.devnull}"]
        script = [sys.executable, *sys.argv, "--logs", folder]
        subprocess.run(["valgrind", *tool, f"--log-file={folder}/%p", *script], check=True)
        return json.loads(Path(folder, RESULTS).read_text())


def table_row(name, rounds):
    cells = [name, f"{statistics.mean(counts['bare'] for counts in rounds) / 1e6:.1f} million"]
    for variant in list(VARIANTS)[1:]:
        ratios = [counts[variant] / counts["bare"] for counts in rounds]
        cells.append(f"{min(ratios):.4f} to {max(ratios):.4f}")
    return f"| {' | '.join(cells)} |"


def main():
    cases = {case.name: case for case in CASES if case.usual_s}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--case", action="append", choices=cases)
    parser.add_argument("--logs", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.case or cases
    if options.logs is not None:
        prepare()
        counts = {name: count(cases[name], options.logs) for name in names}
        (options.logs / RESULTS).write_text(json.dumps(counts))
        return
    rounds = [one_round() for _ in range(options.rounds)]
    print(f"| Case | Bare step | {' | '.join(list(VARIANTS)[1:])} |\n|---|---|---|---|")
    for name in names:
        print(table_row(name, [counts[name] for counts in rounds]))


if __name__ == "__main__":
    main()
