"""Every file in examples/ runs, and shows what it says."""

import contextlib
import io
import os
import runpy
from pathlib import Path

import pytest

from tests.end_to_end.capped import needs_cap
from tests.support.isolation import run_isolated
from tests.support.ranks import run_ranks

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name, folder):
    os.chdir(folder)
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(output),
    ):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return output.getvalue()


def figure_after(label, output):
    return float(output.partition(label)[2].split()[0])


@pytest.mark.parametrize("example", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_each_example_has_a_test(example):
    assert f"test_{example}" in globals()


@needs_cap
def test_recovery(tmp_path):
    output = run_isolated(output_of, "recovery", tmp_path)
    assert "step 6: out of memory" in output
    assert "The update is unchanged" in output
    assert figure_after("from the uncapped run:", output) < 1e-6


@needs_cap
def test_ddp(tmp_path):
    first, second = run_ranks(output_of, "ddp", tmp_path)
    assert "step 0: out of memory" in second
    assert "The update is unchanged" in second
    assert "step 0: out of memory" not in first
    assert figure_after("between the ranks:", first) == 0


def test_leak_hunt(tmp_path):
    assert "Autoencoder.codes" in run_isolated(output_of, "leak_hunt", tmp_path)


def test_dashboards(tmp_path):
    output = run_isolated(output_of, "dashboards", tmp_path)
    assert "host_rss_mib" in output
    page = tmp_path / output.rpartition("Open ")[2].strip()
    assert "The run finished" in page.read_text()


@needs_cap
def test_fabric(tmp_path):
    output = run_isolated(output_of, "fabric", tmp_path)
    assert output.count("offloaded") == 1
    assert figure_after("step 2: offloaded", output) > 32
    assert figure_after("from the uncapped run:", output) == 0
