"""What MemGuard costs a healthy run, against a bare Trainer and DeviceStatsMonitor.

A shared machine's speed drifts by far more than the cost. So the variants train at once, each in a
forked process, and take turns of a few steps. A round gives each variant's ratio to the bare
Trainer, and the table shows the mean of the rounds with its 95% interval. Time is each process's
CPU time, so its background threads count; on a GPU it is the wall time of its turns. Linux only.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from dataclasses import replace

import torch
from overhead_cases import CASES, VARIANTS, fit, free_port, prepare

FORK = multiprocessing.get_context("fork")
SIZING_ROUNDS = 10


class Turns:
    """Lets one variant run at a time, and times it."""

    def __init__(self, case, accelerator, all_ready, mine, following):
        self.case, self.on_gpu = case, accelerator == "cuda"
        self.all_ready, self.mine, self.following = all_ready, mine, following
        self.first_cpu = self.start = self.wall = self.waited = self.seconds = 0.0
        # Work that goes by the clock would otherwise count the other variants' turns too.
        time.monotonic = lambda now=time.monotonic: now() - self.waited

    def before(self, step, rank):
        if self.on_gpu:
            torch.cuda.synchronize()
        end = time.perf_counter()
        if step:
            self.wall += end - self.start
            self.seconds = self.wall if self.on_gpu else time.process_time() - self.first_cpu
            self.following.release()
        else:
            if not self.on_gpu:
                cores = sorted(os.sched_getaffinity(0))
                os.sched_setaffinity(0, [cores[-1 - rank % len(cores)]])
            self.all_ready.wait(timeout=120)
        if not self.mine.acquire(timeout=120):
            raise TimeoutError("another variant has died")
        if step == self.case.steps:
            self.following.release()
            self.all_ready.wait(timeout=120)
        self.first_cpu = self.first_cpu or time.process_time()
        self.start = time.perf_counter()
        self.waited += self.start - end


def train(case, variant, rank, port, signals, accelerator, results):
    turns = Turns(case, accelerator, *signals)
    fit(case, variant, turns, rank, port, accelerator)
    if rank == 0:
        results.put((variant, turns.seconds / case.steps))


def one_round(case, order, accelerator):
    """Each variant's seconds a step."""
    results, ports, processes = FORK.Queue(), [free_port() for _ in order], []
    for rank in range(case.ranks):
        turns = [FORK.Semaphore(index == 0) for index in range(len(order))]
        all_ready = FORK.Barrier(len(order))
        for index, variant in enumerate(order):
            signals = all_ready, turns[index], turns[(index + 1) % len(order)]
            args = (case, variant, rank, ports[index], signals, accelerator, results)
            processes.append(FORK.Process(target=train, args=args))
            processes[-1].start()
    for process in processes:
        process.join()
    return dict(results.get(timeout=1) for _ in order)


def resized(case, seconds):
    """The case with rows that bring a bare step of this length nearer to its usual one."""
    return replace(case, rows=max(16, round(case.rows * case.usual_s / seconds)))


def all_rounds(case, count, accelerator):
    """On a CPU, the batch follows the machine's speed, since a ratio depends on the step."""
    names, follows = list(VARIANTS), case.usual_s and accelerator == "cpu"
    for _ in range(SIZING_ROUNDS if follows else 0):
        case = resized(case, one_round(case, ["bare"], accelerator)["bare"])
    for n in range(count):
        seconds = one_round(case, names[n % len(names) :] + names[: n % len(names)], accelerator)
        yield seconds
        if follows:
            case = resized(case, seconds["bare"])


def table_row(case, count, accelerator):
    names, rounds = list(VARIANTS), list(all_rounds(case, count, accelerator))
    cells = [case.name, f"{statistics.median(r['bare'] for r in rounds) * 1e3:.1f} ms"]
    for name in names[1:]:
        ratios = [seconds[name] / seconds["bare"] for seconds in rounds]
        error = 2 * statistics.stdev(ratios) / count**0.5
        cells.append(f"{statistics.mean(ratios):.3f} ± {error:.3f}")
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--accelerator", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES])
    options = parser.parse_args()
    prepare()
    print(f"| Case | Bare step | {' | '.join(list(VARIANTS)[1:])} |\n|---|---|---|---|", flush=True)
    for case in CASES:
        if case.name in (options.case or [case.name]):
            print(table_row(case, options.rounds, options.accelerator), flush=True)


if __name__ == "__main__":
    main()
