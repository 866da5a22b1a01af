"""When a run must end for lack of memory: saves what can be saved, and gives the account."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from collections.abc import Set as AbstractSet
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from fsspec.core import url_to_fs
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_memguard._compat.allocator_settings import allocator_settings
from lightning_memguard._compat.checkpoints import is_stream, keeps_position
from lightning_memguard._compat.loops import active_loaders
from lightning_memguard._compat.patch import Patch
from lightning_memguard._compat.running_hook import running_batch
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.diagnosis.explain import RunFacts, explain_run
from lightning_memguard.diagnosis.site_advice import PLACES
from lightning_memguard.diagnosis.tracebacks import Site, site_of
from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.recovery.batches.recorded import arrays_within
from lightning_memguard.recovery.errors import describe, release_memory
from lightning_memguard.recovery.fallbacks.offloading import Offloading
from lightning_memguard.recovery.messages import STAGE_WORDS, describe_attempts
from lightning_memguard.recovery.result import RecoveryResult
from lightning_memguard.trainer.checkpoint import can_save_alone, save_checkpoint
from lightning_memguard.trainer.oom_report.evidence import Evidence, from_replay, from_traceback
from lightning_memguard.trainer.oom_report.remedies import remedies
from lightning_memguard.trainer.oom_report.spare_room import spare_room
from lightning_memguard.trainer.strategies import is_sharded
from lightning_memguard.units import format_bytes

_MAX_ARRAYS = 1_000_000
_ROWS_SHOWN = 3
_PLACE_WORDS = {
    "transfer": "the batch's transfer to the device",
    "loader": "the data loader",
    "after_backward": "on_after_backward",
    "before_update": "the clipping of gradients or on_before_optimizer_step",
}


@dataclass(frozen=True)
class Scene:
    """Where a run ran out of memory.

    Attributes:
        result: What recovery did about it, if it struck in a step.
        replay: Runs that step's last attempt again, shows its error to a function, and rolls back.
        stage: The loop that was running.
        batch_index: The ``batch_idx`` of that step.
        places: The parts of Lightning's loop that the error passed through.
        shapes: The last batch's shape against the usual one.
        in_update: Whether the optimizer may have changed some of the weights.
        not_retried: Why this run's steps are not retried, if they are not.
        leak: What a leak detector has found.
        grad_in_eval: Whether gradients were enabled in an evaluation step that failed.
        in_inference: Whether that step ran in inference mode.
        has_longer_rows: Whether that step's rows are larger than those of all recent batches.
        offload_dir: The option of that name.
    """

    result: RecoveryResult | None = None
    replay: Callable[[Callable[[Exception], None]], None] | None = None
    stage: str = ""
    batch_index: int | None = None
    places: AbstractSet[str] = frozenset()
    shapes: str = ""
    in_update: bool = False
    not_retried: str | None = None
    leak: str | None = None
    grad_in_eval: bool = False
    in_inference: bool = False
    has_longer_rows: bool = False
    offload_dir: str | None = None


@dataclass(frozen=True)
class Account:
    """What the user is told.

    Attributes:
        text: The whole account.
        breakdown: The names and bytes of its table, by section, for the report's chart.
    """

    text: str
    breakdown: dict[str, list[tuple[str, int]]]


def give_account(trainer: Trainer, error: BaseException, scene: Scene) -> Account:
    """Save the last completed step if that is safe, and say what happened and what to do.

    Args:
        trainer: The Trainer.
        error: The exception that ends the run. ``shortage_in`` must find something in it.
        scene: What recovery knows about it.
    """
    shortage = shortage_in(error) or error
    site = "optimizer" if scene.in_update else site_of(error)
    if site == "optimizer" and not scene.in_update:
        site = None  # It was the clipping of gradients, and recovery knows that better.
    # The frames hold what there is to see, and also the memory that saving needs.
    evidence = _look(trainer, error, shortage)
    batch = running_batch([frame for frame, _ in traceback.walk_tb(error.__traceback__)])
    saved = [_save(trainer, error, scene)] if trainer.state.fn == "fit" else []
    offloader = Offloader(directory=scene.offload_dir) if _tried_offloading(scene) else None
    # Only now, since the run's work matters more than its account.
    if evidence is not None and scene.replay is not None:
        with suppress(Exception):
            evidence = from_replay(
                trainer, scene.replay, _as_it_ran(scene, offloader), batch, evidence
            )

    found = explain_run(shortage, RunFacts())
    requested_bytes = (found.requested if found else None) or 0
    advice = remedies(trainer, evidence, site, requested_bytes) if evidence else ()
    diagnosis = explain_run(shortage, _facts(trainer, scene, evidence, advice))
    # A worker can be killed for other reasons.
    is_sure = diagnosis and not diagnosis.ambiguous and "DataLoader worker" not in str(error)
    what = "out of memory" if is_sure else "an error that may mean a lack of memory,"
    lines = [f"{what} {_phase(scene, site, evidence)}{_batch(scene, site)}."]
    if evidence is not None:
        lines += [*_where(evidence), *_what_held_it(evidence, scene, offloader)]
    lines += [*_attempts(scene, site), *saved]
    if diagnosis is not None:
        lines.append(str(diagnosis))
    return Account("\n".join(lines), evidence.breakdown.sections() if evidence else {})


def shortage_in(error: BaseException) -> BaseException | None:
    """The out-of-memory error behind an exception, if there is one.

    When ``torch.save`` runs out, closing its archive fails too, and that error hides the first.
    """
    if classify(error) is not None:
        return error
    hidden = error.__context__ if site_of(error) == "save" else None
    while hidden is not None and classify(hidden) is None:
        hidden = hidden.__context__
    return hidden


def silence_checkpoints(trainer: Trainer) -> None:
    """Keep Lightning's checkpoint callbacks from saving on this exception."""
    for callback in trainer.checkpoint_callbacks:
        patches: list[Patch] = []
        patches.append(Patch(callback, "on_exception", lambda *_, p=patches: p.pop().remove()))


def _look(trainer: Trainer, error: BaseException, shortage: BaseException) -> Evidence | None:
    """``None`` if tensors are beside the point, or if looking at them fails."""
    oom = classify(shortage)
    if oom is None or oom.device == "shm":
        return None
    device = torch.device("cpu") if oom.device == "cpu" else trainer.strategy.root_device
    with suppress(Exception), spare_room():  # There may be no memory left even for this.
        return from_traceback(trainer, error, device)
    return None


@contextmanager
def _as_it_ran(scene: Scene, offloader: Offloader | None) -> Iterator[None]:
    with ExitStack() as stack:
        # Without it, a step that failed despite offloading would fail earlier, for another reason.
        if offloader is not None:
            stack.enter_context(offloader)
        # The error has left Lightning's evaluation loop, which had switched gradients off.
        if scene.stage != "train" and not scene.grad_in_eval:
            stack.enter_context(torch.inference_mode() if scene.in_inference else torch.no_grad())
        yield


def _tried_offloading(scene: Scene) -> bool:
    failures = scene.result.failures if scene.result else ()
    return any(Offloading.name in failure.plan.enabled for failure in failures)


def _phase(scene: Scene, site: Site | None, evidence: Evidence | None) -> str:
    stage_word = STAGE_WORDS.get(scene.stage)
    if site in ("optimizer", "save", "load", "weights") and scene.result is None:
        return PLACES[site]
    if scene.in_update:
        return PLACES["optimizer"]
    if scene.result is not None and scene.result.memory_failures:
        return f"in {stage_word or scene.result.memory_failures[-1].phase}"
    place = next((word for key, word in _PLACE_WORDS.items() if key in scene.places), None)
    if place is None and evidence is not None and evidence.hook is not None:
        return f"in {evidence.hook}"
    if place and stage_word:
        return f"in {place} during {stage_word}"
    return f"in {place or stage_word or ('training' if scene.stage else 'set-up')}"


def _batch(scene: Scene, site: Site | None) -> str:
    """The batch is named only where it has a part in the failure."""
    if scene.result is None and site in ("optimizer", "save", "load", "weights", "epoch_end"):
        return ""
    index = [] if scene.batch_index is None else [f"batch {scene.batch_index}"]
    words = ": ".join(filter(None, [*index, scene.shapes]))
    return f" ({words})" if words else ""


def _where(evidence: Evidence) -> Iterator[str]:
    if (wanted := evidence.wanted) is not None and wanted.shape is not None:
        size = format_bytes(wanted.size_bytes)
        shape = f"{' x '.join(map(str, wanted.shape)) or 'a scalar'} {wanted.dtype}"
        place = f"{wanted.layer}, {shape}" if wanted.layer else f"{shape}, outside any layer"
        yield f"No room for: {place} ({size}, the result of {wanted.source})."
    elif wanted is not None or evidence.layer:
        yield f"It struck in {wanted or evidence.layer}."
    if evidence.line is not None:
        yield f"At {evidence.line}"


def _what_held_it(evidence: Evidence, scene: Scene, offloader: Offloader | None) -> Iterator[str]:
    breakdown = evidence.breakdown
    if not breakdown.total_bytes:
        return
    held = f"{format_bytes(breakdown.total_bytes)} on {evidence.device}"
    if evidence.device.type == "cpu":
        process = format_bytes(evidence.process_bytes)
        held = f"{format_bytes(breakdown.total_bytes)} of host memory (the process has {process})"
    if scene.result is not None and not evidence.is_replayed:
        yield f"Without the failed step's own tensors, which are gone, the run holds {held}."
    else:
        moved = offloader.offloaded_bytes if offloader else 0
        offloaded = f", with {format_bytes(moved)} offloaded" if moved else ""
        yield f"At that moment{offloaded}, the run held {held}."
    yield from breakdown.table(_ROWS_SHOWN)


def _attempts(scene: Scene, site: Site | None) -> Iterator[str]:
    if scene.result is not None:
        yield from describe_attempts(scene.result).splitlines()
        has_obstacle = any(failure.obstacle for failure in scene.result.failures)
        if (
            has_obstacle
            and scene.stage == "train"
            and not _tried_offloading(scene)
            and not scene.in_update
        ):
            yield "OOMRecovery(offload='always') recovers without a second run."
    elif scene.not_retried and site in (None, "loss"):
        yield f"It was not retried: {scene.not_retried}."
    elif not scene.in_update:
        yield "Nothing was tried: only a step's forward and backward passes can be run again."


def _save(trainer: Trainer, error: BaseException, scene: Scene) -> str:
    earlier = _earlier_checkpoint(trainer)
    instead = f" Resume from {earlier}." if earlier else ""
    if scene.in_update:
        return f"Some weights may be half updated, so no checkpoint was saved.{instead}"
    if not trainer.optimizers or not trainer.fit_loop.epoch_progress.total.ready:
        return "Training had not started, so no checkpoint was saved."
    if not can_save_alone(trainer):
        last = instead or " No earlier checkpoint is known."
        return f"One rank cannot save a sharded run alone, so no checkpoint was saved.{last}"
    try:
        _clear_frames(error)
        release_memory(trainer.strategy.root_device)
        fetched = trainer.training and bool(scene.places & {"transfer", "loader"})
        path = save_checkpoint(trainer, "memguard-oom", fetched=fetched)
    except Exception as problem:
        return f"No checkpoint could be saved ({describe(problem)}).{instead}"
    caveat = ""
    if trainer.training and not trainer.lightning_module.automatic_optimization:
        caveat = ", with any update that the failed batch had already made"
    if trainer.training and is_stream(trainer) and keeps_position(trainer):
        caveat += "; the stream will go on after the batches of the failed step"
    return (
        f"The last completed step is saved{caveat}. "
        f"Resume with trainer.fit(model, ckpt_path={path!r})."
    )


def _earlier_checkpoint(trainer: Trainer) -> str | None:
    """Lightning notes a checkpoint's path before it writes the file, which may have failed."""
    for name in ("last_model_path", "best_model_path"):
        if path := getattr(trainer.checkpoint_callback, name, ""):
            with suppress(OSError):
                if url_to_fs(path)[0].exists(path):
                    return str(path)
    return None


def _clear_frames(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _facts(
    trainer: Trainer, scene: Scene, evidence: Evidence | None, advice: tuple[str, ...]
) -> RunFacts:
    # A leak's own message says the same, with figures from long before.
    names_holder = evidence is not None and any(
        holder.name in line for holder in evidence.holders for line in advice
    )
    loaders = active_loaders(trainer)
    on_host, on_device = _dataset_bytes(getattr(loader, "dataset", None) for loader in loaders)
    return RunFacts(
        grad_in_eval=scene.grad_in_eval,
        dataset_host_bytes=on_host or None,
        dataset_device_bytes=on_device or None,
        in_optimizer_step=scene.in_update,
        leak=None if names_holder else scene.leak,
        num_workers=max((getattr(loader, "num_workers", 0) for loader in loaders), default=None),
        pin_memory=any(getattr(loader, "pin_memory", False) for loader in loaders)
        if loaders
        else None,
        guarded=True,
        sample_too_large=scene.has_longer_rows,
        remedies=advice,
        sharded=is_sharded(trainer),
        expandable_segments="expandable_segments:True" in allocator_settings().replace(" ", ""),
    )


def _dataset_bytes(datasets: Iterable[Any]) -> tuple[int, int]:
    """What the datasets hold in arrays, on the host and on a device."""
    on_host = on_device = 0
    found = (islice(arrays_within(dataset, depth=4), _MAX_ARRAYS) for dataset in datasets)
    for array in {id(array): array for arrays in found for array in arrays}.values():
        if isinstance(array, Tensor) and array.device.type != "cpu":
            on_device += array.numel() * array.element_size()
        elif not isinstance(array, np.memmap):
            on_host += (
                array.numel() * array.element_size() if isinstance(array, Tensor) else array.nbytes
            )
    return on_host, on_device
