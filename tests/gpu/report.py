"""Runs the GPU's tests and benchmarks, and ends with one table to paste into a bug report."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
# Only these are collected, since others import packages that may be missing.
TESTS = [
    path for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in path.read_bytes()
]
BENCHMARKS = {
    "overhead": ["--rounds", "3", "--case", "100 tensors", "--case", "short step"],
    "offloading": [],
}
# In a process of its own, whose context is gone before the tests measure the card.
DESCRIBE_GPU = """
import pynvml, torch
card = torch.cuda.get_device_properties(0)
pynvml.nvmlInit()
print(f"{card.name}, {card.total_memory / 2**30:.0f} GiB; driver", end=" ")
print(f"{pynvml.nvmlSystemGetDriverVersion()}; torch {torch.__version__}")
"""
_NO_TESTS_SELECTED = 5
_LONGEST_CELL = 200


def run(*arguments):
    """Run Python and show its output as it comes. Returns its exit status and its lines."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        lines = []
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line.strip())
    return process.returncode, [line for line in lines if line]


def junit_rows(cases):
    """From JUnit's `testcase` elements: each file's counts, and each test that did not pass."""
    counts, details = defaultdict(Counter), []
    for case in cases:
        name = (case.get("classname") or case.get("name")).removeprefix("tests.")
        problem = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        outcome = (
            "passed" if problem is None else "skipped" if problem.tag == "skipped" else "FAILED"
        )
        counts[name][outcome] += 1
        if problem is not None:
            reason = problem.get("message", "").partition("\n")[0]
            details.append((f"{name}: {case.get('name')}", f"{outcome}: {reason}"))
    totals = [
        (name, ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
        for name, outcomes in counts.items()
    ]
    return sorted(totals + details)


def benchmark_rows(name, status, lines):
    """A row for each row of the benchmark's Markdown tables."""
    table = [
        [cell.strip() for cell in line.strip("|").split("|")] for line in lines if line[0] == "|"
    ]
    rows, header = [], []
    for cells, following in zip(table, [*table[1:], [""]], strict=False):
        if following[0].startswith("---"):
            header = cells
        elif not cells[0].startswith("---"):
            values = zip(header[1:], cells[1:], strict=True)
            rows.append(
                (f"{name}: {cells[0]}", "; ".join(f"{key}: {value}" for key, value in values))
            )
    return [*rows, (name, f"FAILED: {lines[-1] if lines else status}")] if status else rows


def markdown(rows):
    def cell(text):
        return text[:_LONGEST_CELL].replace("|", "\\|")

    lines = [f"| {cell(check)} | {cell(result)} |" for check, result in rows]
    return "\n".join(["| Check | Result |", "|---|---|", *lines])


def run_tests(workers):
    """Those that fill or measure the whole card run last, one at a time."""
    parallel = ["--numprocesses", str(workers)] if importlib.util.find_spec("xdist") else []
    cases, rows = [], []
    for marks, options in (("not whole_card", parallel), ("whole_card", [])):
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results.xml")
            options = [
                *options,
                "--verbose",
                "--tb=short",
                "--durations=5",
                f"--junitxml={results}",
            ]
            status, _ = run(
                "-m", "pytest", "-m", f"(gpu or real_gpu) and {marks}", *options, *TESTS
            )
            if results.exists():
                cases += ElementTree.parse(results).iter("testcase")
        if status not in (0, _NO_TESTS_SELECTED):
            rows.append((f"pytest -m '{marks}'", f"FAILED: exit status {status}"))
    return junit_rows(cases) + rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4, help="each takes up to 3 GiB of the card")
    workers, started = parser.parse_args().workers, time.monotonic()
    status, lines = run("-c", DESCRIBE_GPU)
    if status:
        sys.exit("This needs an NVIDIA GPU that torch can use. `make test-mock` needs none.")
    software = (
        f"Python {platform.python_version()}; Lightning {importlib.metadata.version('lightning')}"
    )
    rows = [("GPU", lines[-1]), ("Software", f"{platform.platform()}; {software}")]
    rows += run_tests(workers)
    for name, options in BENCHMARKS.items():
        rows += benchmark_rows(
            name, *run(f"benchmarks/{name}.py", "--accelerator", "cuda", *options)
        )
    rows.append(("Time", f"{time.monotonic() - started:.0f} s"))
    print(f"\n{markdown(rows)}")
    sys.exit(any(result.startswith("FAILED") for _, result in rows))


if __name__ == "__main__":
    main()
