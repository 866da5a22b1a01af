import runpy
from pathlib import Path

import pandas as pd


def test_the_dashboards_example_fills_both_loggers_and_a_report(tmp_path, capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/dashboards.py")["main"](tmp_path)
    page = Path(capsys.readouterr().out.rpartition("Open ")[2].strip())
    assert "The run finished with no memory trouble" in page.read_text()
    metrics = pd.read_csv(tmp_path / "csv/version_0/metrics.csv")
    assert {"loss", "memory/host_rss_mib"} <= set(metrics)
    (events,) = (tmp_path / "tensorboard/version_0").glob("events.out.*")
    assert b"memory/host_rss_mib" in events.read_bytes()
