"""Trains unchanged models of six libraries with too little memory, against their free runs.

    pip install --editable ".[libraries]"
    PYTHONPATH=. python benchmarks/libraries.py
    PYTHONPATH=. python benchmarks/libraries.py --only GluonTS --events

The extra installs torch-geometric, pytorch-forecasting, gluonts, neuralforecast, pytorch-tabular
and peft. They hold back pandas and torchmetrics, so give them an environment of their own. Nothing
is downloaded or sent. docs/libraries.md has the method. It exits with 1 if a promise is broken.
"""

import argparse
import contextlib
import io
import logging
import math
import os
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from importlib.metadata import distributions

import lightning.pytorch as pl
import pytorch_lightning
import torch
from libraries_models import MODELS

from lightning_memguard import MemGuard, OOMRecovery
from tests.support.memory_limit import LimitedSteps

PACKAGES = (
    "torch lightning torch-geometric pytorch-forecasting gluonts neuralforecast pytorch-tabular "
    "peft transformers"
)
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0"}
# The most that counts as rounding. Adam magnifies it wherever a gradient is nearly zero.
GRADIENT_ROUNDING, WEIGHT_ROUNDING = 1e-5, 1e-2
GAUGES = {
    "micro_batch_rows": "micro-batches",
    "recompute_flag": "checkpointing",
    "offloaded_mib": "offloading",
    "amp_flag": "mixed precision",
}
# By event kind, worst first.
VERDICTS = {
    "oom_fatal": "gave up",
    "inexact_split": "changed",
    "amp_enabled": "changed",
    "unverified_split": "unverified",
    "random_split": "other random draws",
    "oom_recovered": "same weights",
    "offload_enabled": "same weights",
}


class Observer(LimitedSteps, pytorch_lightning.Callback):
    """Limits each step, and keeps what is compared. Some libraries use the older namespace."""

    def __init__(self, limit_bytes):
        super().__init__(limit_bytes)
        self.step_peak_bytes, self.ways = 0, set()
        self.initial = self.gradient = self.final = None

    def __deepcopy__(self, memo):
        return self

    def __getstate__(self):
        return {}  # Libraries pickle their callbacks among the hyperparameters.

    def on_train_start(self, trainer, module):
        self.initial = weights_of(module)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.step_peak_bytes = max(self.step_peak_bytes, self._limit.peak_bytes)
        super().on_before_optimizer_step(trainer, module, optimizer)
        if self.gradient is None:
            self.gradient = flat(p.grad for p in module.parameters() if p.grad is not None)

    def on_train_end(self, trainer, module):
        # Not after `fit`, when some libraries have loaded their best checkpoint.
        self.final = weights_of(module)


@dataclass(frozen=True)
class Run:
    observer: Observer
    guard: MemGuard | None
    error: Exception | None

    @property
    def has_finished(self):
        return self.error is None and self.observer.final is not None

    @property
    def verdict(self):
        kinds = {event.kind for event in self.guard.events}
        return next((words for kind, words in VERDICTS.items() if kind in kinds), "none")


def flat(tensors):
    return torch.cat([torch.zeros(0), *(tensor.detach().flatten().double() for tensor in tensors)])


def weights_of(module):
    """Parameters and buffers apart, since BatchNorm's statistics would dwarf an update."""
    return flat(module.parameters()), flat(module.buffers())


def relative(value, expected, origin=0):
    if value.shape != expected.shape:
        return math.inf
    distance = (value - expected).norm()
    return (distance / (expected - origin).norm()).item() if distance else 0.0


def drift(run, free):
    parts = zip(run.observer.final, free.observer.final, free.observer.initial, strict=True)
    return max(relative(*part) for part in parts)


def train(model, guard=None, limit_bytes=math.inf):
    observer, error, start = Observer(limit_bytes), None, os.getcwd()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        os.chdir(folder)  # The libraries write logs and checkpoints where they are.
        pl.seed_everything(0)
        try:
            model([observer] if guard is None else [observer, guard])
        except ImportError:
            raise
        except Exception as raised:
            error = raised
        finally:
            os.chdir(start)
    return Run(observer, guard, error)


def how_recovered(run, healthy):
    """The fallbacks in use, from the gauges that the user's loggers get."""
    gauges, usual = (each.guard.history().reindex(columns=GAUGES) for each in (run, healthy))
    used = gauges.gt(0).any()
    used["micro_batch_rows"] = gauges["micro_batch_rows"].min() < usual["micro_batch_rows"].min()
    return ", ".join(words for name, words in GAUGES.items() if used[name])


def judge(run, free, healthy, *, strict):
    """A limited, guarded run's cells in the table, and the promise that it breaks, if any."""
    if not run.has_finished:
        if run.verdict == "gave up":
            return ["stops", "", "", "", run.verdict], None
        return ["crashes", "", "", "", run.verdict], f"it raised {run.error!r}"
    gradient, weights = relative(run.observer.gradient, free.observer.gradient), drift(run, free)
    is_same = gradient <= GRADIENT_ROUNDING and weights <= WEIGHT_ROUNDING
    fault = None
    if run.verdict == "none":
        fault = "guard.events tells of no recovery"
    elif run.verdict == "same weights" and not is_same:
        fault = "the weights differ, and the user was told that they do not"
    elif strict and run.verdict != "same weights":
        fault = f"it went on with the verdict '{run.verdict}'"
    figures = [f"{value:.0e}" if value else "0" for value in (gradient, weights)]
    return ["finishes", *figures, how_recovered(run, healthy), run.verdict], fault


def measure(name, share, show_events):
    """Print a model's rows of the table, and return the promises that were broken."""
    model, faults = MODELS[name], []
    free = train(model)
    if free.error is not None:
        raise free.error
    limit_bytes = share * free.observer.step_peak_bytes
    healthy, plain = train(model, MemGuard()), train(model, limit_bytes=limit_bytes)
    is_untouched = healthy.has_finished and drift(healthy, free) == 0 and not healthy.guard.events
    if not is_untouched:
        faults.append(f"{name}: the healthy run is not identical and silent")
    if plain.has_finished or not plain.observer.failures:
        faults.append(f"{name}: plain Lightning did not die of the limit")
    first = [
        name,
        "identical" if is_untouched else "differs",
        "finishes" if plain.has_finished else "dies",
    ]
    runs = [healthy]
    for strict in (False, True):
        guard = MemGuard(recovery=OOMRecovery(strict=True)) if strict else MemGuard()
        runs.append(train(model, guard, limit_bytes))
        cells, fault = judge(runs[-1], free, healthy, strict=strict)
        options = "strict" if strict else "default"
        row = [*(["", "", ""] if strict else first), options, *cells]
        print(f"| {' | '.join(row)} |", flush=True)
        if fault:
            faults.append(f"{name}, {options}: {fault}")
    if show_events:
        for label, run in zip(["healthy", "default", "strict"], runs, strict=True):
            print_events(f"{name}, {label}", run)
    return faults


def print_events(label, run):
    for event in run.guard.events:
        print(f"{label}: [{event.kind}] {event.message}", file=sys.stderr)
    if run.error is not None and run.verdict != "gave up":
        traceback.print_exception(run.error)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the models whose name contains this")
    parser.add_argument("--share", type=float, default=0.55, help="the limit, against the peak")
    parser.add_argument("--events", action="store_true", help="print what the user was told")
    args = parser.parse_args(argv)
    names = [name for name in MODELS if args.only.lower() in name.lower()]
    if not names:
        parser.error(f"--only matches none of: {'; '.join(MODELS)}")
    if not 0 < args.share < 1:
        parser.error("--share must be between 0 and 1")
    os.environ.update(OFFLINE)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(
        "| Model | Healthy | Plain Lightning | Options | Outcome | First gradient | Drift "
        "| Recovered by | Verdict |\n" + "|---" * 9 + "|"
    )
    faults = [fault for name in names for fault in measure(name, args.share, args.events)]
    found = ((each, next(distributions(name=each), None)) for each in PACKAGES.split())
    print("\n" + ", ".join(f"{name} {package.version}" for name, package in found if package))
    print(*(f"Broken: {fault}." for fault in faults), sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
