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
from tests.compatibility.runs import RELEASES, RUNS

HERE = Path(__file__).parent
# Defaults that were changed on purpose. The changelog has an upgrade step for each.
CHANGED = {"HostGuard": ["reduce_workers"]}
pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request):
    return request.param


def read_interface(folder):
    return json.loads((folder / "interface.json").read_text())


def each_release(key):
    """One case for each entry under a key of each release's interface."""
    cases = [
        pytest.param(offered[key], name, id=f"{folder.name}-{name}")
        for folder in RELEASES
        for offered in [read_interface(folder)]
        for name in offered[key]
    ]
    return pytest.mark.parametrize(("entries", "name"), cases)


def assert_same_calls_work(released, current, changed=()):
    positional = [each for each in released if each["positional"]]
    assert current[: len(positional)] == positional
    defaults = {each["name"]: each["default"] for each in current}
    for each in released:
        assert defaults.pop(each["name"]) == each["default"] or each["name"] in changed
    assert None not in defaults.values(), "a new parameter has no default"


@each_release("names")
def test_an_exported_name_keeps_its_module_arguments_and_attributes(entries, name):
    released, thing = entries[name], getattr(lightning_memguard, name)
    assert name in lightning_memguard.__all__
    assert getattr(import_module(released["module"]), name) is thing
    current = interface.describe(thing)
    assert_same_calls_work(released["parameters"], current["parameters"], CHANGED.get(name, ()))
    for attribute, parameters in released.get("attributes", {}).items():
        assert_same_calls_work(parameters, current["attributes"][attribute])


@each_release("imported_by_examples")
def test_what_the_examples_imported_is_there(entries, name):
    module, attribute = name.split(":")
    assert callable(getattr(import_module(module), attribute))


@each_release("commands")
def test_a_command_keeps_its_flags(entries, name):
    assert set(entries[name]) <= set(interface.flags(name))


def test_the_event_kinds_stay(stored):
    kinds = typing.get_args(typing.get_type_hints(Event)["kind"])
    assert set(read_interface(stored)["event_kinds"]) <= set(kinds)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_loggers_get_the_same_keys(stored, accelerator):
    run, logger = RUNS["split_bundled"], CSVLogger(".")
    options = {"logger": logger, "log_every_n_steps": 1, "accelerator": accelerator}
    run.fit(run.limit(), run.guard(), max_epochs=1, **options)
    keys = read_interface(stored)["logged_keys"]
    expected = {key for key in keys if accelerator == "cuda" or "/device_" not in key}
    assert expected <= set(logger.experiment.metrics_keys)


def test_the_documented_metrics_stay(stored):
    current = interface.documented_metrics(HERE.parents[1])
    assert set(read_interface(stored)["documented_metrics"]) <= set(current)


def test_explain_writes_the_same_json_but_for_its_wording(stored):
    status, text = interface.command("explain", "--json", HERE / "errors.txt")
    released, current = json.loads((stored / "explain.json").read_text()), json.loads(text)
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
def test_run_files_open_whole(stored, name, headline):
    def records(file):
        lines = (stored / name / f"{file}-rank0.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines[1:]]

    run, (*events, end) = load_run(stored / name), records("events")
    assert [row.dropna().to_dict() for _, row in run.samples.iterrows()] == records("samples")
    for event in events:
        event.pop("breakdown", None)  # It is for the report's chart.
    assert run.events.to_dict("records") == events
    assert run.endings == {0: end["ended"]}
    assert interface.command("report", stored / name, "--output", "page.html")[0] == 0
    assert headline in Path("page.html").read_text(encoding="utf-8")


def test_no_stored_file_names_a_path_of_the_machine_that_wrote_it(stored):
    for path in filter(Path.is_file, stored.rglob("*")):
        if path.suffix == ".ckpt":
            text = repr(torch.load(path, "cpu", weights_only=path.stem != "pickled"))
        else:
            text = path.read_text()
        assert not re.search(r"""[\s"'=]/(?!dev/shm)\w+/""", text), path
