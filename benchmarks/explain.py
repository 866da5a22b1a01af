"""Measures `lightning-memguard explain`: start-up, and time and peak memory on large logs.

    python benchmarks/explain.py [--megabytes 1000] [--hostile-megabytes 8]

The logs are written to a temporary folder, which is removed. Linux and macOS only.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ERROR = (
    b"[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 1 has a "
    b"total capacity of 23.64 GiB of which 412.25 MiB is free. Including non-PyTorch memory, this "
    b"process has 23.22 GiB memory in use. Of the allocated memory 22.41 GiB is allocated by "
    b"PyTorch, and 310.18 MiB is reserved by PyTorch but unallocated.\n"
)
TRAINING = (
    "\rEpoch 3:  41%|\x1b[32m████▏     \x1b[0m| 410/1000 [01:22<01:58,  4.98it/s, loss=0.412]" * 8
    + "\n2025-03-04 10:11:12,345 INFO step 410 encoder lr=0.0003 grad_norm=1.27 tokens=16384\n"
    + "[rank1]: memory/device_allocated_mib=18211.5 memory/host_rss_mib=5120.2\n"
).encode()
HOSTILE = {
    "one line of digits": b"1",
    "one line of blanks": b" ",
    "empty lines": b"\n",
    "a rank prefix on every line": b"[rank0]: killed it\n",
    "unfinished colour codes": b"\x1b[1;2;3;4;5",
    "unfinished messages": b"cudaMalloc .pin_memory( NVML_SUCCESS == r INTERNAL ASSERT FAILED ",
    "only openings": b"CUDA out of memory",
    "only errors": ERROR,
    "every byte": bytes(range(256)),
}


def explain(log: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak MiB of one run, which must find the error at the end."""
    command = [sys.executable, "-m", "lightning_memguard", "explain", "--json", str(log)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - started
    assert "too_large" in [error["cause"] for error in json.loads(output)["errors"]]
    peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return seconds, usage.ru_utime + usage.ru_stime, peak_mib


def write(log: Path, unit: bytes, megabytes: int) -> None:
    megabyte = unit * (10**6 // len(unit))
    with log.open("wb") as file:
        for _ in range(megabytes):
            file.write(megabyte)
        file.write(b"\n" + ERROR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--hostile-megabytes", type=int, default=8)
    args = parser.parse_args()
    cases = [("training log", TRAINING, args.megabytes)]
    cases += [(name, unit, args.hostile_megabytes) for name, unit in HOSTILE.items()]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "train.log")
        log.write_bytes(ERROR)
        seconds, cpu, _ = map(
            statistics.median, zip(*(explain(log) for _ in range(9)), strict=True)
        )
        print(f"one message, median of 9: {seconds:.2f} s, {cpu:.2f} CPU s")
        print(f"{'log':30}{'MB':>6}{'s':>8}{'CPU s':>8}{'peak MiB':>10}")
        for name, unit, largest in cases:
            for megabytes in (largest // 4, largest):
                write(log, unit, megabytes)
                seconds, cpu, peak = explain(log)
                print(f"{name:30}{megabytes:6}{seconds:8.1f}{cpu:8.1f}{peak:10.0f}", flush=True)


if __name__ == "__main__":
    main()
