"""``lightning-memguard demo``: three models, each uncapped, capped, and capped with MemGuard."""

import argparse
import gc
import logging
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from lightning_memguard.callbacks.memguard import MemGuard
from lightning_memguard.cli import demo_model as models
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.probes.data_cap import can_cap_host, host_cap, prepare_host
from lightning_memguard.units import MIB, format_bytes

Cap = Callable[[nn.Module], AbstractContextManager[object]]

_TITLES: dict[Any, str] = {
    models.Transformer: "A transformer, whose batch can be split into micro-batches",
    models.BatchNormMlp: "An MLP with BatchNorm, whose batch must run whole",
    models.ContextTable: "A large embedding table, whose optimizer state does not fit",
}
_HEADROOM_BYTES, _SIMULATED_CHARACTERS, _SAME_WEIGHTS = 150 * MIB, 4096, 1e-10
# torch gives a block of this size a segment of its own, with nothing to spare in it.
_BLOCK_BYTES = 10 * MIB
# Flushed, to stay in order with MemGuard's own lines on standard error.
_say = partial(print, flush=True)


def run(args: argparse.Namespace) -> int:
    """Train each model three times. The status is 0 if the runs went as MemGuard promises."""
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")  # Its tips on workers and accelerators.
    batches, (cap, description) = models.make_batches(), choose_cap()
    widths = sorted(batch.shape[1] for batch in batches)
    _say(
        f"Three small models learn Python's help topics: {models.STEPS} batches of {models.ROWS} "
        f"paragraphs, in float64.\nMost batches are about {widths[models.STEPS // 2]} characters "
        f"wide, the widest {widths[-1]}. {description}"
    )
    results = []
    for kind, title in _TITLES.items():
        _say(f"\n{title}")
        if cap is not _simulated_cap or kind is models.Transformer:
            results.append(_compare(kind, batches, cap))
        else:
            _say("Left out, since only a real cap notices the memory that offloading frees.")
    return int(not all(results))


def choose_cap() -> tuple[Cap, str]:
    """A real cap wherever one can be set, and its description. It prepares the process for it."""
    real = f"A real memory cap leaves them {format_bytes(_HEADROOM_BYTES)}"
    if torch.cuda.is_available():
        return _ballast, f"{real} of the GPU: ballast fills the rest."
    if can_cap_host():
        try:  # Some sandboxes and emulators accept the limit and ignore it.
            with host_cap(_HEADROOM_BYTES):
                torch.empty(2 * _HEADROOM_BYTES, dtype=torch.uint8)
        except RuntimeError:
            prepare_host()
            return lambda _: host_cap(_HEADROOM_BYTES), f"{real} (RLIMIT_DATA)."
    return _simulated_cap, (
        "No memory cap can be set here, so the demo simulates one: "
        f"over {_SIMULATED_CHARACTERS:,} characters at once raise an error."
    )


@contextmanager
def _ballast(model: nn.Module) -> Iterator[None]:
    """Fill the card. In parts, since the driver's own tables take some memory for each."""
    torch.cuda.empty_cache()
    blocks = []
    with suppress(torch.OutOfMemoryError):
        while (spare_bytes := torch.cuda.mem_get_info()[0] - _HEADROOM_BYTES) > _BLOCK_BYTES:
            size = max(spare_bytes // 2, _BLOCK_BYTES)
            blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    try:
        yield
    finally:
        blocks.clear()
        torch.cuda.empty_cache()


def _simulated_cap(model: nn.Module) -> AbstractContextManager[object]:
    def refuse_large(_: nn.Module, inputs: tuple[Tensor]) -> None:
        if inputs[0].numel() > _SIMULATED_CHARACTERS:
            raise torch.OutOfMemoryError("out of memory (simulated)")

    return model.register_forward_pre_hook(refuse_large)


def _compare(kind: Any, batches: list[Tensor], cap: Cap) -> bool:
    """Whether plain Lightning dies under the cap, and MemGuard ends on the uncapped weights."""
    # It comes first so that the libraries have made their own allocations before any cap.
    _say("1. No cap, for reference")
    uncapped = _train(kind, batches, nullcontext)
    _say("2. Capped: Trainer()")
    plain = _train(kind, batches, cap)
    _say("3. Capped: Trainer(callbacks=[MemGuard()])")
    # The summary's peak is the whole process's, and so would be the uncapped run's.
    guarded = _train(kind, batches, cap, MemGuard(summary=False))
    if uncapped is None or guarded is None:
        return False
    distance = (guarded - uncapped).abs().max().item()
    _say(
        f"Largest difference from the uncapped run's weights: {distance:.2g} "
        f"(training moved them by up to {uncapped.abs().max():.2f})."
    )
    return plain is None and distance < _SAME_WEIGHTS


def _train(kind: Any, batches: Any, cap: Cap, *callbacks: Callback) -> Tensor | None:
    """How far each weight has moved, or ``None`` if the run has died."""
    gc.collect()  # What an earlier run still held would be freed under the cap, and so widen it.
    torch.manual_seed(0)
    model = kind().double()
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            callbacks=list(callbacks),
            accelerator="cuda" if torch.cuda.is_available() else "cpu",
            devices=1,
            plugins=[LightningEnvironment()],  # One process, also inside a cluster's job of many.
            precision="64-true",
            max_epochs=1,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        try:
            with cap(model):
                trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
        except Exception as error:
            if classify(error) is None:
                raise
            gist = re.sub(r"\[enforce fail .*?\] err == 0\. ", "", str(error)).partition(". ")[0]
            _say(f"   Died at step {trainer.global_step}. {type(error).__name__}: {gist}.")
            return None
    _say(f"   Finished {trainer.global_step} steps, loss {trainer.callback_metrics['loss']:.6f}.")
    return nn.utils.parameters_to_vector(model.parameters()).detach() - start
