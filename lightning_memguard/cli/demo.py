"""``lightning-memguard demo``: three models, each uncapped, capped, and capped with MemGuard."""

import argparse
import gc
import logging
import re
import tempfile
import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from lightning_memguard.callbacks.memguard import MemGuard
from lightning_memguard.cli.demo_caps import Cap, choose_cap
from lightning_memguard.cli.demo_model import (
    ROWS,
    STEPS,
    BatchNormMlp,
    ContextTable,
    NextCharacter,
    Transformer,
    make_batches,
)
from lightning_memguard.diagnosis.classify import classify

_TITLES: dict[type[NextCharacter], str] = {
    Transformer: "A transformer, whose batch can be split into micro-batches",
    BatchNormMlp: "An MLP with BatchNorm, whose batch must run whole",
    ContextTable: "A large embedding table, whose optimizer state does not fit",
}
_SAME_WEIGHTS = 1e-10
_SOURCE_LOCATION = re.compile(r"\[enforce fail .*?\] err == 0\. ")


@dataclass(frozen=True)
class _Ending:
    finished: bool
    weights: Tensor


def run(args: argparse.Namespace) -> int:
    """Train each model three times. The status is 0 if the runs went as MemGuard promises."""
    logging.disable(logging.INFO)
    # Lightning's tips on workers and unused accelerators.
    warnings.filterwarnings("ignore", module="lightning")
    batches, cap = make_batches(), choose_cap()
    lengths = sorted(batch.shape[1] for batch in batches)
    _say(
        f"Three small models learn Python's help topics: {STEPS} batches of {ROWS} paragraphs, "
        "in float64.",
        f"Most batches are about {lengths[STEPS // 2]} characters wide, the widest {lengths[-1]}. "
        + cap.description,
    )
    results = []
    for kind, title in _TITLES.items():
        _say("", title)
        if cap.is_real or kind is Transformer:
            results.append(_compare(kind, batches, cap))
        else:
            _say("Left out, since only a real cap notices the memory that offloading frees.")
    return int(not all(results))


def _compare(kind: type[NextCharacter], batches: list[Tensor], cap: Cap) -> bool:
    """Whether plain Lightning dies under the cap, and MemGuard ends on the uncapped weights."""
    # It comes first so that the libraries have made their own allocations before any cap.
    _say("1. No cap, for reference")
    uncapped = _train(kind, batches, cap, capped=False)
    _say("2. Capped: Trainer()")
    plain = _train(kind, batches, cap, capped=True)
    _say("3. Capped: Trainer(callbacks=[MemGuard()])")
    # The summary's peak is the whole process's, and so would be the uncapped run's.
    guarded = _train(kind, batches, cap, MemGuard(summary=False), capped=True)
    if not (uncapped.finished and guarded.finished):
        return False

    distance = (guarded.weights - uncapped.weights).abs().max().item()
    moved = (uncapped.weights - _weights(_new_model(kind))).abs().max().item()
    _say(
        f"Largest difference from the uncapped run's weights: {distance:.2g} "
        f"(training moved them by up to {moved:.2f})."
    )
    return not plain.finished and distance < _SAME_WEIGHTS


def _train(
    kind: type[NextCharacter], batches: list[Tensor], cap: Cap, *callbacks: Callback, capped: bool
) -> _Ending:
    # What an earlier run still held would be freed under the cap, and so widen it.
    gc.collect()
    model, finished = _new_model(kind), True
    loader: DataLoader[Tensor] = DataLoader(batches, batch_size=None)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            callbacks=list(callbacks),
            accelerator=cap.accelerator,
            devices=1,
            # One process, also inside a cluster's job of many.
            plugins=[LightningEnvironment()],
            precision="64-true",
            max_epochs=1,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        try:
            with cap.on(model) if capped else nullcontext():
                trainer.fit(model, loader)
            loss = trainer.callback_metrics["loss"]
            text = f"Finished {trainer.global_step} steps, loss {loss:.6f}."
        except Exception as error:
            if classify(error) is None:
                raise
            text, finished = f"Died at step {trainer.global_step}. {_gist(error)}", False
    _say(f"   {text}")
    return _Ending(finished, _weights(model))


def _new_model(kind: type[NextCharacter]) -> NextCharacter:
    torch.manual_seed(0)
    return kind().double()


def _weights(model: NextCharacter) -> Tensor:
    return parameters_to_vector(model.parameters()).detach().cpu()


def _gist(error: Exception) -> str:
    """The error's type and first sentence."""
    return f"{type(error).__name__}: {_SOURCE_LOCATION.sub('', str(error)).partition('. ')[0]}."


def _say(*lines: str) -> None:
    # Flushed, to stay in order with MemGuard's own lines on standard error.
    print(*lines, sep="\n", flush=True)
