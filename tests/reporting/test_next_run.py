"""The summary and the report count the steps, and give settings only as far as they are known."""

import json
import pickle

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from torch.utils.data import BatchSampler, DataLoader

from lightning_memguard import MemGuard, load_run
from lightning_memguard.reporting.next_run import NEXT_RUN, how_steps_ran, settings
from lightning_memguard.reporting.run_files import RunWriter
from lightning_memguard.reporting.tally import RecoveryTally, StepRecord, merged
from tests.callbacks.models import Model, loader
from tests.callbacks.speakers import Recoverer, Speaker, split
from tests.reporting.test_page import page_of, text_of
from tests.support.trainers import quiet_trainer

GIB = 2**30


def tally_with(*steps, stage="train", batch_size=16, accumulation=1):
    tally = RecoveryTally()
    for fields in steps:
        tally.add(StepRecord(stage=stage, **fields))
    for each in tally.loaders:
        each.batch_size, each.accumulation = batch_size, accumulation
    return tally


def code_of(tally):
    return [code for line in settings(tally) if (code := line.partition("#")[0].strip())]


@pytest.mark.parametrize(
    ("steps", "batch_size", "accumulation", "expected"),
    [
        ([split(16, 8), split(16, 4), split(16, 8)], 16, 1, (4, 4)),
        ([split(16, 4, cost=32), split(16, 3, cost=32, fitting_cost=8)], 16, 1, (4, 4)),
        ([split(16, 4, cost=32), split(16, 3, cost=32, fitting_cost=6)], 16, 1, (2, 8)),
        ([split(16, 4, cost=32), split(16, 3, cost=64, fitting_cost=16)], 16, 1, (2, 8)),
        ([split(16, 8)], 16, 3, (8, 6)),
        ([split(12, 5)], 12, 1, (4, 3)),
        ([split(17, 9)], 17, 1, (1, 17)),
        ([split(6, 3)], 16, 1, (2, 8)),  # Only the short last batch.
        ([split(32, 8)], 16, 1, (4, 4)),  # Two rows a sample.
        ([split(16, 8, methods=["split", "retried"])], 16, 1, (8, 2)),
    ],
)
def test_the_batch_size_fits_and_keeps_the_effective_batch(
    steps, batch_size, accumulation, expected
):
    tally = tally_with(*steps, batch_size=batch_size, accumulation=accumulation)
    code = "DataLoader(batch_size={}), Trainer(accumulate_grad_batches={})".format(*expected)
    assert settings(tally) == [
        f"{code}  # training; the effective batch stays {batch_size * accumulation}"
    ]


@pytest.mark.parametrize(
    "fields",
    [
        split(16, 1, methods=["split", "offloaded"]),
        split(32, 1),
        {"methods": ["offloaded"], "rows": 16, "splittable": False},
        {"methods": ["recomputed"], "rows": 16},
        {"methods": ["skipped"], "rows": 16},
        {"methods": ["retried"], "rows": 16},
    ],
)
def test_no_batch_size_is_given_that_has_not_been_seen_to_fit(fields):
    assert code_of(tally_with(fields)) == []


def test_the_wording():
    whole = {"rows": 16, "cost": 1600, "fitting_cost": 550, "splittable": False}
    tally = tally_with(
        {},
        split(16, 8, splittable=False, seconds=2, lost_seconds=0.5),
        {"methods": ["recomputed"], "rows": 16, "seconds": 200},
        {"methods": ["offloaded"], "moved_bytes": GIB, **whole},
        {"methods": ["offloaded"], "moved_bytes": 2 * GIB},
    )
    tally.add_overflow("optimizer", 3 * GIB, 1)
    tally.add_overflow("on_train_epoch_end", GIB)
    assert how_steps_ran(tally) == [
        "Training steps: 2 of 5 offloaded, 1 of 5 with activation checkpointing, 1 of 5 split",
        "Time lost to recovery: at least 1.50 s; the recovered steps took 3 min",
    ]
    assert settings(tally) == [
        "DataLoader(batch_size=8), Trainer(accumulate_grad_batches=2)  # training; the effective "
        "batch stays 16",
        "# These smaller batches fit, but are not known to give the whole batch's result.",
        "# Use activation checkpointing (torch.utils.checkpoint) on your blocks, as 1 step "
        "(training) did.",
        "# 2 steps (training) needed up to 2 GiB of slower memory. No setting is known to fit.",
        '# Try batches of 5 rows, or Trainer(precision="bf16-mixed").',
        "# A smaller batch is not known to give the same result for this step.",
        "# Outside the steps (optimizer), 3 GiB was in slower memory. Try foreach=False, or an "
        "optimizer with less state, such as torch.optim.Adafactor, which gives other updates.",
        "# Outside the steps (on_train_epoch_end), 1 GiB was in slower memory.",
    ]
    assert settings(tally_with(split(16, 8, equal_weights=False)))[1:] == [
        "# The update changes: your loss is no mean over rows, which accumulation assumes."
    ]


@pytest.mark.parametrize(("cost", "lines"), [(1600, 1), (3200, 3)])
def test_micro_batches_cure_a_step_that_ran_whole_only_if_its_rows_are_no_larger(cost, lines):
    observed = {"methods": ["offloaded"], "rows": 16, "cost": cost}
    assert len(settings(tally_with(observed, split(16, 4, cost=1600)))) == lines


def test_mixed_precision_is_given_as_it_ran():
    tally = tally_with({"methods": ["amp"], "precision": "16-mixed"})
    assert code_of(tally) == ['Trainer(precision="16-mixed")']
    tally.add(StepRecord(stage="train", **split(16, 8, methods=["split", "amp"])))
    assert code_of(tally)[0].startswith("DataLoader(batch_size=8)")


def test_the_fullest_rank_sets_the_batch_and_times_do_not_add_up():
    ranks = [tally_with({}, split(16, rows, lost_seconds=rows)) for rows in (8, 2)]
    total = merged(pickle.loads(pickle.dumps([*ranks, tally_with({}, {})])))
    assert (total.steps, total.loaders[0].methods) == ({"train": 6}, {"split": 2})
    assert total.lost_seconds == 8
    assert code_of(total) == ["DataLoader(batch_size=2), Trainer(accumulate_grad_batches=8)"]


def halving(stage, index):
    return split(2, 1, lost_seconds=1) if index else None


def test_the_summary_ends_and_the_report_begins_with_the_same_settings(capsys, tmp_path):
    guard = MemGuard(recovery=False)
    trainer = quiet_trainer(guard, Recoverer(halving), accumulate_grad_batches=3)
    trainer.fit(Model(), loader(4), loader(2))
    lines = [line.strip() for line in capsys.readouterr().err.splitlines()]
    ending = [
        NEXT_RUN,
        "DataLoader(batch_size=1), Trainer(accumulate_grad_batches=6)  # training; the effective "
        "batch stays 6",
        "DataLoader(batch_size=1)  # validation",
    ]
    counts = ["Training steps: 3 of 4 split", "Validation steps: 1 of 2 split"]
    assert (lines[2:4], lines[-3:]) == (counts, ending)
    for page in (guard.report().read_text(), page_of(tmp_path)):
        top = text_of(page, "verdict")
        assert all(" ".join(line.split()) in top for line in counts + ending)


def test_each_loader_has_its_own_size_and_a_batch_sampler_has_none():
    recoverer = Recoverer(lambda stage, index: split(4, 2))
    data = RandomDataset(32, 8)
    sampled = DataLoader(data, batch_sampler=BatchSampler(range(8), 4, False))
    model = BoringModel()
    model.validation_step = lambda batch, batch_idx, dataloader_idx: None
    quiet_trainer(recoverer).fit(model, sampled, {"a": DataLoader(data, 4), "b": sampled})
    assert [each.batch_size for each in recoverer._tally.loaders] == [0, 4, 0]
    expected = ["Trainer(accumulate_grad_batches=2)", "DataLoader(batch_size=2)"]
    assert code_of(recoverer._tally) == expected


def test_a_new_trainer_starts_a_new_tally_and_a_fatal_error_gives_no_settings(capsys):
    guard, recoverer = MemGuard(recovery=False), Recoverer(halving)
    quiet_trainer(guard, recoverer).fit(Model(), loader(4))
    trainer = quiet_trainer(guard, recoverer, Speaker(("oom_fatal", "a")))
    trainer.fit(Model(), loader(2))
    trainer.validate(Model(), loader(3), verbose=False)
    assert recoverer._tally.steps == {"train": 2, "validate": 3}
    assert capsys.readouterr().err.count(NEXT_RUN) == 1
    assert NEXT_RUN not in guard.report().read_text()


def test_the_tally_is_on_disk_while_the_run_goes_on(tmp_path):
    seen = []
    look = LambdaCallback(on_train_end=lambda *_: seen.append(load_run(tmp_path).tallies))
    quiet_trainer(MemGuard(recovery=False), Recoverer(halving), look).fit(Model(), loader(4))
    assert seen[0][0].loaders[0].methods == {"split": 3}


def test_a_wrong_value_in_the_stored_tally_costs_only_the_tally(tmp_path):
    writer, tally = RunWriter(tmp_path, 0), tally_with(split(16, 4))
    writer.sample({"step": 0})
    writer.tally(tally)
    writer.close()
    assert load_run(tmp_path).tallies == {0: tally}
    path = tmp_path / "steps-rank0.json"
    right = json.loads(path.read_text())
    for value in (-1, [1], {"a": "b"}, None, float("nan"), 10**400):
        records = [right | {key: value} for key in ("steps", "seconds", "loaders")]
        first = right["loaders"][0]
        records += [right | {"loaders": [first | {key: value}]} for key in ("rows", "methods")]
        for record in records:
            path.write_text(json.dumps(record))
            with pytest.warns(UserWarning, match="damaged"):
                assert load_run(tmp_path).tallies == {}
