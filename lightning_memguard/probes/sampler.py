"""Turns the probes' readings into the columns of a sample."""

import os
from collections.abc import Callable, Mapping
from functools import partial

import torch

from lightning_memguard.probes import allocator, cgroup, nvml, process, workers
from lightning_memguard.probes.budget import Budgeted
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


def _mib(size_bytes: int | None) -> float | None:
    return None if size_bytes is None else size_bytes / MIB


def _process() -> Columns:
    return {"host_rss_mib": process.rss_bytes() / MIB}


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
    machine, job = process.machine_memory(), cgroup.job_memory()
    limit, available = machine.total_bytes, machine.available_bytes
    if job is not None:
        limit = min(limit, job.limit_bytes)
        available = min(available, max(job.limit_bytes - job.used_bytes, 0))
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
