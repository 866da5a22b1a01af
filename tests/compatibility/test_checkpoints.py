"""Checkpoints that 0.1.2 wrote resume to the right weights, and keep what recovery had learned."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from tests.compatibility.runs import RUNS, alone, bundled
from tests.support.isolation import run_on_simulated_cuda

STORED = Path(__file__).parent / "releases/0.1.2"
pytestmark = pytest.mark.filterwarnings(
    "ignore:Be aware that when using `ckpt_path`", "ignore:You're resuming from a checkpoint"
)


def resume(name, *callbacks, **options):
    return RUNS[name].fit(*callbacks, ckpt_path=STORED / f"{name}.ckpt", **options)


def assert_same_weights(model, expected):
    assert model.trainer.global_step == expected.trainer.global_step == 6
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-7)


def resume_on_the_same_device(name, make_guard):
    run = RUNS[name]
    guard = make_guard(**run.options)
    with run.on_its_device():
        model = resume(name, guard)
    assert "oom_recovered" not in [event.kind for event in guard.events]
    return model


@pytest.mark.parametrize(
    "name", ["healthy", "split_alone", "split_bundled", "recomputed", "gave_up"]
)
def test_a_resumed_run_ends_on_the_free_runs_weights(name):
    run = RUNS[name]
    assert_same_weights(resume(name, run.guard()), run.fit())


@pytest.mark.parametrize(
    ("name", "gauge", "value"),
    [
        ("split_alone", "recoveries_count", 1),
        ("split_bundled", "recoveries_count", 1),
        ("gave_up", "recoveries_count", 1),
        ("bf16", "amp_flag", 1),
    ],
)
def test_the_gauges_go_on(name, gauge, value):
    guard = bundled()
    resume(name, guard)
    assert guard.history()[gauge].iloc[-1] == value


def plan_holds(name, make_guard):
    with RUNS[name].on_its_device(), pytest.raises(torch.OutOfMemoryError):
        resume(name)
    assert_same_weights(resume_on_the_same_device(name, make_guard), RUNS[name].fit())


@pytest.mark.parametrize("make_guard", [alone, bundled])
@pytest.mark.parametrize("name", ["split_alone", "split_bundled", "recomputed"])
def test_a_resumed_plan_does_not_fail_again(name, make_guard):
    run_on_simulated_cuda(plan_holds, name, make_guard)


def stays_in_bf16():
    model = resume_on_the_same_device("bf16", bundled)
    assert_same_weights(model, resume("bf16", precision="bf16-mixed"))


def stays_in_fp16_at_its_scale():
    stored = torch.load(STORED / "fp16.ckpt")["callbacks"]["OOMRecovery"]["scaler"]["scale"]
    assert stored < torch.amp.GradScaler().get_scale()
    model = resume_on_the_same_device("fp16", alone)
    plugin = MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler(init_scale=stored))
    assert_same_weights(model, resume("fp16", plugins=plugin))


@pytest.mark.parametrize("check", [stays_in_bf16, stays_in_fp16_at_its_scale])
def test_mixed_precision_goes_on_as_lightnings_own_would(check):
    run_on_simulated_cuda(check)
