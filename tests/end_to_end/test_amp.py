"""Mixed precision is the last fallback that runs a batch, and a trial."""

import pytest
import torch

from lightning_memguard import OOMRecovery
from lightning_memguard.recovery import fallbacks
from tests.support.steps import Limit, Net, distance, fit, kinds, loader, messages, token_mean


class HalfOnly(Limit):
    """Holds nothing in float32, from a step on."""

    def __init__(self, half_rows=None):
        super().__init__()
        self.half_rows, self.full_rows, self.types = half_rows, 0, []

    def __call__(self, hidden):
        self.rows = self.full_rows if hidden.dtype == torch.float32 else self.half_rows
        hidden = super().__call__(hidden)
        if torch.is_grad_enabled():
            self.types.append(hidden.dtype)
        return hidden


class Late(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.limit.full_rows = 0 if batch_idx else None


def single(limit=None, make=Net, **options):
    return make(limit, **options).float()


def data(batches=4):
    return loader(batches, dtype=torch.float32)


@pytest.fixture
def no_bf16(monkeypatch):
    monkeypatch.setattr(fallbacks, "has_native_bf16", lambda _: False)


@pytest.mark.parametrize(("make", "accumulate"), [(Net, 1), (Late, 2)])
def test_bf16_is_switched_on_once_and_the_micro_batch_grows_back(make, accumulate):
    guard, model, free = OOMRecovery(), single(HalfOnly(), make), single()
    fit(model, data(), guard, accumulate_grad_batches=accumulate)
    fit(free, data(), accumulate_grad_batches=accumulate)
    assert kinds(guard) == {"amp_enabled": 1, "oom_recovered": 1}
    assert model.limit.types[-1] == torch.bfloat16
    assert model.limit.passes[-2:] == [11, 11]
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    assert 0 < distance(model, free) < 2e-3


def test_amp_false_forbids_it():
    with pytest.raises(torch.OutOfMemoryError, match="amp=False"):
        fit(single(HalfOnly()), data(), OOMRecovery(amp=False))


def through_numpy(z, y):
    if z.dtype != torch.float32:
        z.detach().bfloat16().numpy()
    return token_mean(z, y)


def overflows(z, y):
    return token_mean(z, y) * (1 if z.dtype == torch.float32 else torch.inf)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("limit", "loss", "cause"),
    [
        (None, through_numpy, "TypeError"),
        (None, overflows, "not finite"),
        (0, token_mean, "AMP in"),
    ],
)
def test_a_failed_trial_is_undone_and_both_causes_are_given(limit, loss, cause, precision, request):
    if precision == "fp16":
        request.getfixturevalue("no_bf16")
    guard, model = OOMRecovery(), single(HalfOnly(limit), loss=loss)
    with pytest.raises(torch.OutOfMemoryError, match=cause) as raised:
        fit(model, data(), guard)
    assert "A single row failed too" in str(raised.value)
    assert set(kinds(guard)) == {"oom_fatal"}
    assert guard.state_dict().get("amp") is None
    assert model.trainer.precision == "32-true"
    assert distance(model, single()) == 0


@pytest.mark.usefixtures("no_bf16")
@pytest.mark.parametrize("make", [Net, Late])
def test_fp16_scales_its_loss_even_from_mid_window(make):
    def tiny(z, y):
        return 1e-6 * token_mean(z, y)  # Unscaled, its gradient underflows in float16.

    class Fast(make):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e5)

    guard, model, free = (
        OOMRecovery(),
        single(HalfOnly(), Fast, loss=tiny),
        single(None, Fast, loss=tiny),
    )
    fit(model, data(), guard, accumulate_grad_batches=2)
    fit(free, data(), accumulate_grad_batches=2)
    assert model.limit.types[-1] == torch.float16
    assert 0 < distance(model, free) < 0.01 * distance(free, single())
    assert kinds(guard)["amp_enabled"] == 1


@pytest.mark.usefixtures("no_bf16")
def test_an_overflow_in_fp16_lowers_the_scale_and_loses_no_batch():
    def large(z, y):
        return 1e3 * token_mean(z, y)

    guard, model, free = OOMRecovery(), single(HalfOnly(), loss=large), single(loss=large)
    fit(model, data(1), guard)
    fit(free, data(1))
    assert guard.state_dict()["loss_scale"] < 2**16
    assert distance(model, free) < 0.01 * distance(free, single())


def test_one_passing_failure_does_not_switch_it_on():
    class Once(Limit):
        def __call__(self, hidden):
            self.rows = 0 if len(self.passes) == 2 else None
            return super().__call__(hidden)

    guard, model, free = OOMRecovery(offload=False), single(Once()), single()
    fit(model, loader(6, 1, dtype=torch.float32), guard)
    fit(free, loader(6, 1, dtype=torch.float32))
    assert (kinds(guard), distance(model, free)) == ({"oom_recovered": 1}, 0)


def test_a_later_recovery_in_bf16_is_not_called_unchanged():
    class Tightens(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.limit.half_rows = 3 if batch_idx > 1 else None

    guard = OOMRecovery()
    fit(single(HalfOnly(), Tightens), data(), guard)
    recoveries = messages(guard, "oom_recovered")
    assert len(recoveries) > 1
    assert all("rounding of mixed precision" in message for message in recoveries)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_resumed_run_keeps_its_precision(precision, request):
    if precision == "fp16":
        request.getfixturevalue("no_bf16")
    through = single(HalfOnly())
    fit(through, data(), OOMRecovery(), max_epochs=2)
    fit(single(HalfOnly()), data(), OOMRecovery()).save_checkpoint("saved.ckpt")
    guard, resumed = OOMRecovery(), single(HalfOnly())
    fit(resumed, data(), guard, max_epochs=2, ckpt_path="saved.ckpt")
    assert resumed.limit.failures == 0
    assert distance(resumed, through) == 0
    assert precision in messages(guard, "amp_enabled")[0]


def test_another_model_starts_in_full_precision():
    guard, second, free = OOMRecovery(), single(), single()
    fit(single(HalfOnly()), data(), guard)
    fit(second, data(), guard)
    fit(free, data())
    assert distance(second, free) == 0
