import pickle
import random

from lightning_memguard.reporting.history import SampleHistory


def row(step, stage="train", **values):
    return {"step": step, "time": 0.0, "epoch": 0, "stage": stage, "rank": 0, **values}


def test_a_short_run_keeps_every_row():
    history = SampleHistory()
    for step in range(4000):
        history.add(row(step, host_rss_mib=1.0))
    assert list(history.frame().step) == list(range(4000))


def test_ten_million_steps_stay_bounded_evenly_spread_and_keep_their_spikes():
    history, noise = SampleHistory(), random.Random(0)
    spikes = {step: 200.0 + noise.random() for step in range(49, 10_000_000, 333_350)}
    for step in range(49, 10_000_000, 50):
        history.add(row(step, host_rss_mib=spikes.get(step, 100 + noise.random())))
    frame = history.frame()
    assert 1000 < len(frame) <= 4096
    assert len(pickle.dumps(history)) < 500_000
    assert spikes.keys() <= set(frame.step)
    assert frame.step.iloc[-1] == 9_999_999
    assert frame.step.is_monotonic_increasing
    assert frame.step.diff().max() < 20_000
    assert history.peaks() == {"host_rss_mib": max(spikes.values())}


def test_thinning_keeps_rare_columns_rare_stages_and_low_points():
    history = SampleHistory(capacity=64)
    for step in range(5000):
        values = {"host_rss_mib": step, "host_available_mib": 1 if step == 777 else 9}
        if step == 5:
            values["parameters_mib"] = 3.0
        history.add(row(step, "validate" if step == 1234 else "train", **values))
    assert {0, 5, 777, 1234, 4999} <= set(history.frame().step)
    assert len(history.frame()) <= 64


def test_a_rank_does_not_take_over_the_rows_of_another():
    history = SampleHistory()
    history.add(row(0, host_rss_mib=1.0))
    history.add(row(1, host_rss_mib=9.0))
    assert list(history.frame().step) == [0, 1]
    history.add(row(2, host_rss_mib=2.0, rank=1))
    assert history.peaks() == {"host_rss_mib": 2.0}
