"""The demo, under each cap that it can choose."""

import contextlib
import io
import os
import re
import tempfile

import pytest
import torch

from lightning_memguard.cli import demo as demo_command
from lightning_memguard.cli.main import main
from lightning_memguard.probes import data_cap
from lightning_memguard.units import GIB, MIB
from tests.end_to_end.capped import needs_cap
from tests.support.isolation import run_isolated


def demo(folder, *, cuda=False, can_cap=True):
    os.chdir(folder)
    tempfile.tempdir = str(folder)
    if not cuda:
        torch.cuda.is_available = lambda: False
    if not can_cap:
        demo_command.can_cap_host = lambda: False
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(output),
    ):
        return main(["demo"]), output.getvalue()


@pytest.mark.parametrize(
    ("options", "cap", "error"),
    [
        pytest.param({}, "A real memory cap", "can't allocate memory", marks=needs_cap, id="host"),
        pytest.param({"can_cap": False}, "simulates one", "(simulated)", id="simulated"),
        pytest.param({"cuda": True}, "of the GPU", "CUDA out of", marks=pytest.mark.gpu, id="cuda"),
    ],
)
def test_plain_lightning_dies_and_the_guarded_run_ends_on_the_same_weights(
    tmp_path, options, cap, error
):
    status, output = run_isolated(demo, tmp_path, timeout=200, **options)
    assert status == 0, output
    opening, transformer, batch_norm, table = output.split("\n\n")
    assert cap in opening
    shown = {
        transformer: (7, r"as \d+ micro-batches"),
        batch_norm: (7, "whole"),
        table: (0, "the optimizer's update"),
    }
    if "simulates" in opening:
        assert "Left out" in batch_norm
        del shown[batch_norm], shown[table]
    for text, (step, how) in shown.items():
        _, free, plain, guarded, closing = re.split(r"^(?:\d\.|Largest) ", text, flags=re.MULTILINE)
        assert f"Died at step {step}" in plain
        assert error in plain
        remedy = "" if options.get("cuda") else how  # Expandable segments may be enough there.
        assert re.search(f"step {step}: out of memory .*{remedy}.* is unchanged", guarded)
        assert guarded.splitlines()[-1] == free.splitlines()[-1]
        assert float(re.search(r"weights: (\S+)", closing)[1]) < 1e-10
    assert "Peak memory" not in output
    assert [path for path in tmp_path.rglob("*") if "torchinductor" not in path.name] == []


def test_a_cap_that_the_system_ignores_is_simulated(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(demo_command, "host_cap", lambda _: contextlib.nullcontext())
    assert "simulates one" in demo_command.choose_cap()[1]


def limits_around_a_cap():
    import resource

    limit = data_cap.data_bytes() + GIB
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with data_cap.host_cap(4 * GIB):
        wide, _ = resource.getrlimit(resource.RLIMIT_DATA)
    with data_cap.host_cap(64 * MIB), pytest.raises(RuntimeError, match="allocate"):
        torch.empty(128 * MIB, dtype=torch.uint8)
    return limit, wide, resource.getrlimit(resource.RLIMIT_DATA)


@needs_cap
def test_the_host_cap_keeps_within_an_earlier_limit_and_restores_it():
    limit, wide, after = run_isolated(limits_around_a_cap)
    assert wide == limit
    assert after == (limit, limit)


def test_the_cuda_cap_adds_its_headroom_to_what_is_reserved(monkeypatch):
    fractions = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (GIB, 16 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: GIB)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fractions.append)
    with data_cap.cuda_cap(3 * GIB):
        assert fractions == [0.25]
    assert fractions == [0.25, 1.0]
