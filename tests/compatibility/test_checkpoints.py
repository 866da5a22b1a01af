"""Checkpoints that a release wrote resume to the right weights, and keep what recovery learned."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from lightning_memguard import MemoryMonitor
from tests.compatibility import pickled
from tests.compatibility.runs import RELEASES, RUNS, alone, bundled

pytestmark = pytest.mark.filterwarnings(
    "ignore:Be aware that when using `ckpt_path`",
    "ignore:You're resuming from a checkpoint",
    "ignore:.*no `val_dataloader`",
)
PLANS = ["split_alone", "split_bundled", "validation_split", "recomputed", "offloaded"]


def checkpoints(*names):
    """One case for each release that has a checkpoint of that name."""
    paths = [folder / f"{name}.ckpt" for folder in RELEASES for name in names]
    assert {path.stem for path in paths if path.exists()} == set(names)
    return pytest.mark.parametrize(
        "path", [path for path in paths if path.exists()], ids=lambda p: f"{p.parent.name}-{p.stem}"
    )


def resume(path, *callbacks, **options):
    return RUNS[path.stem].fit(*callbacks, ckpt_path=path, accelerator="cpu", **options)


def assert_same_weights(model, expected):
    assert model.trainer.global_step == expected.trainer.global_step == 6
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-7)


@checkpoints("healthy", "split_bundled", "uncompiled", "gave_up", "host_pressure")
def test_a_resumed_run_ends_on_the_free_runs_weights(path):
    assert_same_weights(resume(path, bundled()), RUNS[path.stem].fit())


@checkpoints("skipped")
def test_a_run_that_skipped_a_batch_goes_on_as_in_plain_lightning(path):
    guard = bundled(**RUNS["skipped"].options)
    assert_same_weights(resume(path, guard), resume(path))
    assert guard.history()["skipped_batches_count"].iloc[-1] == 1


@checkpoints("uncompiled", "gave_up", "bf16")
def test_the_count_of_recoveries_goes_on(path):
    guard = bundled()
    resume(path, guard)
    assert guard.history()["recoveries_count"].iloc[-1] == 1


def assert_plan_holds(path, run, make_guard):
    """A failure that the checkpoint has foreseen does not count as a new one."""
    guard, monitor = make_guard(**run.options), MemoryMonitor()
    watchers = [monitor] if make_guard is alone else []
    resumed = run.fit(run.limit(), guard, *watchers, ckpt_path=path, accelerator="cpu")
    assert_same_weights(resumed, run.fit())
    history = (monitor if watchers else guard).history()
    assert history["recoveries_count"].iloc[-1] == (2 if run.validation_shapes else 1)


@pytest.mark.parametrize("make_guard", [alone, bundled])
@checkpoints(*PLANS)
def test_a_resumed_plan_holds(path, make_guard):
    with pytest.raises(torch.OutOfMemoryError):
        resume(path, RUNS[path.stem].limit())
    assert_plan_holds(path, RUNS[path.stem], make_guard)


@pytest.mark.parametrize("name", ["split_bundled", "recomputed"])
def test_so_does_a_plan_that_is_written_today(name):
    run = RUNS[name]
    run.fit(run.limit(), run.guard(), max_epochs=1).trainer.save_checkpoint("today.ckpt")
    assert_plan_holds("today.ckpt", run, alone)


@checkpoints("bf16")
def test_bf16_goes_on_as_lightnings_own_would(path):
    guard = bundled()
    assert_same_weights(resume(path, guard), resume(path, precision="bf16-mixed"))
    assert guard.history()["amp_flag"].iloc[-1] == 1


@checkpoints("fp16")
def test_fp16_goes_on_at_its_scale(path):
    state = torch.load(path, "cpu")["callbacks"]["OOMRecovery"]
    scale = state["scaler"]["scale"] if state["version"] == 1 else state["loss_scale"]
    assert scale < torch.amp.GradScaler("cpu").get_scale()
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))
    assert_same_weights(resume(path, alone()), resume(path, plugins=plugin))


@checkpoints("pickled")
def test_callbacks_among_the_hyperparameters_keep_their_options_and_work(path):
    checkpoint = torch.load(path, weights_only=False)
    guard, free = checkpoint["hyper_parameters"]["guard"], pickled.Leaky(None)
    assert {"oom_recovered", "leak"} <= {event.kind for event in guard.events}
    _, recovery, leaks, host, stall, relay = guard._bundled
    assert (recovery._label, recovery._options.min_micro_batch) == ("mine", 2)
    assert (leaks._min_growth, host._limit_bytes, stall._timeout_s) == (4 * 2**20, 2**40, 600)
    assert relay._function is pickled.hear

    resumed = pickled.Leaky(guard)
    resumed.load_state_dict(checkpoint["state_dict"])
    pickled.fit(resumed, 1).save_checkpoint("today.ckpt")
    pickled.fit(free, 2)
    torch.testing.assert_close(resumed.weight, free.weight, rtol=0, atol=1e-10)
    assert torch.load("today.ckpt", weights_only=False)["hyper_parameters"]["guard"].events
