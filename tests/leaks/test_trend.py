import math
import pickle
import random

import pytest

from lightning_memguard.leaks.trend import Trend


def growths(curve, batches, *, every=16, noise=0.0, seed=0):
    """What a trend says of a curve in MiB, by batch."""
    rng, trend = random.Random(seed), Trend(32)
    for batch in range(1, batches, every):
        if growth := trend.add(batch, batch, 500 + curve(batch) + noise * rng.random() ** 3):
            yield batch, growth


def first_lasting(curve, batches, **options):
    lasting = (found for found in growths(curve, batches, **options) if found[1].batches >= 350)
    return next(lasting, None)


@pytest.mark.parametrize("onset", [0, 1000, 20_000])
def test_a_leak_gets_its_rate_and_its_onset(onset):
    batch, growth = first_lasting(lambda batch: 0.5 * max(0, batch - onset), onset + 400, noise=4)
    assert growth.rate == pytest.approx(0.5, rel=0.1)
    assert growth.since_step == pytest.approx(onset, abs=24)
    assert growth.amount == pytest.approx(0.5 * (batch - onset), rel=0.1)


def test_warm_up_is_not_taken_for_the_onset():
    _, growth = first_lasting(lambda batch: 30 * min(batch, 10) + 0.5 * max(0, batch - 600), 1000)
    assert growth.since_step == pytest.approx(600, abs=24)


def test_a_jump_neither_hides_a_leak_nor_swells_its_rate():
    _, growth = first_lasting(lambda batch: 0.5 * batch + 900 * (batch > 150), 400)
    assert growth.rate == pytest.approx(0.5, rel=0.3)


@pytest.mark.parametrize(
    ("curve", "batches", "rate"),
    [
        pytest.param(lambda batch: batch / 256, 16_000, 1 / 256, id="slow"),
        pytest.param(lambda batch: 50 * (batch // 1000), 8000, 0.05, id="once an epoch"),
        pytest.param(lambda batch: batch % 200 + batch / 10, 3000, 0.1, id="under a sawtooth"),
    ],
)
def test_slow_growth_shows_at_its_own_scale(curve, batches, rate):
    assert first_lasting(curve, batches)[1].rate == pytest.approx(rate, rel=0.3)


HEALTHY = {
    "flat": lambda batch: 0,
    "warm-up": lambda batch: 60 * math.log(batch),
    "one jump": lambda batch: 900 * (batch > 700),
    "three jumps": lambda batch: 300 * ((batch > 100) + (batch > 700) + (batch > 1500)),
    "bounded queue": lambda batch: min(batch, 300),
    "random cache": lambda batch: 200 * (1 - math.exp(-batch / 200)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_levels_off_is_no_lasting_growth(name):
    for seed in range(5):
        assert first_lasting(HEALTHY[name], 5000, noise=10, seed=seed) is None


def test_memory_is_bounded_over_ten_million_batches():
    trend = Trend(1e12)
    for batch in range(0, 10**7, 256):
        trend.add(batch, batch, batch)
    assert len(pickle.dumps(trend)) < 30_000
