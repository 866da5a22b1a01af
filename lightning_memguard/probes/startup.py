"""Measures what importing torch and starting CUDA cost, in a process of its own.

A broken driver can crash or hang that process, and the context that it creates goes with it.
"""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

from lightning_memguard.probes.nvml import boards
from lightning_memguard.probes.process import rss_bytes

_MARK = "memguard-startup "


@dataclass(frozen=True)
class Startup:
    """What was measured before the process ended. The rest is None.

    Attributes:
        backend: What torch was built for: ``cuda``, ``hip``, ``xpu``, ``mps`` or ``cpu``.
        import_bytes: The resident memory that ``import torch`` added.
        devices: The name, UUID and bytes of ``cuda:0``, ``cuda:1``...
        cuda_seconds: The time to the first tensor on ``cuda:0``.
        cuda_host_bytes: The resident memory that this added.
        cuda_device_bytes: What it added on the board, as NVML sees it.
        failure: Why the process did not finish.
    """

    torch_version: str | None = None
    backend: str | None = None
    import_seconds: float | None = None
    import_bytes: int | None = None
    devices: tuple[tuple[str, str | None, int], ...] | None = None
    cuda_seconds: float | None = None
    cuda_host_bytes: int | None = None
    cuda_device_bytes: int | None = None
    failure: str | None = None


def measure_startup(timeout_seconds: float = 120) -> Startup:
    """Start torch in a fresh interpreter, with this process's environment."""
    command = [sys.executable, "-m", __name__]
    try:
        done = subprocess.run(command, capture_output=True, timeout=timeout_seconds, check=False)
    except subprocess.TimeoutExpired as expired:
        return _parse(expired.stdout or b"", f"no answer in {timeout_seconds:g} s")
    return _parse(done.stdout, f"exit code {done.returncode}" if done.returncode else None)


def _parse(output: bytes, failure: str | None) -> Startup:
    values: dict[str, Any] = {"failure": failure}
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(_MARK):
            values.update(json.loads(line.removeprefix(_MARK)))
    if "devices" in values:
        values["devices"] = tuple(map(tuple, values["devices"]))
    return Startup(**values)


def _report(**values: object) -> None:
    # Libraries print too, and what is reported before a crash still counts.
    print(f"\n{_MARK}{json.dumps(values)}", flush=True)


def _boards_used_bytes() -> int | None:
    used = [board.used_bytes for board in boards() if board.used_bytes is not None]
    return sum(used) if used else None


def _measure() -> None:
    started, resident = time.perf_counter(), rss_bytes()
    import torch

    _report(import_seconds=time.perf_counter() - started, import_bytes=rss_bytes() - resident)
    _report(torch_version=str(torch.__version__))
    built_for = {
        "hip": torch.version.hip,
        "cuda": torch.version.cuda,
        "xpu": torch.xpu.is_available(),
        "mps": torch.backends.mps.is_built(),
    }
    _report(backend=next((name for name, built in built_for.items() if built), "cpu"))

    before = _boards_used_bytes()
    started, resident = time.perf_counter(), rss_bytes()
    if not torch.cuda.is_available():
        _report(devices=[])
        return
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    _report(devices=[(d.name, str(d.uuid), d.total_memory) for d in found])
    torch.ones(1, device="cuda").item()
    _report(cuda_seconds=time.perf_counter() - started, cuda_host_bytes=rss_bytes() - resident)
    after = _boards_used_bytes()
    if before is not None and after is not None:
        _report(cuda_device_bytes=max(after - before, 0))


if __name__ == "__main__":
    try:
        _measure()
    except Exception as error:
        _report(failure=f"{type(error).__name__}: {error}".splitlines()[0])
