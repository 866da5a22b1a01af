import bz2
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import lightning_memguard
from lightning_memguard import explain
from lightning_memguard.cli.main import main
from lightning_memguard.units import GIB
from tests.diagnosis.samples import SAMPLES

TEXT = SAMPLES["too large"].text
COMMAND = [sys.executable, "-X", "importtime", "-m", "lightning_memguard", "explain"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(lightning_memguard.__file__).parents[1])}


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "train.log"
    path.write_text("start\n" + "".join(f"[rank{rank}]: {TEXT}\n" for rank in range(10)))
    return path


def test_text(log, capsys):
    assert main(["explain", str(log)]) == 0
    place = "Line 2, 10 times in all, ranks 0, 1, 2, 3, 4, 5, 6, 7 and 2 more"
    assert capsys.readouterr().out == f"{place}\n{explain(TEXT)}\n"


def test_json(log, capsys):
    assert main(["explain", "--json", str(log)]) == 0
    error = {
        **{"line": 2, "count": 10, "ranks": list(range(10))},
        **{"cause": "too_large", "ambiguous": False, "device": "cuda"},
        **{"summary": explain(TEXT).summary, "advice": list(explain(TEXT).advice)},
        **{"requested": 1.5 * GIB, "total": 24 * GIB, "allocated": 22.25 * GIB},
        **{"reserved": 22.5 * GIB, "free": 0.5 * GIB},
    }
    assert json.loads(capsys.readouterr().out) == {"version": 1, "errors": [error]}


@pytest.mark.parametrize("content", [b"", b"all went well\n", bytes(range(256))])
def test_no_error(log, capsys, content):
    log.write_bytes(content)
    assert main(["explain", str(log)]) == 1
    out, err = capsys.readouterr()
    assert "Found no memory error" in out
    assert ("empty" in err) == (not content)
    assert main(["explain", "--json", str(log)]) == 1
    assert json.loads(capsys.readouterr().out) == {"version": 1, "errors": []}


@pytest.mark.parametrize(
    ("convert", "words"),
    [
        (gzip.compress, "gzip -dc"),
        (bz2.compress, "bzip2 -dc"),
        (lzma.compress, "xz -dc"),
        (lambda _: b"\x89PNG\r\n\x1a\n", "an image"),
    ],
)
def test_what_is_no_text_is_named(log, capsys, convert, words):
    log.write_bytes(convert(log.read_bytes()))
    assert main(["explain", str(log)]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert words in err


@pytest.mark.parametrize(
    ("file", "words"),
    [("absent.log", "No such file"), (".", "'.'"), (TEXT, "on standard input")],
    ids=["absent", "folder", "message"],
)
def test_unreadable(capsys, file, words):
    assert main(["explain", file]) == 2
    assert words in capsys.readouterr().err


def test_a_dash_is_standard_input(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"Killed\n"))))
    assert main(["explain", "-"]) == 0
    assert "host_memory" in capsys.readouterr().out


def test_a_real_process_imports_nothing_heavy():
    done = subprocess.run(COMMAND, input=TEXT, capture_output=True, text=True, env=ENVIRONMENT)
    assert (done.returncode, done.stdout) == (0, f"Line 1\n{explain(TEXT)}\n")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "lightning", "numpy", "pandas", "rich", "psutil"}


def test_a_closed_pipe_is_quiet(log):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, log], stdout=writer, stderr=subprocess.PIPE, env=ENVIRONMENT)
    os.close(writer)
    assert done.returncode == 141
    assert b"Error" not in done.stderr


@pytest.mark.parametrize("argv", [[], ["explian"], ["report"], ["doctor", "--kill"]])
def test_wrong_arguments(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: lightning-memguard" in capsys.readouterr().err


def test_report_gets_paths(monkeypatch):
    def run(args):
        assert (args.folder, args.output) == (Path("logs"), Path("page.html"))
        return 7

    monkeypatch.setitem(sys.modules, "lightning_memguard.cli.report", SimpleNamespace(run=run))
    assert main(["report", "logs", "--output", "page.html"]) == 7
