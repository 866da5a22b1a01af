"""Trains unchanged models of six libraries under a real memory cap, against their free runs.

    pip install --editable ".[libraries]"
    python benchmarks/libraries.py
    python benchmarks/libraries.py --only GluonTS --events

The extra holds back pandas and torchmetrics, so give it an environment of its own. distilgpt2 is
downloaded once. docs/libraries.md has the method. It exits with 1 if a promise is broken. Linux
only.
"""

import argparse
import contextlib
import io
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import distributions

import lightning.pytorch as pl
import numpy as np
import pytorch_lightning
import torch
from libraries_models import IMPORTS, MODELS
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_memguard import Event, MemGuard, OOMRecovery, explain
from lightning_memguard.probes.data_cap import can_cap_host, data_bytes, host_cap, prepare_host
from lightning_memguard.units import MIB

PACKAGES = (
    "torch lightning torch-geometric pytorch-forecasting gluonts neuralforecast pytorch-tabular "
    "peft transformers"
)
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0"}
RUN_TIMEOUT_S = 600
# The most that counts as rounding. Adam magnifies it wherever a gradient is nearly zero.
GRADIENT_ROUNDING, WEIGHT_ROUNDING = 1e-4, 1e-2
GAUGES = {
    "micro_batch_rows": "micro-batches",
    "recompute_flag": "checkpointing",
    "offloaded_mib": "offloading",
    "amp_flag": "mixed precision",
}
# By event kind, worst first.
VERDICTS = {
    "oom_fatal": "gave up",
    "inexact_split": "different",
    "amp_enabled": "different",
    "unverified_split": "unverified",
    "random_split": "same distribution",
    "oom_recovered": "unchanged",
}


@dataclass
class Run:
    """What a run's process sends back. Weights are a pair: trained parameters, and buffers."""

    initial: tuple | None = None
    final: tuple | None = None
    first_gradient: np.ndarray | None = None
    error: str | None = None
    is_out_of_memory: bool = False
    events: list[Event] = field(default_factory=list)
    history: object = None

    @property
    def has_finished(self):
        return self.error is None and self.final is not None

    @property
    def verdict(self):
        kinds = {event.kind for event in self.events}
        return next((words for kind, words in VERDICTS.items() if kind in kinds), "none")


class Probe(pl.Callback, pytorch_lightning.Callback):
    """A callback for the Trainers of both namespaces, which the libraries cannot duplicate."""

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        return Probe, ()  # Libraries pickle their callbacks among the hyperparameters.


class DataPeak(TorchDispatchMode):
    """The most that counted against `RLIMIT_DATA` after any operator."""

    peak_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.peak_bytes = max(self.peak_bytes, data_bytes())
        return result


class Sizer(Probe):
    """Measures the third step, by when the optimizer's state and the libraries' caches exist.

    Attributes:
        lasting_bytes: What the process has gained since training began, between steps.
        step_bytes: What the step takes above that, at its peak.
    """

    def on_train_start(self, trainer, module):
        self._start_bytes = data_bytes()

    def on_train_batch_start(self, trainer, *_):
        self._before_bytes, self._mode = data_bytes(), DataPeak().__enter__()

    def on_train_batch_end(self, trainer, *_):
        self._mode.__exit__(None, None, None)
        self.lasting_bytes = self._before_bytes - self._start_bytes
        self.step_bytes = self._mode.peak_bytes - self._before_bytes
        trainer.should_stop = trainer.global_step == 3


class Observer(Probe):
    """Caps the process from the start of training to its end, and keeps what is compared."""

    def __init__(self, run, headroom_bytes):
        self.run, self.headroom_bytes, self.cap = run, headroom_bytes, contextlib.ExitStack()

    def on_train_start(self, trainer, module):
        self.run.initial = weights_of(module)
        # Allocated before the cap, so that it takes none of the step's memory.
        self._gradients = [torch.zeros_like(parameter) for parameter in trained(module)]
        # tensorboardX starts a thread at its first write, and hangs later if that has failed.
        for logger in trainer.loggers:
            logger.log_metrics({"started": 1.0}, 0)
        if self.headroom_bytes is not None:
            self.cap.enter_context(host_cap(self.headroom_bytes))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 0:
            for kept, parameter in zip(self._gradients, trained(module), strict=True):
                if parameter.grad is not None:
                    kept.copy_(parameter.grad)

    def on_train_end(self, trainer, module):
        self.cap.close()
        # Not after `fit`, when some libraries have loaded their best checkpoint.
        self.run.final, self.run.first_gradient = weights_of(module), flat(self._gradients)


def trained(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def flat(tensors):
    return np.concatenate([[], *(tensor.detach().double().flatten().numpy() for tensor in tensors)])


def weights_of(module):
    """Parameters and buffers apart, since BatchNorm's statistics would dwarf an update."""
    return flat(trained(module)), flat(module.buffers())


def fit(name, callbacks):
    signal.alarm(RUN_TIMEOUT_S)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    prepare_host()
    pl.seed_everything(0)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        MODELS[name](callbacks)


def size(name):
    fit(name, [sizer := Sizer()])
    return sizer.lasting_bytes, sizer.step_bytes


def train(name, guard_options, headroom_bytes):
    run = Run()
    observer = Observer(run, headroom_bytes)
    guards = [] if guard_options is None else [MemGuard(recovery=OOMRecovery(**guard_options))]
    try:
        with observer.cap:
            fit(name, [observer, *guards])
    except Exception as error:
        run.error, run.is_out_of_memory = traceback.format_exc(), explain(error) is not None
    # The user's own instance, whatever copies the library has made.
    for guard in guards:
        run.events, run.history = guard.events, guard.history()
    return run


def in_process(function, *args):
    """Call it in a fresh process, and in a fresh folder for the libraries' logs and checkpoints."""
    context = multiprocessing.get_context("forkserver")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, initializer=os.chdir, initargs=(folder,)) as pool,
    ):
        return pool.submit(function, *args).result()


def run_once(name, guard_options=None, headroom_bytes=None):
    try:
        return in_process(train, name, guard_options, headroom_bytes)
    except BrokenProcessPool:
        return Run(error="its process aborted or timed out")


def relative(value, expected, origin=0):
    distance = np.linalg.norm(value - expected)
    with np.errstate(divide="ignore"):
        return float(distance / np.linalg.norm(expected - origin)) if distance else 0.0


def drift(run, free):
    parts = zip(run.final, free.final, free.initial, strict=True)
    return np.max([relative(*part) for part in parts])  # Python's `max` can drop a NaN.


def how_recovered(run, healthy):
    """The fallbacks in use, from the gauges that the user's loggers get."""
    gauges, usual = (each.history.reindex(columns=GAUGES) for each in (run, healthy))
    used = gauges.gt(0).any()
    used["micro_batch_rows"] = gauges["micro_batch_rows"].min() < usual["micro_batch_rows"].min()
    return ", ".join(words for name, words in GAUGES.items() if used[name])


def judge(run, free, healthy, *, strict):
    """A capped, guarded run's cells in the table, and the promise that it breaks, if any."""
    if not run.has_finished:
        if run.verdict == "gave up":
            return ["", run.verdict, "", ""], None
        return ["", "crashed", "", ""], f"it crashed: {run.error}"
    gradient, weights = relative(run.first_gradient, free.first_gradient), drift(run, free)
    is_same = gradient <= GRADIENT_ROUNDING and weights <= WEIGHT_ROUNDING
    fault = None
    if run.verdict == "none":
        fault = "guard.events shows no recovery"
    elif run.history.empty:
        fault = "guard.history() is empty"
    elif run.verdict == "unchanged" and not is_same:
        fault = "the weights differ, and the user was told that they do not"
    elif strict and run.verdict != "unchanged":
        fault = f"it went on with the verdict '{run.verdict}'"
    figures = [f"{value:.0e}" if value else "0" for value in (gradient, weights)]
    return [how_recovered(run, healthy), run.verdict, *figures], fault


def measure(name, shares, show_events):
    """Print a model's rows of the table, and return the promises that were broken."""
    lasting_bytes, step_bytes = in_process(size, name)
    headrooms = {share: int(lasting_bytes + share * step_bytes) for share in shares}
    free, healthy = run_once(name), run_once(name, {})
    for run in (free, healthy):
        if not run.has_finished:
            return [f"{name}: a run without a cap failed: {run.error}"]
    faults, is_identical = [], drift(healthy, free) == 0
    if not is_identical or healthy.events or healthy.history.empty:
        faults.append(f"{name}: the healthy run is not identical, silent and recorded")
    plain = run_once(name, None, max(headrooms.values()))
    if not plain.is_out_of_memory:
        faults.append(f"{name}: plain Lightning did not run out of memory: {plain.error}")
    first = [
        name,
        f"{step_bytes / MIB:.0f}",
        "identical" if is_identical else "differs",
        "finishes" if plain.has_finished else "dies",
    ]
    runs = {"healthy": healthy}
    for share, strict in itertools.product(shares, (False, True)):
        label = f"{share:.0%}, {'strict' if strict else 'default'}"
        runs[label] = run_once(name, {"strict": strict}, headrooms[share])
        cells, fault = judge(runs[label], free, healthy, strict=strict)
        print(f"| {' | '.join([*first, label, *cells])} |", flush=True)
        first = [""] * len(first)
        if fault:
            faults.append(f"{name}, {label}: {fault}")
    if show_events:
        for label, run in runs.items():
            for event in run.events:
                print(f"{name}, {label}: [{event.kind}] {event.message}", file=sys.stderr)
    return faults


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the models' names")
    parser.add_argument(
        "--share", nargs="+", type=float, default=[0.55, 0.2], help="caps, against a step's peak"
    )
    parser.add_argument("--events", action="store_true", help="print what the user was told")
    args = parser.parse_args(argv)
    names = [name for name in MODELS if any(part.lower() in name.lower() for part in args.only)]
    if not names:
        parser.error(f"--only matches none of: {'; '.join(MODELS)}")
    if not all(0 < share < 1 for share in args.share):
        parser.error("--share must be between 0 and 1")
    if not can_cap_host():
        parser.error("only Linux can cap a process's memory")
    os.environ.update(NO_TELEMETRY)
    wanted = [key for key in IMPORTS if any(name.startswith(key) for name in names)]
    modules = [module for key in wanted for module in IMPORTS[key]]
    multiprocessing.set_forkserver_preload(["lightning.pytorch", "torch._dynamo", *modules])
    print(
        "| Model | Step, MiB | Healthy | Plain Lightning | Cap, options | Recovered by | Verdict "
        "| First gradient | Drift |\n" + "|---" * 9 + "|"
    )
    faults = []
    for name in names:
        for fault in measure(name, args.share, args.events):
            faults.append(fault)
            print(f"Broken: {fault}", file=sys.stderr)
    found = ((each, next(distributions(name=each), None)) for each in PACKAGES.split())
    print("\n" + ", ".join(f"{name} {package.version}" for name, package in found if package))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
