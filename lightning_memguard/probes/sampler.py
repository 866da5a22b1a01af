"""Turns the probes' readings into the columns of a sample."""

import os
from collections.abc import Callable, Mapping
from functools import partial

import torch

from lightning_memguard.probes import allocator, nvml, process, workers
from lightning_memguard.probes.budget import Budgeted
from lightning_memguard.probes.host import HostProbe
from lightning_memguard.units import MIB

Columns = Mapping[str, float | None]


def column_readers(device: torch.device) -> dict[str, Callable[[], Columns]]:
    """By what they read, functions that give some columns each, so that each can fail alone."""
    # The slow ones are read as often as their share of time allows.
    slow = partial(Budgeted[Columns], share=0.0002, burst_s=0.02)
    readers: dict[str, Callable[[], Columns]] = {
        "the process's memory": _process,
        "the workers' memory": _Workers(),
        "the host's limit": slow(_host, min_age_s=1.0),
        "shared memory": _shared_memory,
        "the open descriptors": slow(_descriptors, min_age_s=1.0),
    }
    if device.type != "cpu":
        readers["the device's allocator"] = partial(_device, device)
    if device.type == "cuda":
        readers["NVML"] = slow(partial(_board, device))
    return readers


def high_water_marks(device: torch.device) -> dict[str, float]:
    """The columns that the kernel and the allocator keep up to date between samples."""
    columns = {**_process(), **_device(device)}
    return {
        name: mib for name in ("host_peak_mib", "device_peak_mib") if (mib := columns.get(name))
    }


def _mib(size_bytes: int | None) -> float | None:
    return None if size_bytes is None else size_bytes / MIB


def _process() -> Columns:
    rss, peak = process.rss_bytes(), process.peak_rss_bytes()
    # The kernel updates the two separately, so the mark can be a few pages behind.
    return {"host_rss_mib": rss / MIB, "host_peak_mib": max(rss, peak or 0) / MIB}


class _Workers:
    def __init__(self) -> None:
        self._has_read = False

    def __call__(self) -> Columns:
        # The shared reading may be left from an earlier run in this process.
        memory = workers.worker_memory(fresh=not self._has_read)
        if memory is None:
            return {}
        self._has_read = True
        share = memory.private_bytes if memory.share_bytes is None else memory.share_bytes
        return {"workers_pss_mib": _mib(share)}


def _host() -> Columns:
    limits = HostProbe(None).read().limits
    limit = min(each.limit_bytes for each in limits)
    available = max(min(each.limit_bytes - each.used_bytes for each in limits), 0)
    return {"host_available_mib": available / MIB, "host_limit_mib": limit / MIB}


def _shared_memory() -> Columns:
    shared = process.shared_memory()
    return {} if shared is None else {"shm_used_mib": shared.used_bytes / MIB}


def _descriptors() -> Columns:
    return {"open_fds_count": process.open_descriptors()}


def _device(device: torch.device) -> Columns:
    memory = allocator.device_memory(device)
    if memory is None:
        return {}
    split, reserved = memory.inactive_split_bytes, memory.reserved_bytes
    return {
        "device_allocated_mib": memory.allocated_bytes / MIB,
        "device_reserved_mib": reserved / MIB,
        "device_peak_mib": _mib(memory.peak_bytes),
        "device_limit_mib": _mib(memory.limit_bytes),
        "device_fragmentation_pct": None if split is None else 100 * split / max(reserved, 1),
        "device_retries_count": memory.retries,
    }


def _board(device: torch.device) -> Columns:
    uuid = allocator.device_uuid(device)
    board = None if uuid is None else nvml.board_memory(uuid)
    if board is None:
        return {}
    own = allocator.device_memory(device)
    return {
        "board_used_mib": _mib(board.used_bytes),
        "board_total_mib": _mib(board.total_bytes),
        "board_others_mib": _mib(board.others_bytes(os.getpid(), own.reserved_bytes if own else 0)),
    }
