"""The summary and the report claim no more about the weights than the events show."""

import pytest

from lightning_memguard.reporting.summary import RankFacts, summary
from tests.reporting.test_page import page_of, text_of, write

LEVELS = ["same weights", "same distribution, other random draws", "unverified (", "changed"]
SAME, RANDOM, UNVERIFIED, CHANGED = LEVELS


def levels_in(text):
    return [level for level in LEVELS if level in text]


@pytest.mark.parametrize(
    ("kinds", "gauges", "expected"),
    [
        ([], {}, []),
        (["leak", "allocator_pressure"], {}, []),
        (["oom_recovered"], {}, [SAME]),
        (["offload_enabled"], {}, [SAME]),
        (["recompute_enabled"], {}, [SAME]),
        (["oom_recovered", "random_split"], {}, [RANDOM]),
        (["oom_recovered", "random_split", "unverified_split"], {}, [UNVERIFIED]),
        (["oom_recovered", "unverified_split", "inexact_split"], {}, [CHANGED]),
        (["random_split", "amp_enabled"], {}, [CHANGED]),
        (["batch_skipped"], {}, [CHANGED]),
        (["oom_recovered", "oom_fatal"], {}, []),
        (["inexact_split", "oom_fatal"], {}, []),
        # Resumed runs: the gauges come from the checkpoint, and the events do not.
        ([], {"amp_flag": 1}, [CHANGED]),
        ([], {"recoveries_count": 7}, []),
    ],
)
def test_both_state_one_level_or_none(tmp_path, kinds, gauges, expected):
    ranks = {0: RankFacts(gauges, dict.fromkeys(kinds, 1))}
    text = summary(ranks, ending="fit finished", world_size=1, folder=None).plain
    assert levels_in(text) == expected
    assert ("Effect on training" in text) == bool(expected)
    write(tmp_path, *kinds, **gauges)
    assert levels_in(text_of(page_of(tmp_path), "verdict")) == expected


def test_the_worst_rank_decides_and_skips_add_up():
    counts = [{"oom_recovered": 1}, {"batch_skipped": 2}, {"batch_skipped": 1}]
    ranks = {rank: RankFacts({}, events) for rank, events in enumerate(counts)}
    text = summary(ranks, ending="fit finished", world_size=3, folder=None).plain
    assert levels_in(text) == [CHANGED]
    assert "Skipped batches: 3" in text
