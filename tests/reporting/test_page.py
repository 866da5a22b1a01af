import base64
import contextlib
import html
import io
import re
import resource

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch

from lightning_memguard import Event, MemGuard, load_run
from lightning_memguard.cli.main import main
from lightning_memguard.probes.process import status_bytes
from lightning_memguard.reporting.charts import thin
from lightning_memguard.reporting.page import write_report
from lightning_memguard.reporting.run_files import RunWriter
from lightning_memguard.reporting.summary import RankFacts, imbalance, summary
from tests.callbacks.models import Model, loader
from tests.support.isolation import run_isolated
from tests.support.trainers import quiet_trainer

KILLED = object()


def write(folder, *kinds, rank=0, steps=3, end=None, message="words", **columns):
    writer = RunWriter(folder, rank)
    for step in range(steps):
        writer.sample({"step": step, "time": 1e9 + step, "stage": "train", **columns})
    for kind in kinds:
        writer.event(Event(kind, 1, message, rank))
    writer._close_files() if end is KILLED else writer.close(end)


def page_of(folder):
    return write_report(load_run(folder), None).read_text(encoding="utf-8")


def text_of(page, section):
    body = re.search(rf'<section id="{section}".*?</section>', page, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def chart_texts(page):
    """By title, the labels of each chart, which matplotlib repeats in comments."""
    images = re.findall(r'alt="(.*?) over the run" src="data:image/svg\+xml;base64,(.*?)"', page)
    return {
        title: re.findall("<!-- (.*?) -->", base64.b64decode(image).decode())
        for title, image in images
    }


@pytest.mark.parametrize(
    ("kinds", "options", "expected"),
    [
        ([], {}, "The run finished with no memory trouble."),
        (["oom_recovered"], {}, "after recovering from 1 out-of-memory step. Effect on training"),
        (["oom_recovered"], {"recoveries_count": 1200}, "recovering from 1,200 out-of-memory"),
        (["inexact_split"], {}, "Effect on training: changed (micro-batches"),
        (["amp_enabled"], {}, "Effect on training: changed (mixed precision"),
        ([], {"amp_flag": 1}, "Effect on training: changed (mixed precision"),
        (["batch_skipped"] * 2, {}, "Skipped batches: 2. batch_skipped words"),
        (["offload_enabled"], {}, "with a fallback switched on. Effect on training: same weights"),
        (["leak"], {}, "finished with warnings. leak words"),
        (["oom_fatal"], {"end": MemoryError()}, "ran out of memory at step 1 and could not go on"),
        (["oom_fatal"], {"end": KILLED}, "ran out of memory at step 1"),
        (["oom_fatal"], {"end": KeyError(), "time": 1e11}, "ended by an error"),
        ([], {"end": KeyError("a")}, "ended by an error after step 2. Error: KeyError"),
        ([], {"end": KILLED}, "killed after step 2, or is still going."),
        (
            [],
            {"end": KILLED, "host_available_mib": 100, "host_limit_mib": 4096},
            "100 MiB of the host's 4 GiB was free. The kernel probably killed it",
        ),
        (["stall"], {"end": KILLED, "steps": 0}, "killed after step 1"),
    ],
)
def test_the_verdict(tmp_path, kinds, options, expected):
    write(tmp_path, *kinds, **options)
    assert expected in text_of(page_of(tmp_path), "verdict")


def test_one_step_gives_a_whole_page_that_needs_nothing_else(tmp_path):
    columns = {"host_rss_mib": 900, "host_limit_mib": 65536, "micro_batch_rows": 4}
    device = {"device_allocated_mib": 100, "device_peak_mib": 800, "device_limit_mib": 1024}
    footprint = {"footprint_model_on_device_mib": 10, "footprint_after_forward_mib": 800}
    write(tmp_path, "leak", steps=1, parameters_mib=10, **columns, **device, **footprint)
    with matplotlib.rc_context({"text.usetex": True}):  # The user's style must not reach us.
        page = page_of(tmp_path)
        assert matplotlib.rcParams["text.usetex"]
    charts = chart_texts(page)
    assert list(charts) == ["Device memory", "Host memory", "Micro-batch"]
    assert {"limit 1 GiB", "leak", "peak"} <= set(charts["Device memory"])
    assert "↑ limit 64 GiB, off the scale" in charts["Host memory"]
    assert "After forward 800 MiB +790 MiB Parameters 10 MiB" in text_of(page, "footprint")
    assert page.index('id="verdict"') < page.index("<img")
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="(.*?)"', page))


@pytest.mark.parametrize("mib", [0, 0.5, 3072])
def test_offloaded_activations_are_shown_if_there_were_any(tmp_path, mib):
    write(tmp_path, host_rss_mib=500, offloaded_mib=mib)
    page = page_of(tmp_path)
    assert ("Offloaded activations" in chart_texts(page)) == bool(mib)
    tile = re.findall('Offloaded</dt><dd class="value">(.*?)<', page)
    assert tile == {0: [], 0.5: ["512 KiB"], 3072: ["3 GiB"]}[mib]


def test_the_peak_of_the_process_is_the_kernels_mark(tmp_path):
    peaks = {"host_rss_mib": 341, "host_peak_mib": 630}
    write(tmp_path, **peaks)
    assert 'Process peak</dt><dd class="value">630 MiB' in page_of(tmp_path)
    text = summary({0: RankFacts(peaks)}, ending="fit finished", world_size=1, folder=None).plain
    assert "process 630 MiB" in text


def test_ranks_stand_side_by_side(tmp_path):
    write(tmp_path, rank=0, host_rss_mib=500, end=RuntimeError("peer closed"))
    write(tmp_path, "oom_recovered", rank=1, host_rss_mib=2048, end=KILLED)
    page = page_of(tmp_path)
    assert "0 500 MiB RuntimeError 1 2 GiB not recorded oom_recovered" in text_of(page, "ranks")
    assert "No end was recorded on rank 1." in text_of(page, "verdict")
    assert "rank 1 peaked at 2 GiB of host memory" in text_of(page, "verdict")
    assert {"rank 0", "rank 1"} <= set(chart_texts(page)["Host memory (process)"])


def test_a_run_without_training_is_drawn_over_time(tmp_path):
    write(tmp_path, step=0, stage="predict", host_rss_mib=500)
    assert "seconds" in chart_texts(page_of(tmp_path))["Host memory"]


def test_the_users_text_stays_text(tmp_path):
    text = "<script>&amp;{{ 1 }}$\\bad{$"
    folder = tmp_path / "<i>"
    write(folder, "leak", text, message=text, end=ValueError(text), host_rss_mib=1)
    page = page_of(folder)
    assert "<script>" not in page
    assert "<i>" not in page
    assert text_of(page, "events").count(text) == 3


class Doomed(Model):
    def __init__(self):
        super().__init__()
        self.add_module("<b>$x$", torch.nn.Linear(256, 256))
        self.outputs = [torch.ones(2**18)]

    def on_train_epoch_end(self):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")


def report_of_a_doomed_run(folder):
    guard = MemGuard()
    with pytest.raises(torch.OutOfMemoryError):
        quiet_trainer(guard, default_root_dir=folder).fit(Doomed(), loader(2))
    return guard.report(folder / "live.html").read_text(encoding="utf-8")


@pytest.mark.cpu_only
def test_what_held_the_memory_is_shown_also_from_run_files(tmp_path):
    # In its own process, or the total would count the arrays that other tests hold.
    live = run_isolated(report_of_a_doomed_run, tmp_path)
    assert list(load_run(tmp_path).events.columns) == ["kind", "step", "message", "rank", "time"]
    for page in (live, page_of(tmp_path)):
        table = text_of(page, "breakdown-0")
        assert "kept by your objects 1 MiB" in table
        assert "Doomed.outputs 1 MiB" in table
        assert "<b>$x$" in table
        assert "<b>$x$" not in page


@pytest.mark.parametrize(
    "damage", ["3", "[]", '{"a":[]}', '{"a":[["b",-1]]}', '{"a":[[1,1]]}', '{"a":{"b":1}}']
)
def test_a_damaged_breakdown_costs_only_its_table(tmp_path, damage):
    (tmp_path / "events-rank0.jsonl").write_text(
        '{"format":"lightning-memguard","version":1,"rank":0}\n'
        f'{{"kind":"oom_fatal","step":1,"message":"full","rank":0,"time":1,"breakdown":{damage}}}\n'
    )
    page = page_of(tmp_path)
    assert "ran out of memory at step 1" in page
    assert "What held the memory" not in page


def test_many_events_are_counted_and_not_all_listed(tmp_path):
    write(tmp_path, *["oom_recovered"] * 1500, "leak", *["oom_recovered"] * 1500)
    events = text_of(page_of(tmp_path), "events")
    assert (events.count("words"), events.count("leak")) == (5, 1)
    assert "2,996 more oom_recovered" in events


def test_thinning_a_million_samples_keeps_the_spikes_and_breaks_at_a_resume():
    steps = pd.Series(np.r_[0:600_000, 500_000:900_000])
    values = pd.Series(np.ones(len(steps)))
    values[[123_457, 777_777]] = 9, -9
    x, y = thin(steps, values)
    assert len(x) < 1100
    assert (x[y == 9].tolist(), x[y == -9].tolist()) == ([123_457], [677_777])
    assert (np.isnan(x).sum(), x[0], x[-1]) == (1, 0, 899_999)


def test_the_command_prints_the_path_or_the_reason(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "No run files" in capsys.readouterr().err
    write(tmp_path / "run")
    assert main(["report", str(tmp_path)]) == 0
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "new/page.html")]) == 0
    pages = [tmp_path / "run/report.html", tmp_path / "new/page.html"]
    assert capsys.readouterr().out.splitlines() == list(map(str, pages))
    assert all("The run finished" in page.read_text() for page in pages)


@pytest.mark.parametrize(
    ("peaks", "fullest"),
    [
        ([500, 650], None),
        ([20_000, 21_000], None),
        ([500, 800], 1),
        ([9000, 100, 9000, 9000], None),
    ],
)
def test_imbalance_needs_a_large_share_and_a_real_amount(peaks, fullest):
    warning = imbalance({n: RankFacts({"device_peak_mib": peak}) for n, peak in enumerate(peaks)})
    assert warning is None if fullest is None else f"rank {fullest} peaked" in warning


def test_the_summary_of_many_ranks_stays_short():
    ranks = {rank: RankFacts({"host_peak_mib": 100 + rank}, {"leak": 1}) for rank in range(64)}
    text = summary(ranks, ending="fit finished", world_size=64, folder=None).plain
    assert len(text.splitlines()) < 15
    assert "rank 63: process 163 MiB; events: 1 leak" in text
    assert "64 leak" in text


def report_under_a_limit(folder, name, size):
    """The command's status and complaint, after it has once run freely on the folder `short`."""
    main(["report", str(folder / "short"), "--output", str(folder / "pages/run.html")])
    before = (folder / "pages/run.html").read_bytes()
    size += status_bytes("VmData") if name == "RLIMIT_DATA" else 0
    resource.setrlimit(getattr(resource, name), (size, resource.RLIM_INFINITY))
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        status = main(["report", str(folder / "long"), "--output", str(folder / "pages/run.html")])
    return status, complaint.getvalue(), before


@pytest.mark.parametrize(("name", "size"), [("RLIMIT_FSIZE", 1024), ("RLIMIT_DATA", 2**20)])
def test_a_report_that_fails_says_one_line_and_leaves_the_old_one(tmp_path, name, size):
    write(tmp_path / "short")
    write(tmp_path / "long", steps=50_000 if name == "RLIMIT_DATA" else 4)
    status, complaint, before = run_isolated(report_under_a_limit, tmp_path, name, size)
    assert (status, complaint.count("\n")) == (2, 1)
    assert [page.read_bytes() for page in (tmp_path / "pages").iterdir()] == [before]


def test_a_replaced_report_keeps_its_link_and_its_permissions(tmp_path):
    write(tmp_path)
    page, link = tmp_path / "page.html", tmp_path / "link.html"
    page.touch(0o600)
    link.symlink_to(page)
    write_report(load_run(tmp_path), link)
    assert (link.is_symlink(), page.stat().st_mode & 0o777) == (True, 0o600)
    assert page.read_text().endswith("</html>")
