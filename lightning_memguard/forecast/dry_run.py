"""Runs a few real steps on a Trainer of its own, and records their memory."""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lightning_memguard._compat.dispatch import OperatorMode, tensors_in, without_modes
from lightning_memguard._compat.dry_run import (
    combination_mode,
    ddp_options,
    set_up,
    weights_without_elements,
)
from lightning_memguard._compat.modules import uses_batch_statistics
from lightning_memguard._compat.namespaces import Callback, lightning_module
from lightning_memguard._compat.tracking import operator_name, results_by_shape
from lightning_memguard.forecast.batches import Batch, fresh_copy
from lightning_memguard.forecast.recorder import StepRecorder
from lightning_memguard.forecast.scan import Scan, scan
from lightning_memguard.forecast.state import restored_afterwards
from lightning_memguard.memory.breakdown import Allocation, Kind
from lightning_memguard.memory.timeline import Lifetime, Site, Timeline
from lightning_memguard.memory.tracker import MemoryTracker
from lightning_memguard.probes.data_cap import can_cap_host, host_cap
from lightning_memguard.probes.free_memory import free_host_bytes
from lightning_memguard.units import MIB

_VALIDATION_BATCHES = 2
# The first three run once for all dry runs. The last two often save or publish the model.
_MUTED_HOOKS = ("prepare_data", "setup", "teardown", "on_train_end", "on_fit_end")
_ONEDNN_OPERATORS = ("convolution", "mkldnn")
_MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_ONEDNN_CODE_BYTES = 8 * MIB


@dataclass(frozen=True)
class SampleBatches:
    """One batch of each training loader, and one of each validation loader."""

    train: tuple[Batch, ...]
    validation: tuple[Batch, ...]


class DryRun:
    """Sets a model and its data up as ``fit`` would, and scans the loaders.

    It changes what it is given, so use it inside ``restored_afterwards``. The user's Trainer is
    only read.

    Attributes:
        train: The scan of each training loader.
        validation: The scan of each validation loader.
        train_growth_bytes: The most that a second training step has left behind.
        checkpoint_bytes: The host memory that saving takes, if the Trainer writes checkpoints.
    """

    def __init__(
        self,
        trainer: Trainer,
        model: LightningModule,
        loaders: tuple[Any, Any],
        datamodule: LightningDataModule | None,
        folder: str,
        undo: ExitStack,
    ) -> None:
        self._trainer, self.model, self._datamodule = trainer, model, datamodule
        self._folder, self.device = folder, trainer.strategy.root_device
        self.train_growth_bytes = self.checkpoint_bytes = 0
        self.optimizer_name = ""
        set_up(self._new_trainer(), model, datamodule)
        for owner in (model, datamodule) if datamodule else (model,):
            undo.callback(owner.teardown, "fit")
            vars(owner).update(dict.fromkeys(_MUTED_HOOKS, _do_nothing))
        # Callbacks may save, log or upload, so the model's own are left out like the Trainer's.
        vars(model)["configure_callbacks"] = list
        # Lightning would copy the weights to the host after each dry run.
        vars(model)["cpu"] = _do_nothing

        layers = model.modules()
        self.may_split = model.automatic_optimization and not any(
            map(uses_batch_statistics, layers)
        )
        self._train = self._combined(loaders[0], "train_dataloader", "max_size_cycle")
        if self._train is None:
            raise ValueError(
                "preflight needs training data: pass train_dataloaders or datamodule, or define "
                "train_dataloader on the model."
            )
        self._validation = None
        if trainer.limit_val_batches and self._overrides(model, "validation_step"):
            self._validation = self._combined(loaders[1], "val_dataloader", "sequential")
        self.train = self._scan(self._train, "training", trainer.limit_train_batches, undo)
        self.validation = self._scan(
            self._validation, "validation", trainer.limit_val_batches, undo
        )

    def measure(self, samples: SampleBatches, *, shapes_only: bool = False) -> Timeline:
        """Train for two steps and validate. With ``shapes_only``, nothing is really allocated."""
        tracker, tracking = MemoryTracker(self.model, self.device), ExitStack()
        recorder = StepRecorder(tracker, tracking, self._trainer, measures=not shapes_only)
        with restored_afterwards(self.model), _silenced(), ExitStack() as stack:
            trainer = self._new_trainer(recorder)
            if shapes_only:
                dtype = _converted_dtype(trainer)
                stack.enter_context(weights_without_elements(self.model, self.device, dtype))
            elif self.device.type == "cpu" and can_cap_host():
                # A step that is too large then raises an error, where the kernel would kill it.
                stack.enter_context(host_cap(free_host_bytes()))
                if torch.backends.mkldnn.enabled:
                    stack.enter_context(OperatorMode(_spare_onednn))
            train = _stand_ins(self._train, self.train, samples.train, None)
            validation = _stand_ins(
                self._validation, self.validation, samples.validation, _VALIDATION_BATCHES
            )
            source = vars(self._datamodule or self.model)
            source.update(train_dataloader=lambda: train, val_dataloader=lambda: validation)
            with tracking:
                trainer.fit(self.model, datamodule=self._datamodule)
            self.optimizer_name = next((type(each).__name__ for each in trainer.optimizers), "")
        self.train_growth_bytes = max(self.train_growth_bytes, _growth(recorder.train_bytes))
        self.checkpoint_bytes = recorder.checkpoint_bytes
        tracker.timeline.lifetimes += self._unseen(tracker.timeline.sites, recorder)
        return tracker.timeline

    def _unseen(self, sites: list[Site], recorder: StepRecorder) -> Iterator[Lifetime]:
        """Memory that the real run holds, and that no operator of this one has shown."""
        if recorder.untracked_bytes:
            yield Lifetime(Allocation(Kind.OTHER, recorder.untracked_bytes, source="libraries"), 0)
        options = ddp_options(self._trainer)
        if options is not None and not options.get("gradient_as_bucket_view"):
            yield Lifetime(
                Allocation(Kind.GRADIENTS, recorder.trained_bytes, "", "DDP's buckets"), 0
            )
        # What one validation batch leaves behind, each of the epoch's other batches will.
        others = sum(max(0, (s.length or s.seen) - _VALIDATION_BATCHES) for s in self.validation)
        if size := others * _growth(recorder.validation_bytes):
            during = [index for index, site in enumerate(sites) if site.phase == "evaluation"]
            source = f"what {others:,} more validation batches keep"
            yield Lifetime(Allocation(Kind.KEPT, size, source=source), during[0], during[-1] + 1)

    def _new_trainer(self, *callbacks: Callback) -> Trainer:
        real = self._trainer
        strategies = lightning_module(real, "strategies")
        environment = lightning_module(real, "plugins.environments").LightningEnvironment()
        dummy_logger = lightning_module(real, "loggers.logger").DummyLogger()
        validates = bool(callbacks) and self._validation is not None
        with _silenced():
            trainer: Trainer = lightning_module(real, "trainer").Trainer(
                strategy=strategies.SingleDeviceStrategy(real.strategy.root_device),
                accelerator=copy.copy(real.accelerator),
                devices=1,
                plugins=[copy.deepcopy(real.precision_plugin), environment],
                callbacks=list(callbacks),
                # Schedulers are built from these. The recorder stops the run.
                max_epochs=real.max_epochs,
                max_steps=real.max_steps,
                # The second batch of a step is the first that finds gradients in place.
                accumulate_grad_batches=min(real.accumulate_grad_batches, 2),
                gradient_clip_val=real.gradient_clip_val,
                gradient_clip_algorithm=real.gradient_clip_algorithm,
                limit_val_batches=1.0 if validates else 0,
                # In inference mode a composite operator would hide its temporaries.
                inference_mode=False,
                logger=dummy_logger if real.loggers else False,
                default_root_dir=self._folder,
                num_sanity_val_steps=0,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
        return trainer

    def _overrides(self, owner: object, hook: str) -> bool:
        helpers = lightning_module(self._trainer, "utilities.model_helpers")
        return bool(helpers.is_overridden(hook, owner))

    def _combined(self, loaders: Any, hook: str, mode: str) -> Any:
        source = self._datamodule or self.model
        if loaders is None and self._overrides(source, hook):
            loaders = getattr(source, hook)()
        combined = lightning_module(self._trainer, "utilities").CombinedLoader
        if loaders is not None and not isinstance(loaders, combined):
            with _silenced():
                loaders = combined(loaders, mode)
        return loaders if loaders is not None and loaders.flattened else None

    def _scan(self, combined: Any, name: str, limit: float, undo: ExitStack) -> list[Scan]:
        loaders = [] if combined is None else combined.flattened
        undo.enter_context(restored_afterwards(*loaders))
        return [scan(loader, name, limit, self._trainer) for loader in loaders]


def _stand_ins(
    combined: Any, scans: Sequence[Scan], batches: Sequence[Batch], length: int | None
) -> Any:
    if combined is None:
        return None
    stand_ins = type(combined)(combined.iterables, combination_mode(combined))
    stand_ins.flattened = [
        _Repeating(found.loader, batch, length or found.length or found.seen)
        for found, batch in zip(scans, batches, strict=True)
    ]
    return stand_ins


class _Repeating:
    """A loader that gives one batch again and again, and otherwise looks like the user's."""

    def __init__(self, loader: object, batch: Batch, length: int) -> None:
        self._batch, self._length = batch, length
        for name in ("dataset", "batch_size", "sampler", "batch_sampler"):
            setattr(self, name, getattr(loader, name, None))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._length):
            with without_modes():  # The original can be a view of the whole dataset.
                batch = [fresh_copy(self._batch.value)]
            yield batch.pop()


def _growth(levels: Sequence[int]) -> int:
    return max(0, levels[-1] - levels[-2]) if len(levels) > 1 else 0


def _do_nothing(*_: object, **__: object) -> None:
    """Stands in for a hook."""


def _spare_onednn(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Fail ahead of oneDNN, which does not work again after an allocation of its own has failed."""
    name = operator_name(operator)
    if name.startswith(_ONEDNN_OPERATORS) or (
        name in _MATRIX_PRODUCTS and args[-1].dtype in (torch.bfloat16, torch.float16)
    ):
        inputs = sum(each.numel() * each.element_size() for each in tensors_in(args))
        results = sum(each.nbytes for each in results_by_shape(operator, args, kwargs))
        # It copies both into a layout of its own.
        if free_host_bytes() < inputs + 2 * results + _ONEDNN_CODE_BYTES:
            raise MemoryError(f"too little host memory is left for {name}")
    return operator(*args, **kwargs)


def _converted_dtype(trainer: Trainer) -> torch.dtype | None:
    true_precisions = {"16": torch.float16, "bf16": torch.bfloat16, "64": torch.float64}
    bits, _, kind = trainer.precision.partition("-")
    return true_precisions.get(bits) if kind == "true" else None


@contextmanager
def _silenced() -> Iterator[None]:
    """Lightning's banners and warnings are about a Trainer that the user never made."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
