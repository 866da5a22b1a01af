import errno

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_memguard import explain
from lightning_memguard.diagnosis.classify import classify
from tests.diagnosis.samples import LOOK_ALIKES, SAMPLES

TOO_LARGE = SAMPLES["too large"].text.removeprefix("torch.OutOfMemoryError: ")


def verdict(error):
    found = classify(error)
    return found and (found.format.device, found.format.retry_safe)


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("name", "retry_safe"),
    [
        *((name, True) for name in ("too large", "fragmented, HIP", "MPS", "XPU without free")),
        *((name, True) for name in ("async", "driver", "cuDNN", "cuBLAS", "NVML", "CPU")),
        *((name, True) for name in ("async, cut by torch", "MemoryError", "NumPy", "RMM")),
        *((name, False) for name in ("NCCL", "pinning", "cuFFT internal", "Level Zero", "fork")),
        *((name, False) for name in ("worker killed", "worker lost", "bus error", "shm full")),
        *((name, False) for name in ("negative size", "another library's words")),
    ],
)
def test_by_text(name, retry_safe):
    error = RuntimeError(SAMPLES[name].text)
    assert verdict(error) == (SAMPLES[name].device, retry_safe)


@pytest.mark.parametrize(
    ("error", "device", "retry_safe"),
    [
        (torch.OutOfMemoryError(), "cuda", True),
        (torch.OutOfMemoryError("in words of a later release"), "cuda", True),
        (torch.OutOfMemoryError("Allocation on device "), "cuda", True),
        (torch.OutOfMemoryError(SAMPLES["fragmented, HIP"].text), "hip", True),
        (MemoryError(), "cpu", True),
        (MemoryError("failed to allocate 64 bytes"), "cpu", True),
        (torch.OutOfMemoryError("failed to allocate 64 bytes"), "cuda", True),
        (MemoryError("std::bad_alloc"), "cpu", True),
        (MemoryError("std::bad_alloc: out_of_memory: RMM failure at:pool.hpp:262"), "cuda", True),
        (OSError(errno.ENOMEM, "Nicht genügend Hauptspeicher verfügbar"), "cpu", False),
    ],
)
def test_by_type(error, device, retry_safe):
    assert verdict(error) == (device, retry_safe)
    assert not explain(error).ambiguous


@pytest.mark.parametrize("empty", [torch.empty, np.empty])
def test_a_real_allocator_failure(empty):
    with pytest.raises((RuntimeError, MemoryError)) as raised:
        empty(2**58)
    assert verdict(raised.value) == ("cpu", True)
    assert explain(raised.value).cause == "absurd_request"


def test_a_real_overflow_is_explained_and_not_retried():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**40, 2**40)
    assert verdict(raised.value) == ("unknown", False)
    assert explain(raised.value).cause == "absurd_request"


class Huge:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.empty(2**58)


def test_an_error_from_a_real_worker_is_not_retried():
    with pytest.raises(RuntimeError) as raised:
        list(DataLoader(Huge(), num_workers=1))
    assert verdict(raised.value) == ("cpu", False)


@pytest.mark.parametrize("inner", [torch.OutOfMemoryError(TOO_LARGE), ValueError(TOO_LARGE)])
def test_the_real_wrapper_of_torch_compile(inner):
    def backend(graph, inputs):
        raise inner

    with pytest.raises(RuntimeError) as raised:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    torch.compiler.reset()
    assert raised.value is not inner
    expected = None if isinstance(inner, ValueError) else ("cuda", True)
    assert verdict(raised.value) == expected


def test_a_cause_is_followed():
    inner = MemoryError()
    assert verdict(caused(RuntimeError("kernel launch"), inner)) == ("cpu", True)


def test_an_error_raised_while_handling_is_unrelated():
    error = RuntimeError("shapes cannot be multiplied")
    error.__context__ = torch.OutOfMemoryError(TOO_LARGE)
    assert classify(error) is None


def test_a_sticky_error_outranks_its_cause():
    assert classify(caused(RuntimeError(LOOK_ALIKES[1]), torch.OutOfMemoryError())) is None


def test_a_lost_worker_is_judged_by_its_signal():
    def lost(signal):
        cause = RuntimeError(f"DataLoader worker (pid 5120) is killed by signal: {signal}. ")
        return verdict(caused(RuntimeError(SAMPLES["worker lost"].text), cause))

    assert (lost("Killed")[0], lost("Bus error")[0]) == ("cpu", "shm")
    assert lost("Segmentation fault") is None


@pytest.mark.parametrize("kind", [ValueError, AssertionError, KeyError, Exception, SystemExit])
def test_a_quotation_is_no_oom(kind):
    assert classify(kind(TOO_LARGE)) is None
    assert classify(caused(kind("no"), torch.OutOfMemoryError())) is None


def test_look_alikes():
    assert [classify(RuntimeError(text)) for text in LOOK_ALIKES] == [None] * len(LOOK_ALIKES)


def test_odd_errors_do_not_break_it():
    class Unprintable(RuntimeError):
        def __str__(self):
            raise AttributeError

    loop = RuntimeError("again")
    assert classify(caused(loop, loop)) is None
    assert classify(Unprintable()) is None
    assert classify(RuntimeError("\udc80")) is None
