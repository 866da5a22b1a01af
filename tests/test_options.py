import math

import pytest

from lightning_memguard.options import parse_limit


@pytest.mark.parametrize(
    ("value", "size"), [("16GiB", 2**34), ("16 gb", 16e9), ("1MiB", 2**20), (2.5e9, 2.5e9)]
)
def test_a_limit_is_read_in_bytes(value, size):
    assert parse_limit("limit", value) == size


@pytest.mark.parametrize(
    ("value", "meant"), [(16, "16GiB"), ("16", "16GiB"), (0.5, "0.5GiB"), (16_000, "16000MiB")]
)
def test_a_limit_that_cannot_be_meant_is_refused_with_a_spelling_that_works(value, meant):
    with pytest.raises(ValueError, match=f"limit='{meant}'"):
        parse_limit("limit", value)
    assert parse_limit("limit", meant) >= 2**29


@pytest.mark.parametrize("value", [0, -1, True, math.inf, math.nan, "lots", [2**30]])
def test_what_is_no_size_is_refused(value):
    with pytest.raises(ValueError, match="'16GiB'"):
        parse_limit("limit", value)
