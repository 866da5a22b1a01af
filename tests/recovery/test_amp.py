"""Mixed precision is the last rung, and a trial."""

import pytest
import torch

from lightning_memguard import OOMRecovery
from lightning_memguard.recovery.fallbacks import mixed_precision as amp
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
    monkeypatch.setattr(amp, "has_native_bf16", lambda _: False)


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
    assert "One row does not fit" in str(raised.value)
    assert set(kinds(guard)) == {"oom_fatal"}
    assert guard.state_dict().get("amp") is None
    assert model.trainer.precision == "32-true"
    assert distance(model, single()) == 0


@pytest.mark.usefixtures("no_bf16")
def test_fp16_starts_with_its_scaler_as_if_the_trainer_had_it():
    guard, model, free = OOMRecovery(), single(HalfOnly()), single()
    trainer = fit(model, data(), guard, accumulate_grad_batches=2, gradient_clip_val=0.5)
    scaler = torch.amp.GradScaler("cpu")
    plugin = amp.lightning_module(trainer, "plugins").MixedPrecision("16-mixed", "cpu", scaler)
    fit(free, data(), plugins=plugin, accumulate_grad_batches=2, gradient_clip_val=0.5)
    assert distance(model, free) == 0
    assert kinds(guard)["amp_enabled"] == 1
    assert trainer.global_step == 2
    assert trainer.precision == "32-true"
    assert guard.state_dict()["scaler"] == scaler.state_dict()


@pytest.mark.usefixtures("no_bf16")
def test_fp16_does_not_start_in_mid_window():
    with pytest.raises(torch.OutOfMemoryError, match='precision="16-mixed"'):
        fit(single(HalfOnly(), Late), data(), OOMRecovery(), accumulate_grad_batches=2)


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
