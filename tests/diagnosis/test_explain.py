import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_memguard import explain
from lightning_memguard.diagnosis import messages
from lightning_memguard.diagnosis.advice.errors import RunSettings, for_error
from lightning_memguard.diagnosis.catalog import ERRORS
from lightning_memguard.diagnosis.causes import KINDS, find_cause
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.units import GIB, KIB, MIB
from tests.diagnosis.samples import LOOK_ALIKES, SAMPLES, new

if sys.version_info >= (3, 11):
    from re._parser import parse
else:
    from sre_parse import parse


def advice(name, **settings):
    message = classify(RuntimeError(SAMPLES[name].text))
    return for_error(message, find_cause(message)[0], [], RunSettings(**settings))


@pytest.mark.parametrize("name", SAMPLES)
def test_each_format(name):
    sample = SAMPLES[name]
    found = explain(sample.text)
    assert (found.cause, found.device, found.requested, found.ambiguous) == sample[1:]
    assert ("ambiguous" in found.summary) == sample.ambiguous
    assert found.advice
    assert explain(RuntimeError(sample.text)) == found
    # Recovery prints the diagnosis into the log that is explained later.
    assert explain(str(found)) is None


@pytest.mark.parametrize("text", LOOK_ALIKES, ids=range(len(LOOK_ALIKES)))
def test_a_look_alike_is_no_memory_error(text):
    assert explain(text) is None
    assert explain(RuntimeError(text)) is None


@pytest.mark.parametrize(
    ("name", "total", "allocated", "reserved", "free"),
    [
        ("too large", 24 * GIB, 22.25 * GIB, 22.5 * GIB, 512 * MIB),
        ("too large, old", 8 * GIB, 7 * GIB, 7.25 * GIB, 0),
        ("too large, older", 11 * GIB, 10.25 * GIB, 10.25 * GIB + 64 * MIB, 128 * KIB),
        ("async", 16 * GIB, 15 * GIB, None, 0),
        ("XPU without free", 16 * GIB, 300 * MIB, 300 * MIB, None),
        ("MPS", None, 16.5 * GIB, None, None),
        ("cut by torch", None, None, None, None),
    ],
)
def test_sizes(name, total, allocated, reserved, free):
    found = explain(SAMPLES[name].text)
    assert (found.total, found.allocated) == (total, allocated)
    assert (found.reserved, found.free) == (reserved, free)


def test_private_pools_and_a_misspelt_capacity_change_nothing():
    text = SAMPLES["fragmented"].text
    pools = ", with 1.00 GiB allocated in private pools (e.g., CUDA Graphs), and"
    assert explain(text.replace(", and", pools).replace("capacity", "capacty")) == explain(text)


def test_the_summary_shows_the_arithmetic():
    assert explain(SAMPLES["neighbour"].text).summary == (
        "Torch needed 256 MiB more with 32 MiB free, and other processes held 71.2 GiB of the "
        "device's 80 GiB."
    )


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("too large", "Give explain the whole traceback"),
        ("absurd", "print(a.shape, b.shape)"),
        ("fragmented", "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True "),
        ("fragmented, old", "export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128 "),
        ("fragmented, HIP", "export PYTORCH_HIP_ALLOC_CONF=expandable_segments:True "),
        ("neighbour", "nvidia-smi  # pid 9041 held 70.5 GiB, pid 812 held 512 MiB"),
        ("another library", "export TF_FORCE_GPU_ALLOW_GROWTH=true"),
        ("capped", "torch.cuda.set_per_process_memory_fraction(1.0)"),
        ("pinning", "DataLoader(..., pin_memory=False)"),
        ("worker killed", "DataLoader(..., num_workers="),
        ("bus error", "docker run --shm-size="),
    ],
)
def test_the_best_remedy_comes_first(name, first):
    assert advice(name)[0].startswith(first)


@pytest.mark.parametrize("name", ["plenty free", "plenty free under a cap"])
def test_plenty_free_points_at_the_loader(name):
    remedies = advice(name)
    assert "num_workers" in remedies[0]
    assert "pin_memory" in remedies[1]
    assert "max_split_size_mb" not in str(explain(SAMPLES[name].text))


def test_old_torch_is_not_told_of_expandable_segments():
    assert "expandable_segments" not in "".join(advice("fragmented, old"))


def test_loader_advice_follows_the_loader():
    assert "num_workers=6)" in advice("plenty free", num_workers=12, pin_memory=True)[0]
    assert "DataLoader" not in "".join(advice("plenty free", num_workers=0, pin_memory=False))


def test_a_message_without_a_traceback_is_never_taken_for_a_step():
    for name in SAMPLES:
        assert not any("MemGuard" in each or "batch_size" in each for each in advice(name)), name


def test_the_hosts_own_refusal_says_nothing_of_workers():
    assert "worker" not in "".join(advice("CPU"))


def test_expandable_segments_are_advised_only_where_they_can_be_switched_on():
    text = SAMPLES["fragmented"].text
    already_on = text[: text.index(" If reserved")]
    on_windows = f"UserWarning: expandable_segments not supported on this platform\n{text}"
    for log, is_advised in ((text, True), (already_on, False), (on_windows, False)):
        assert explain(log).cause == "fragmentation"
        assert ("expandable_segments:True" in str(explain(log))) == is_advised


def test_a_launchers_error_is_read_like_a_log():
    class ProcessRaisedException(Exception):
        pass

    text = SAMPLES["too large"].text
    assert explain(ProcessRaisedException(f"-- Process 1 terminated:\n{text}")) == explain(text)
    assert explain(ValueError(text)) is None


def test_a_wrong_type_is_named():
    with pytest.raises(TypeError, match="exception or a str; got bytes"):
        explain(b"Killed")


_SIZES = st.sampled_from(["0 bytes", "1 bytes", "2.00 MiB", "7.50 GiB", "9" * 24 + " GiB"])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.builds(new, _SIZES, _SIZES, _SIZES, _SIZES, _SIZES), st.integers(45, 300))
def test_any_sizes_cut_anywhere_get_advice(text, length):
    assert explain(text[:length]).advice


def test_no_cue_is_optional_in_its_pattern():
    """A cue that a match can lack would hide that match."""
    for pattern in (each for patterns in messages._FORMATS.values() for each in patterns):
        parts, cues = parse(messages._source(pattern)), messages._cues(pattern)
        required = "".join(chr(value) if op.name == "LITERAL" else " " for op, value in parts)
        assert cues, pattern
        assert all(cue in required for cue in cues), pattern


def test_each_kind_of_error_has_a_cause():
    assert {known.kind for known in ERRORS} == set(KINDS)
