import json

import pandas as pd
import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

from lightning_memguard import Event, MemoryMonitor
from lightning_memguard.reporting.dashboards import Outbox
from tests.callbacks.models import Model, Reporter, loader
from tests.support.trainers import quiet_trainer


def fit(logger):
    """Logs at steps 1, 3 and 5, and at 5 again for the epoch's end."""
    monitor = MemoryMonitor()
    quiet_trainer(monitor, Reporter(), logger=logger, log_every_n_steps=2).fit(Model(), loader(6))
    return monitor


def logged_keys(monitor):
    assert monitor.events == []
    return {f"memory/{name}" for name in monitor.history().columns[5:]}


def test_csv_gets_every_column_and_needs_no_new_header_after_the_first_row(tmp_path):
    logger = CSVLogger(tmp_path)
    monitor = fit(logger)
    table = pd.read_csv(f"{logger.log_dir}/metrics.csv").dropna(subset="memory/host_rss_mib")
    assert set(table.iloc[0].dropna().index) == logged_keys(monitor) | {"step"}
    assert list(table["memory/host_rss_mib"]) == pytest.approx(monitor.history().host_rss_mib[1:])
    assert list(table["memory/micro_batch_rows"].dropna()) == [8, 4, 4]


def test_tensorboard_gets_scalars_and_events_as_verbatim_text(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    logger = TensorBoardLogger(tmp_path)
    monitor = fit(logger)
    logger.experiment.close()
    written = EventAccumulator(logger.log_dir).Reload()
    assert {tag for tag in written.Tags()["scalars"] if "/" in tag} == logged_keys(monitor)
    assert [point.step for point in written.Scalars("memory/host_rss_mib")] == [1, 3, 5, 5]
    rows = [(point.step, point.value) for point in written.Scalars("memory/micro_batch_rows")]
    assert rows == [(1, 8), (3, 4), (5, 4)]
    (text,) = written.Tensors("memory/events/stall/text_summary")
    assert text.step == 2
    shown = markdown_to_safe_html(text.tensor_proto.string_val[0])
    assert "step 2: out of memory in &lt;module&gt; *forward*.\nRan it as 2 pieces." in shown


def wandb_history(path):
    """The rows in an offline run's log: blocks of 32 KiB, holding records with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, content = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        content += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # A whole record, or the last part of one.
            items, content = Record.FromString(content).history.item, b""
            yield {
                item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
            }


def test_wandb_gets_scalars_and_a_table_of_events(tmp_path, monkeypatch):
    import wandb

    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    logger = WandbLogger(save_dir=tmp_path, offline=True, version="abc")
    try:
        monitor = fit(logger)
    finally:
        wandb.finish()
        wandb.teardown()
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    table = pd.DataFrame(wandb_history(log))
    assert logged_keys(monitor) <= set(table.columns)
    assert list(table.dropna(subset="memory/host_rss_mib")["trainer/global_step"]) == [1, 3, 5, 5]
    assert list(table["memory/micro_batch_rows"].dropna()) == [8, 4, 4]
    (events,) = log.parent.glob("files/media/table/memory/events*.json")
    assert json.loads(events.read_text())["data"] == [[2, "stall", f"step 2: {Reporter.MESSAGE}"]]
    assert monitor._folder == tmp_path / "lightning_logs/abc/memguard"


def test_a_failing_logger_is_reported_once_and_spares_the_others(tmp_path):
    class Picky(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if "memory/host_rss_mib" in metrics:
                raise ValueError("no slashes")

    good = CSVLogger(tmp_path / "good")
    (notice,) = fit([Picky(tmp_path), good]).events
    assert "could not log to Picky (ValueError: no slashes)" in notice.message
    assert pd.read_csv(f"{good.log_dir}/metrics.csv")["memory/host_rss_mib"].count() == 4


def test_a_steady_value_is_sent_when_it_changes_and_with_every_tenth_sample():
    outbox = Outbox()
    sent = [
        outbox.metrics({"host_rss_mib": 1.0, "amp_flag": sample >= 13}, in_full=False)
        for sample in range(25)
    ]
    assert [at for at, keys in enumerate(sent) if "memory/amp_flag" in keys] == [0, 10, 13, 20]
    assert all("memory/host_rss_mib" in keys for keys in sent)


def test_a_flood_of_one_kind_of_event_does_not_crowd_out_another():
    outbox = Outbox()
    for step in range(1000):
        outbox.add_event(Event("oom_recovered", step, ""))
    assert len(outbox.take_events()[1]) == 20
    outbox.add_event(leak := Event("leak", 1000, ""))
    earlier, new = outbox.take_events()
    assert (len(earlier), new) == (20, [leak])
