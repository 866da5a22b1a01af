import json
import os
import signal
import threading

import numpy as np
import psutil
import pytest

from lightning_memguard import Event, load_run
from lightning_memguard.reporting.run_files import RunWriter
from tests.support.isolation import run_isolated


def write(folder, steps, rank=0, close=True):
    writer = RunWriter(folder, rank)
    for step in steps:
        writer.sample({"step": step, "rank": rank, "host_rss_mib": 100.5 + step})
    writer.event(Event("leak", 1, "naïve 漢字\n  second\u2028line", rank))
    writer.close() if close else writer._close_files()
    return writer


def open_files(folder):
    return [file.path for file in psutil.Process().open_files() if str(folder) in file.path]


def test_ranks_load_in_order_with_their_events_and_endings(tmp_path):
    for rank in (10, 2, 0):
        write(tmp_path, range(2), rank, close=rank != 2)
    run = load_run(tmp_path)
    assert run.samples["rank"].tolist() == [0, 0, 2, 2, 10, 10]
    assert run.samples["host_rss_mib"].tolist() == [100.5, 101.5] * 3
    assert run.events["rank"].tolist() == [10, 2, 0]
    assert set(run.events["message"]) == {"naïve 漢字\n  second\u2028line"}
    assert run.endings == {0: "finished", 2: None, 10: "finished"}


def _write_and_die(folder):
    writer = RunWriter(folder, 0)
    writer.sample({"step": 7})
    writer.event(Event("stall", 7, "stuck"))
    os.kill(os.getpid(), signal.SIGKILL)


def test_everything_written_outlives_a_sigkill(tmp_path):
    with pytest.raises(ChildProcessError, match="-9"):
        run_isolated(_write_and_die, tmp_path)
    run = load_run(tmp_path)
    assert (list(run.samples["step"]), list(run.events["kind"])) == ([7], ["stall"])
    assert run.endings == {0: None}


@pytest.mark.filterwarnings("error")
def test_a_file_cut_at_any_byte_gives_its_whole_lines(tmp_path):
    write(tmp_path, range(2))
    path = tmp_path / "samples-rank0.jsonl"
    content = path.read_bytes()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        assert len(load_run(tmp_path).samples) == max(content[:size].count(b"}") - 1, 0)


@pytest.mark.filterwarnings("error")
def test_a_restart_appends_after_a_torn_line(tmp_path):
    write(tmp_path, range(2))
    with (tmp_path / "samples-rank0.jsonl").open("a") as file:
        file.write('{"step":2,"ho')
    write(tmp_path, [1, 2], close=False)
    run = load_run(tmp_path)
    assert (run.samples["step"].tolist(), run.endings) == ([0, 1, 1, 2], {0: None})


def test_damage_in_the_middle_is_skipped_and_named(tmp_path):
    write(tmp_path, range(3))
    path = tmp_path / "samples-rank0.jsonl"
    path.write_bytes(path.read_bytes().replace(b'{"step":1', b"\0\0\xff"))
    with pytest.warns(UserWarning, match="1 damaged line.*line 3"):
        assert load_run(tmp_path).samples["step"].tolist() == [0, 2]


@pytest.mark.parametrize(("old", "new"), [('"step":1', '"step":"n/a"'), ('"ended"', ',"ended"')])
def test_a_whole_but_wrong_line_is_not_taken_for_a_torn_one(tmp_path, old, new):
    write(tmp_path, range(3))
    path = tmp_path / "events-rank0.jsonl"
    path.write_text(path.read_text().replace(old, new))
    with pytest.warns(UserWarning, match="1 damaged line"):
        assert len(load_run(tmp_path).samples) == 3


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    write(tmp_path, range(3))
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    run = load_run(tmp_path)
    assert (run.samples["step"].tolist(), run.endings) == ([0, 1, 2], {0: "finished"})


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"format":"lightning-memguard","version":2,"rank":0}\n', "version 2.*Upgrade"),
        ('{"format":"other"}\n', "not a run file"),
        ('{"step":1}\n', "not a run file"),
        ("step,rank\n1,0\n", "not a run file"),
    ],
)
def test_another_format_is_refused(tmp_path, content, reason):
    (tmp_path / "samples-rank0.jsonl").write_text(content)
    with pytest.raises(ValueError, match=reason):
        load_run(tmp_path)


def test_a_lone_run_is_found_from_above_and_several_are_listed(tmp_path):
    with pytest.raises(FileNotFoundError, match="No run files"):
        load_run(tmp_path)
    write(tmp_path / "logs [1]/version_0/memguard", range(2))
    assert load_run(tmp_path / "logs [1]").folder.parent.name == "version_0"
    write(tmp_path / "logs [1]/version_1/memguard", range(2))
    with pytest.raises(ValueError, match=r"(?s)2 runs.*version_0.*version_1"):
        load_run(tmp_path)


def test_lines_are_strict_json_without_unknown_values(tmp_path):
    writer = RunWriter(tmp_path, 0)
    writer.sample({"step": 1, "a": None, "b": float("nan"), "c": np.float32(0.5)})
    writer.close()
    header, row = map(json.loads, (tmp_path / "samples-rank0.jsonl").read_text().splitlines())
    assert header == {"format": "lightning-memguard", "version": 1, "rank": 0}
    assert row == {"step": 1, "c": 0.5}


def test_a_folder_that_cannot_be_written_gives_one_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot write its run files") as caught:
        write(tmp_path / "file" / "run", range(5))
    assert len(caught) == 1


def test_threads_lose_no_line_even_across_a_close(tmp_path):
    writer = RunWriter(tmp_path, 0)

    def work():
        for step in range(200):
            writer.event(Event("notice", step, "x" * 5000))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    writer.sample({"step": 0})
    writer.close(KeyError("k"))
    for thread in threads:
        thread.join()
    run = load_run(tmp_path)
    assert (len(run.events), run.endings) == (800, {0: "KeyError"})
    assert not open_files(tmp_path)


def test_a_file_or_a_line_that_is_too_large_is_refused(tmp_path):
    write(tmp_path, range(2))
    path = tmp_path / "samples-rank0.jsonl"
    for size, reason in [(2**30 + 1, "at most 1 GiB"), (17 * 2**20, "line 4 is longer than 16")]:
        os.truncate(path, size)  # Sparse, so it takes no disk.
        with pytest.raises(ValueError, match=reason):
            load_run(tmp_path)


def test_a_pipe_in_place_of_a_file_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "samples-rank0.jsonl")
    with pytest.raises(ValueError, match="not a run file"):
        load_run(tmp_path)
