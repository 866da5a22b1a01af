"""A wrong value anywhere in a run file costs its own line, with a warning, and nothing else."""

import json
import warnings

import pytest

from lightning_memguard import load_run
from lightning_memguard.cli.main import main

HEADER = {"format": "lightning-memguard", "version": 1, "rank": 0}
SAMPLE = {"step": 1, "time": 1e9, "epoch": 0, "stage": "train", "host_rss_mib": 400}
EVENT = {"kind": "leak", "step": 1, "message": "words", "rank": 0, "time": 1e9}
END = {"ended": "finished"}
NEVER_RIGHT = [True, [1], {"a": 1}, float("nan"), float("inf"), 10**400, -1e300]


def write(folder, samples=(SAMPLE,), events=(EVENT, END), header=HEADER):
    for name, records in {"samples": samples, "events": events}.items():
        lines = [json.dumps(record) for record in (header, *records)]
        (folder / f"{name}-rank0.jsonl").write_text("\n".join(lines))


def spoilt(record):
    for key, right in record.items():
        for value in [*NEVER_RIGHT, 5 if isinstance(right, str) else "n/a"]:
            yield {**record, key: value}


@pytest.mark.parametrize("record", [SAMPLE, EVENT, END], ids=["sample", "event", "end"])
def test_a_line_with_a_wrong_value_is_skipped_and_named(tmp_path, record):
    write(tmp_path)
    clean = load_run(tmp_path)
    for wrong in [*spoilt(record), {}, {"step": None}]:
        if record is SAMPLE:
            write(tmp_path, samples=[SAMPLE, wrong])
        else:
            write(tmp_path, events=[EVENT, wrong, END])
        with pytest.warns(UserWarning, match="1 damaged line.*line 3"):
            run = load_run(tmp_path)
        assert run.samples.equals(clean.samples)
        assert run.events.equals(clean.events)
        assert run.endings == clean.endings


def test_a_kind_is_printable(tmp_path):
    write(tmp_path, events=[EVENT | {"kind": "\ud800\0"}, END])
    with pytest.warns(UserWarning, match="1 damaged line"):
        assert load_run(tmp_path).events.empty


def test_a_wrong_header_is_refused(tmp_path, capsys):
    for header in spoilt({"format": HEADER["format"], "rank": 0}):
        write(tmp_path, header=HEADER | header)
        assert main(["report", str(tmp_path)]) == 2
        assert "is not a run file" in capsys.readouterr().err


def test_the_command_names_the_line_and_writes_the_page(tmp_path, capsys):
    write(tmp_path, samples=[SAMPLE, SAMPLE | {"host_rss_mib": "n/a"}])
    with (tmp_path / "events-rank0.jsonl").open("a") as file:
        file.write("\n" + "[" * 100_000)
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().err.endswith("skipped 1 damaged line(s), the first at line 3.\n")
    assert "400 MiB" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("samples", "event"),
    [
        ([SAMPLE | {"host_rss_mib": None, "time": None}], EVENT),
        ([SAMPLE | {"amp_flag": False}, SAMPLE | {"amp_flag": 1}], EVENT),
        # 0.1 wrote this limit under cudaMallocAsync.
        ([SAMPLE | {"device_peak_mib": 9, "device_limit_mib": 2.0**44}], EVENT),
        ([{"step": 0, "stage": "test", "host_rss_mib": 5}], EVENT | {"rank": 3, "step": -1}),
        ([SAMPLE | {"later": [1]}, SAMPLE | {"later": 2, "rank": "x"}], EVENT | {"later": {}}),
        ([SAMPLE | {"host_limit_mib": 0, "parameters_mib": -1}], EVENT | {"message": "\x1b\0"}),
    ],
)
def test_odd_but_valid_lines_are_kept(tmp_path, samples, event):
    write(tmp_path, samples, [event])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert len(load_run(tmp_path).samples) == len(samples)
        assert main(["report", str(tmp_path)]) == 0
