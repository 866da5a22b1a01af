"""A log as people save or paste it gives the same result as the clean message."""

import io
import json
import re
import textwrap
import tracemalloc
from itertools import zip_longest
from types import SimpleNamespace

import pytest
from rich.console import Console
from rich.panel import Panel
from rich.text import Text

from lightning_memguard import explain
from lightning_memguard.diagnosis import log_text
from lightning_memguard.diagnosis.explain import explain_log
from lightning_memguard.diagnosis.log_text import LINE_LIMIT_BYTES
from lightning_memguard.diagnosis.messages import scan
from tests.diagnosis.samples import SAMPLES

TOO_LARGE, NEIGHBOUR = SAMPLES["too large"].text, SAMPLES["neighbour"].text
BAR = "\rEpoch 3:  41%|████▏     | 410/1000 [01:22<01:58,  4.98it/s, loss=0.412]"
BEFORE = 'Traceback (most recent call last):\n  File "train.py", line 9, in main\n    run()\n'


def findings(log):
    errors = explain_log(scan(io.BytesIO(log if isinstance(log, bytes) else log.encode())))[0]
    return [
        SimpleNamespace(diagnosis=d, line=g.first.line.number, count=g.count, ranks=g.ranks)
        for g, d in errors
    ]


def hard_wrap(text, width):
    lines = text.splitlines()
    return "\n".join(line[at : at + width] for line in lines for at in range(0, len(line), width))


def soft_wrap(text, width=60):
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


def boxed(text):
    console = Console(file=io.StringIO(), width=70, force_terminal=True)
    body = console.highlighter(Text(text))
    console.print(Panel(body, title="Traceback", border_style="red"))
    return console.file.getvalue()


def notebook(text):
    lines = [f"\x1b[0;31m{line[:12]}\x1b[0m{line[12:]}" for line in text.splitlines()]
    output = {"ename": "Error", "evalue": text, "output_type": "error", "traceback": lines}
    return json.dumps({"outputs": [output]}, indent=1)


def prefixed(prefix):
    return lambda text: textwrap.indent(soft_wrap(text), prefix)


FORMS = {
    "soft wrap": soft_wrap,
    "rich box": boxed,
    "rich box, UTF-16": lambda text: boxed(text).encode("utf-16"),
    "CRLF": lambda text: soft_wrap(text).replace("\n", "\r\n"),
    "PowerShell": lambda text: hard_wrap(text, 119).replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: text.encode("utf-16-be"),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "GBK": lambda text: f"训练时报错\n{text}\n请问怎么解决".encode("gbk"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "progress bar": lambda text: f"{BAR * 50}{text}\n{BAR}",
    "colours, escape lost": lambda text: boxed(text).replace("\x1b", ""),
    "colours, cat -v": lambda text: boxed(text).replace("\x1b", "^["),
    "notebook": notebook,
    "JSON line": lambda text: json.dumps({"log": soft_wrap(text) + "\n", "stream": "stderr"}),
    "repr": lambda text: repr(text + "\n"),
    "Markdown": lambda text: text.replace("out of memory", "**out of memory**"),
    "quoted": prefixed("> "),
    "rank": prefixed("[rank12]: "),
    "srun and rank": prefixed(" 3: [rank3]: "),
    "mpirun": prefixed("[1,5]<stderr>:"),
    "ISO time": prefixed("2025-03-04T10:11:12.3456789Z "),
    "logging": prefixed("2025-03-04 10:11:12,345 - ERROR - "),
    "containerd": prefixed("2025-03-04T10:11:12.345+01:00 stderr F "),
    "journal": prefixed("Mar  4 10:11:12 node7 python[812]: "),
    "compose": prefixed("trainer-1  | "),
    "Ray": prefixed("\x1b[36m(RayTrainWorker pid=4410, ip=10.0.0.2)\x1b[0m "),
    "vLLM": prefixed("(Worker_TP0 pid=548) ERROR 03-04 10:11:12 [core.py:96] "),
    "Kaggle": prefixed("812.4s\t153\t"),
    "pytest": prefixed("E       "),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_message_in_every_form(form):
    for name, sample in SAMPLES.items():
        found = findings(FORMS[form](BEFORE + sample.text))
        assert [(f.diagnosis, f.count) for f in found] == [(explain(BEFORE + sample.text), 1)], name


@pytest.mark.parametrize("name", ["neighbour", "fragmented, old", "async cap", "CPU", "bus error"])
def test_a_terminal_of_any_width(name):
    text = SAMPLES[name].text
    for width in range(20, 140):
        assert explain(hard_wrap(text, width)) == explain(text), width


def test_interleaved_ranks_keep_their_own_sizes():
    first, second = prefixed("[rank0]: ")(TOO_LARGE), prefixed("[rank1]: ")(NEIGHBOUR)
    pairs = zip_longest(first.splitlines(), second.splitlines(), fillvalue="")
    found = findings("\n".join(line for pair in pairs for line in pair))
    assert [(f.diagnosis, f.line, f.ranks) for f in found] == [
        (explain(TOO_LARGE), 1, {0}),
        (explain(NEIGHBOUR), 2, {1}),
    ]


def test_errors_are_grouped_and_the_first_comes_first():
    killed = SAMPLES["worker killed"].text + "\n" + SAMPLES["worker lost"].text
    log = f"start\n[rank2]: {NEIGHBOUR}\n{killed}\n[rank0]: {NEIGHBOUR}\n[rank1]: {TOO_LARGE}\n"
    assert [(f.diagnosis.cause, f.line, f.count, f.ranks) for f in findings(log)] == [
        ("other_process", 2, 2, {0, 2}),
        ("host_memory", 3, 1, set()),
        ("too_large", 6, 1, {1}),
    ]
    assert explain(log) == explain(NEIGHBOUR)


def test_a_message_that_is_cut_takes_no_sizes_from_the_next():
    cut = SAMPLES["cut by torch"].text
    assert [f.diagnosis for f in findings(f"{cut}\n{TOO_LARGE}")] == [
        explain(cut),
        explain(TOO_LARGE),
    ]


def test_a_mention_gives_way_to_the_message():
    assert explain(f"Why do I get CUDA out of memory?\n{TOO_LARGE}") == explain(TOO_LARGE)


def test_vague_words_give_way_to_any_known_message():
    vague, known = SAMPLES["another library's words"].text, SAMPLES["CPU"].text
    assert [f.diagnosis for f in findings(f"{vague}\n{known}")] == [explain(known)]


@pytest.mark.parametrize(
    "words", ["页面文件太小", "Файл подкачки слишком мал", "Die Auslagerungsdatei ist zu klein"]
)
def test_the_paging_file_in_the_systems_language(words):
    assert "paging file" in explain(f"ImportError: DLL load failed: {words}").summary


def test_a_kill_in_the_systems_language():
    assert explain(f"{BAR}已杀死\n$ ") == explain("Killed")
    assert explain("已杀死 3 processes\n") is None


@pytest.mark.parametrize("form", FORMS)
def test_the_quick_look_misses_no_word(form):
    for name, sample in SAMPLES.items():
        log = FORMS[form](BEFORE + sample.text)
        for block in log_text.blocks(io.BytesIO(log if isinstance(log, bytes) else log.encode())):
            assert set(block.words().split()) == set(re.findall("[a-z]+", block.squeezed())), name


def test_a_healthy_log_is_never_searched(monkeypatch):
    monkeypatch.delattr(log_text.LogBlock, "squeezed")
    metrics = "[rank1]: memory/device_allocated_mib=812.5 GPU available: True (cuda), used: True"
    assert findings(f"{BAR}\n{metrics}\n" * 3) == []


def test_a_message_without_its_opening():
    assert explain(NEIGHBOUR[NEIGHBOUR.index("Tried") :]) == explain(NEIGHBOUR)


@pytest.mark.parametrize("filler", ["step\n", "step ", "step_"])
def test_a_message_across_the_line_limit_counts_once(filler, monkeypatch):
    monkeypatch.setattr(log_text, "LINE_LIMIT_BYTES", 1500)
    message = TOO_LARGE[TOO_LARGE.index("CUDA") :].replace(" ", filler[-1].strip("_"))
    for fillers in range(180, 305, 2):
        lead = filler * fillers
        found = findings(lead + message + "\n")
        expected = (explain(TOO_LARGE), lead.count("\n") + 1, 1)
        assert [(f.diagnosis, f.line, f.count) for f in found] == [expected], fillers


def test_memory_does_not_grow_with_the_log():
    def peak_bytes(parts):
        stream = io.BytesIO((b"x" * LINE_LIMIT_BYTES + TOO_LARGE.encode()) * parts)
        tracemalloc.start()
        try:
            assert explain_log(scan(stream))[0][0][0].count == parts
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(10) < peak_bytes(4) + LINE_LIMIT_BYTES
