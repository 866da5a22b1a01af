"""What a release exported, accepted, logged and wrote goes on working."""

import json
import re
import typing
from importlib import import_module
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import lightning_memguard
from lightning_memguard import Event, load_run
from tests.compatibility import interface
from tests.compatibility.runs import RUNS
from tests.support.isolation import run_on_simulated_cuda

HERE = Path(__file__).parent
STORED = HERE / "releases/0.1.2"
RELEASED = json.loads((STORED / "interface.json").read_text())


def assert_same_calls_work(released, current):
    positional = [each for each in released if each["positional"]]
    assert current[: len(positional)] == positional
    defaults = {each["name"]: each["default"] for each in current}
    for each in released:
        assert defaults.pop(each["name"]) == each["default"]
    assert None not in defaults.values(), "a new parameter has no default"


@pytest.mark.parametrize("name", RELEASED["names"])
def test_an_exported_name_keeps_its_module_arguments_and_attributes(name):
    released, thing = RELEASED["names"][name], getattr(lightning_memguard, name)
    assert name in lightning_memguard.__all__
    assert getattr(import_module(released["module"]), name) is thing
    current = interface.describe(thing)
    assert_same_calls_work(released["parameters"], current["parameters"])
    for attribute, parameters in released.get("attributes", {}).items():
        assert_same_calls_work(parameters, current["attributes"][attribute])


@pytest.mark.parametrize("path", RELEASED["imported_by_examples"])
def test_what_the_examples_imported_is_there(path):
    module, name = path.split(":")
    assert callable(getattr(import_module(module), name))


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_keeps_its_flags(name):
    assert set(RELEASED["commands"][name]) <= set(interface.flags(name))


def test_the_event_kinds_stay():
    kinds = typing.get_args(typing.get_type_hints(Event)["kind"])
    assert set(RELEASED["event_kinds"]) <= set(kinds)


def logged_keys():
    run, logger = RUNS["split_bundled"], CSVLogger(".")
    with run.on_its_device():
        run.fit(run.guard(), logger=logger, log_every_n_steps=1, max_epochs=1)
    return logger.experiment.metrics_keys


def test_the_loggers_get_the_same_keys():
    assert set(RELEASED["logged_keys"]) <= set(run_on_simulated_cuda(logged_keys))


def test_the_documented_metrics_stay():
    current = interface.documented_metrics(HERE.parents[1])
    assert set(RELEASED["documented_metrics"]) <= set(current)


def test_explain_writes_the_same_json_but_for_its_wording():
    status, text = interface.command("explain", "--json", HERE / "errors.txt")
    released, current = json.loads((STORED / "explain.json").read_text()), json.loads(text)
    assert (status, current["version"]) == (0, released["version"])
    for before, now in zip(released["errors"], current["errors"], strict=True):
        for wording in ("summary", "advice"):
            assert type(before.pop(wording)) is type(now[wording])
        assert before.items() <= now.items()


@pytest.mark.filterwarnings("error:.*damaged")
@pytest.mark.parametrize(
    ("name", "headline"),
    [("split_bundled", "The run finished, after"), ("gave_up", "ran out of memory at step 1")],
)
def test_run_files_open_whole(name, headline):
    def records(file):
        lines = (STORED / name / f"{file}-rank0.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines[1:]]

    run, (*events, end) = load_run(STORED / name), records("events")
    assert [row.dropna().to_dict() for _, row in run.samples.iterrows()] == records("samples")
    assert run.events.to_dict("records") == events
    assert run.endings == {0: end["ended"]}
    assert interface.command("report", STORED / name, "--output", "page.html")[0] == 0
    assert headline in Path("page.html").read_text(encoding="utf-8")


def test_no_stored_file_names_a_path_of_the_machine_that_wrote_it():
    for path in filter(Path.is_file, STORED.rglob("*")):
        text = repr(torch.load(path, "cpu")) if path.suffix == ".ckpt" else path.read_text()
        assert not re.search(r"""[\s"'=]/(?!dev/shm)\w+/""", text), path
