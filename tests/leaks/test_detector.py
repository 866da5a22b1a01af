import contextlib
import gc
import mmap
import pickle
import shutil
from types import SimpleNamespace

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

from lightning_memguard import LeakDetector, MemGuard
from lightning_memguard.callbacks.base import GuardCallback
from lightning_memguard.probes import process
from lightning_memguard.probes.data_cap import can_cap_host, host_cap, prepare_host
from lightning_memguard.probes.overflow import overflow_bytes
from lightning_memguard.probes.process import rss_bytes
from lightning_memguard.units import GIB, MIB
from tests.support import mock_cuda
from tests.support.isolation import run_isolated, run_on_mock_cuda
from tests.support.trainers import quiet_trainer


class Keeping:
    def __init__(self, mib):
        super().__init__()
        self.layer, self.outputs, self.mib = torch.nn.Linear(2, 1), [], mib

    def training_step(self, batch):
        self.outputs.append(torch.ones(self.mib * MIB, dtype=torch.uint8))
        return torch.nn.functional.dropout(self.layer(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Lit(Keeping, lightning.pytorch.LightningModule):
    pass


class StandaloneLit(Keeping, pytorch_lightning.LightningModule):
    pass


def fit(*callbacks, namespace=lightning.pytorch, batches=60, mib=0):
    torch.manual_seed(0)
    model = Lit(mib) if namespace is lightning.pytorch else StandaloneLit(mib)
    quiet_trainer(*callbacks, namespace=namespace).fit(model, DataLoader(torch.randn(batches, 2)))
    return model.layer.weight.tolist(), torch.get_rng_state().tolist()


def fit_twice_with_a_pickle_between():
    gc.freeze()
    detector = LeakDetector(min_growth="8MiB", patience=40)
    guarded = fit(detector, mib=1)
    detector = pickle.loads(pickle.dumps(detector))
    fit(detector, namespace=pytorch_lightning, mib=1)
    return guarded == fit(mib=1), [event.message for event in detector.events]


def test_it_changes_nothing_pickles_and_fits_again_in_the_other_namespace():
    unchanged, messages = run_isolated(fit_twice_with_a_pickle_between)
    assert unchanged
    assert len(messages) == 2
    assert all("Lit.outputs" in message for message in messages)


def fit_under_a_peers_limit():
    class Peer(GuardCallback):
        def on_train_start(self, *_):
            self.limit_mib = rss_bytes() / MIB + 280

        def _gauges(self):
            return {"host_limit_mib": self.limit_mib}

    detector = LeakDetector()
    fit(detector, Peer(), mib=4)
    return detector.events


def test_a_peers_limit_brings_the_event_forward():
    event = run_isolated(fit_under_a_peers_limit)[0]
    assert event.kind == "leak"
    assert event.step < 50
    assert "Lit.outputs" in event.message


def fit_and_pin():
    """Like pinned memory, a shared mapping is missing from a process's anonymous memory."""

    class Pinning(Lit):
        def training_step(self, batch):
            self.outputs.append(torch.frombuffer(mmap.mmap(-1, MIB), dtype=torch.uint8).fill_(1))
            return self.layer(batch).mean()

    detector, model = LeakDetector(min_growth="8MiB", patience=40), Pinning(0)
    torch.cuda.host_memory_stats = lambda: {"allocated_bytes.current": len(model.outputs) * MIB}
    quiet_trainer(detector).fit(model, DataLoader(torch.randn(60, 2)))
    return detector.events


def test_a_leak_of_pinned_memory_is_named():
    (event,) = run_isolated(fit_and_pin)
    assert "host memory has grown" in event.message
    assert "Pinning.outputs" in event.message


def leak_into_overflow_memory():
    class Late(Lit):
        def training_step(self, batch, index):
            self.mib = 2 if index >= 10 else 0
            if index == 5:  # From here on, nearly all that is new lives in overflow memory.
                stack.enter_context(host_cap(12 * MIB))
            seen.append(overflow_bytes())
            return super().training_step(batch)

    def disk_usage(_):
        """A disk that is full once 80 MiB have overflowed."""
        return SimpleNamespace(total=GIB, used=0, free=GIB * (overflow_bytes() < 80 * MIB))

    gc.freeze()
    prepare_host()
    shutil.disk_usage = disk_usage
    guard, seen = MemGuard(leaks=LeakDetector(patience=60), stall=False), []
    fit(MemGuard(summary=False), batches=2)
    with contextlib.ExitStack() as stack, pytest.raises((RuntimeError, MemoryError)):
        quiet_trainer(guard).fit(Late(0), DataLoader(torch.randn(400, 2)))
    return guard.events, seen


@pytest.mark.skipif(not can_cap_host(), reason="needs RLIMIT_DATA")
def test_a_leak_does_not_hide_in_overflow_memory(tmp_path):
    events, overflowed = run_isolated(leak_into_overflow_memory)
    leak = next(event for event in events if event.kind == "leak")
    assert overflowed[leak.step] > 16 * MIB
    assert "Late.outputs" in leak.message
    assert events[-1].kind == "oom_fatal"
    assert list(tmp_path.glob(f"*step={events[-1].step}.ckpt"))


def leak_beyond_the_card():
    class OnCard(Lit):
        def training_step(self, batch):
            self.outputs.append(torch.ones(MIB, dtype=torch.uint8, device=self.device))
            overflowed.append(overflow_bytes(self.device))
            return self.layer(batch).mean()

    guard, overflowed = MemGuard(leaks=LeakDetector(patience=60), stall=False), []
    with mock_cuda.headroom(8 * MIB):
        quiet_trainer(guard).fit(OnCard(0), DataLoader(torch.randn(80, 2)))
    return next(event for event in guard.events if event.kind == "leak"), overflowed


def test_a_leak_on_a_card_that_is_full_is_found_in_overflow_memory():
    leak, overflowed = run_on_mock_cuda(leak_beyond_the_card)
    assert overflowed[leak.step] > 16 * MIB
    assert "device memory has grown" in leak.message
    assert "OnCard.outputs" in leak.message


def fit_briefly():
    detector = LeakDetector()
    fit(detector, batches=200, mib=1)
    return detector.events


def test_growth_that_lasts_to_the_end_of_a_short_run_is_reported():
    (event,) = run_isolated(fit_briefly)
    assert "Lit.outputs holds 200 tensors, 200 MiB" in event.message


def test_a_failing_probe_gives_one_notice_and_training_goes_on(monkeypatch):
    monkeypatch.setattr(process, "anonymous_bytes", lambda: 1 / 0)
    detector = LeakDetector()
    assert fit(detector, batches=8) == fit(batches=8)
    (event,) = detector.events
    assert event.kind == "notice"
    assert "ZeroDivisionError" in event.message


def test_the_death_of_a_worker_is_not_taken_for_a_failing_probe(monkeypatch):
    def interrupted():
        raise RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed.")

    monkeypatch.setattr(process, "anonymous_bytes", interrupted)
    detector = LeakDetector()
    with pytest.raises(RuntimeError, match="killed by signal"):
        fit(detector, batches=8)
    assert detector.events == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"patience": 0}, "patience must be an integer of at least 1"),
        ({"min_growth": 1.5}, "min_growth"),
        ({"min_growth": "much"}, "'512MiB'"),
    ],
)
def test_a_wrong_option_names_the_valid_values(options, words):
    with pytest.raises(ValueError, match=words):
        LeakDetector(**options)
