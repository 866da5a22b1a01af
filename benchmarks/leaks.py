"""Measures LeakDetector's recall, right names and false alarms on real runs.

    python benchmarks/leaks.py --seeds 100 101 102 103 104

Each run has a process of its own, and glibc's default malloc settings. Linux only.
"""

import argparse
import json
import logging
import multiprocessing
import os
import statistics
import sys
import warnings
from pathlib import Path

PRELOADED = ["lightning_memguard.callbacks.leak_detector", "torch._dynamo", "matplotlib.pyplot"]
TIMEOUT_SECONDS = 200


def list_scenarios():
    from leaks_scenarios import SCENARIOS

    return list(SCENARIOS)


def run_scenario(name, seed, ignores_shm):
    """One run's events, and the batch at which the first one came."""
    import numpy as np
    import torch
    from leaks_scenarios import SCENARIOS

    from lightning_memguard import LeakDetector
    from lightning_memguard.probes import host, process

    # What will fit must not depend on the machine, or on what else runs there.
    host.machine_memory = lambda: process.MachineMemory(24 << 30, 20 << 30)
    host.job_memory = lambda: None
    if ignores_shm:
        host.shared_memory = process.shared_memory = lambda: None

    class Timed(LeakDetector):
        first_batch = None

        def _on_event(self, trainer, event):
            self.first_batch = self.first_batch or self._batch

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    scenario, detector = SCENARIOS[name], Timed()
    with open(os.devnull, "w") as sys.stderr:
        try:
            onset = scenario.run([detector], np.random.default_rng(seed)) or 0
        finally:
            sys.stderr = sys.__stderr__
    return {
        "name": name,
        "seed": seed,
        "words": scenario.words,
        "messages": [event.message for event in detector.events],
        "found": any(event.kind == "leak" for event in detector.events),
        "batches": detector.first_batch and detector.first_batch - onset,
    }


def _send(connection, function, arguments):
    connection.send(function(*arguments))


def isolated(function, *arguments):
    """Call a function in a new process. A pool's processes could not start DataLoader workers."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        if not results.poll(TIMEOUT_SECONDS):
            raise TimeoutError(f"{arguments} gave no result in {TIMEOUT_SECONDS} s")
        return results.recv()
    finally:
        process.kill()
        process.join()


def is_right(run):
    """A leak gave one event with the expected words; a healthy run gave none."""
    if not run["words"]:
        return not run["messages"]
    return len(run["messages"]) == 1 and all(word in run["messages"][0] for word in run["words"])


def print_row(runs, verbose):
    batches = [run["batches"] for run in runs if run["found"]]
    after = f"after {min(batches)} to {max(batches)} batches" if batches else ""
    verdict = "named" if runs[0]["words"] else "quiet"
    print(f"{runs[0]['name']:38} {verdict} {sum(map(is_right, runs))}/{len(runs)}  {after}")
    for run in runs:
        if verbose or not is_right(run):
            print(f"    seed {run['seed']}:", *run["messages"] or ["no event"])
    sys.stdout.flush()


def print_totals(runs):
    leaks = [run for run in runs if run["words"]]
    healthy = [run for run in runs if not run["words"]]
    batches = [run["batches"] for run in leaks if run["found"]]
    print(f"\nrecall        {len(batches)}/{len(leaks)}")
    print(f"right names   {sum(map(is_right, leaks))}/{len(leaks)}")
    print(f"false alarms  {sum(not is_right(run) for run in healthy)}/{len(healthy)}")
    if batches:
        print(f"batches to detection: median {statistics.median(batches):.0f}, most {max(batches)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the scenarios to run; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102, 103, 104])
    parser.add_argument("--verbose", action="store_true", help="print every event")
    parser.add_argument("--ignore-shm", action="store_true", help="others may fill /dev/shm")
    parser.add_argument("--json", type=Path, help="also write every run to this file")
    args = parser.parse_args()

    # The fork server starts later, and so with these settings.
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES"))]:
        del os.environ[name]
    os.environ["OMP_NUM_THREADS"] = "1"

    runs = []
    for name in args.names or isolated(list_scenarios):
        runs += [isolated(run_scenario, name, seed, args.ignore_shm) for seed in args.seeds]
        print_row(runs[-len(args.seeds) :], args.verbose)
    print_totals(runs)
    if args.json:
        args.json.write_text(json.dumps(runs, indent=1))
    return 0 if all(map(is_right, runs)) else 1


if __name__ == "__main__":
    sys.exit(main())
