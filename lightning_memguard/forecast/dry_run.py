"""Runs a few real steps on a Trainer of its own, and records their memory."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch.nn.parameter import is_lazy
from typing_extensions import override

from lightning_memguard._compat.dispatch import OperatorMode, tensors_in, without_modes
from lightning_memguard._compat.dry_run import ddp_options, fake_weights, set_up
from lightning_memguard._compat.loops import is_defined
from lightning_memguard._compat.modules import uses_batch_statistics
from lightning_memguard._compat.namespaces import Callback, lightning_module
from lightning_memguard._compat.tracking import operator_name, result_bytes
from lightning_memguard.forecast import state
from lightning_memguard.forecast.scan import Batch, Scan, fresh_copy, scan
from lightning_memguard.memory import owners
from lightning_memguard.memory.breakdown import Allocation, Kind
from lightning_memguard.memory.timeline import Lifetime, Site, Timeline
from lightning_memguard.memory.tracker import MemoryTracker
from lightning_memguard.probes.data_cap import can_cap_host, host_cap
from lightning_memguard.probes.free_memory import free_host_bytes
from lightning_memguard.units import MIB

# The second step is the first that has the optimizer's state, and the gradients of a step before.
_STEPS = _VALIDATION_BATCHES = 2
# These have run once for all dry runs, or may save or publish the model.
_MUTED = ("prepare_data", "setup", "teardown", "on_train_end", "on_fit_end", "configure_callbacks")
_TRUE_PRECISIONS = {"16-true": torch.half, "bf16-true": torch.bfloat16, "64-true": torch.double}


class SampleBatches(NamedTuple):
    """One batch of each training loader, and one of each validation loader."""

    train: list[Batch]
    validation: list[Batch]


class DryRun:
    """Sets a run up as ``fit`` would, until ``undo`` closes, and scans its loaders."""

    def __init__(
        self,
        trainer: Trainer,
        model: LightningModule,
        loaders: tuple[Any, Any],
        datamodule: LightningDataModule | None,
        undo: ExitStack,
    ) -> None:
        self.trainer, self.model, self._datamodule = trainer, model, datamodule
        self.device, self._source = trainer.strategy.root_device, datamodule or model
        self.checkpoint_bytes = self.growth_bytes = 0  # The latter is what a second step leaves.
        self._folder = undo.enter_context(tempfile.TemporaryDirectory())
        # Lightning's banners and warnings are about a Trainer that the user never made.
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.root.manager.disable, logging.INFO))
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        state.save_globals(undo, self.device)
        state.save_objects(undo, *loaders, datamodule)
        state.save_values(undo, model)
        state.save_objects(undo, model)

        set_up(self._new_trainer(), model, datamodule)
        for owner in (model, datamodule) if datamodule else (model,):
            undo.callback(owner.teardown, "fit")
            vars(owner).update(dict.fromkeys(_MUTED, lambda *_, **__: None))
        vars(model)["cpu"] = lambda: model  # Lightning would copy the weights after each dry run.
        mixes_rows = any(map(uses_batch_statistics, model.modules()))
        self.may_split = model.automatic_optimization and not mixes_rows

        train, validation = self._combined(loaders[0], "train_dataloader", "max_size_cycle"), None
        if train is None:
            raise ValueError("preflight needs training data: pass train_dataloaders or datamodule.")
        if trainer.limit_val_batches and is_defined(model, "validation_step"):
            validation = self._combined(loaders[1], "val_dataloader", "sequential")
        self._loaders = train, validation
        trains, validates = train.flattened, [] if validation is None else validation.flattened
        state.save_objects(undo, *trains, *validates)
        self.scans = (
            [scan(each, "training", trainer.limit_train_batches, trainer) for each in trains],
            [scan(each, "validation", trainer.limit_val_batches, trainer) for each in validates],
        )

    def measure(self, samples: SampleBatches, *, shapes_only: bool = False) -> Timeline:
        """Train for two steps and validate. With ``shapes_only``, nothing is really allocated."""
        tracker = MemoryTracker(self.model, self.device, workspaces=not shapes_only)
        recorder = _Recorder(tracker, self.trainer)
        with ExitStack() as undo:
            state.save_objects(undo, self.model)
            trainer = self._new_trainer(recorder, validates=bool(samples.validation))
            if shapes_only:
                dtype = _TRUE_PRECISIONS.get(trainer.precision)
                undo.enter_context(fake_weights(self.model, self.device, dtype))
            elif self.device.type == "cpu" and can_cap_host():
                # A step that is too large then raises an error, where the kernel would kill it.
                undo.enter_context(host_cap(free_host_bytes()))
                if torch.backends.mkldnn.enabled:
                    undo.enter_context(OperatorMode(_spare_onednn))
            train, val = map(_stand_ins, self._loaders, self.scans, samples)
            vars(self._source).update(train_dataloader=lambda: train, val_dataloader=lambda: val)
            undo.enter_context(recorder.tracking)
            trainer.fit(self.model, datamodule=self._datamodule)
            self.optimizer_name = next((type(each).__name__ for each in trainer.optimizers), "")
        self.growth_bytes = max(self.growth_bytes, _growth(recorder.train_bytes))
        self.checkpoint_bytes, timeline = recorder.checkpoint_bytes, tracker.timeline
        # What one validation batch leaves behind, each of the epoch's other batches will.
        others = sum(max(0, each.length - _VALIDATION_BATCHES) for each in self.scans[1])
        if size := others * _growth(recorder.validation_bytes):
            during = [i for i, site in enumerate(timeline.sites) if site.phase == "evaluation"]
            kept = Allocation(Kind.KEPT, size, "", f"what {others:,} more validation batches keep")
            timeline.lifetimes.append(Lifetime(kept, during[0], during[-1] + 1))
        return timeline

    def _new_trainer(self, *callbacks: Callback, validates: bool = False) -> Trainer:
        real = self.trainer
        environment = lightning_module(real, "plugins.environments").LightningEnvironment()
        return lightning_module(real, "trainer").Trainer(  # type: ignore[no-any-return]
            strategy=lightning_module(real, "strategies").SingleDeviceStrategy(self.device),
            accelerator=copy.copy(real.accelerator),
            devices=1,
            plugins=[copy.deepcopy(real.precision_plugin), environment],
            callbacks=list(callbacks),
            max_epochs=real.max_epochs,  # Schedulers are built from it. The recorder stops the run.
            max_steps=real.max_steps,
            # The second batch of a step is the first that finds gradients in place.
            accumulate_grad_batches=min(real.accumulate_grad_batches, 2),
            gradient_clip_val=real.gradient_clip_val,
            gradient_clip_algorithm=real.gradient_clip_algorithm,
            limit_val_batches=_VALIDATION_BATCHES if validates else 0,
            inference_mode=False,  # There a composite operator would hide its temporaries.
            logger=bool(real.loggers) and lightning_module(real, "loggers.logger").DummyLogger(),
            default_root_dir=self._folder,
            num_sanity_val_steps=0,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def _combined(self, loaders: Any, hook: str, mode: str) -> Any:
        if loaders is None and is_defined(self._source, hook):
            loaders = getattr(self._source, hook)()
        combined = lightning_module(self.trainer, "utilities").CombinedLoader
        if loaders is not None and not isinstance(loaders, combined):
            loaders = combined(loaders, mode)
        return loaders if loaders is not None and loaders.flattened else None


class _Recorder(Callback):
    """Steers the tracker, notes what each step and validation batch leaves, and ends the run."""

    def __init__(self, tracker: MemoryTracker, real: Trainer) -> None:
        self._tracker, self._real, self.tracking = tracker, real, ExitStack()
        self._batches = self.checkpoint_bytes = 0
        self.train_bytes: list[int] = []
        self.validation_bytes: list[int] = []

    @override
    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Not before, since the weights are still to be moved and converted.
        self.tracking.enter_context(self._tracker.tracking())
        self._claim(trainer, module)
        if (ddp := ddp_options(self._real)) is not None and not ddp.get("gradient_as_bucket_view"):
            size = sum(p.nbytes for p in module.parameters() if p.requires_grad and not is_lazy(p))
            self._tracker.add_constant(Allocation(Kind.GRADIENTS, size, source="DDP's buckets"))

    @override
    def on_train_batch_start(self, trainer: Trainer, _: Any, batch: Any, i: int, *__: Any) -> None:
        is_first = (self._batches if trainer.training else i) == 0
        self._tracker.begin_batch("forward" if trainer.training else "evaluation", is_first)
        self._tracker.claim(owners.batch_tensors(batch))

    on_validation_batch_start = on_train_batch_start  # type: ignore[assignment]

    @override
    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        self._tracker.claim(owners.training_state(module, trainer.optimizers))
        if getattr(trainer.precision_plugin, "scaler", None) is not None:
            # After an overflow the scaler would skip the update, and the state would be missing.
            module.zero_grad(set_to_none=False)

    @override
    def on_before_optimizer_step(self, _: Trainer, module: LightningModule, *__: Any) -> None:
        if module.automatic_optimization:
            self._tracker.phase = "update"

    @override
    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._claim(trainer, module)
        self._batches += 1
        if self._batches % trainer.accumulate_grad_batches == 0:
            self.train_bytes.append(self._tracker.live_bytes)
        trainer.should_stop |= len(self.train_bytes) >= _STEPS
        if trainer.should_stop or trainer.is_last_batch or trainer.global_step == trainer.max_steps:
            self._add_checkpoint(trainer, module)

    @override
    def on_validation_start(self, *_: Any) -> None:
        self._tracker.phase = "evaluation"  # Its first batch is moved before its hook runs.

    @override
    def on_validation_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._claim(trainer, module)
        self.validation_bytes.append(self._tracker.live_bytes)

    @override
    def on_validation_end(self, *_: Any) -> None:
        self._tracker.phase = "forward"

    @override
    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.tracking.close()
        for optimizer in trainer.optimizers:
            optimizer.state.clear()  # Lightning would copy it to the host.

    on_exception = on_train_end

    def _claim(self, trainer: Trainer, module: LightningModule) -> None:
        trained = owners.training_state(module, trainer.optimizers)
        self._tracker.claim([*trained, *owners.kept_tensors(module)])

    def _add_checkpoint(self, trainer: Trainer, module: LightningModule) -> None:
        weights_only = [
            getattr(each, "save_weights_only", False)
            for each in self._real.checkpoint_callbacks
            if getattr(each, "save_top_k", 1) or getattr(each, "save_last", None)
        ]
        if weights_only:
            optimizers = [] if all(weights_only) else trainer.optimizers
            saved = owners.batch_tensors([module.state_dict(), [each.state for each in optimizers]])
            size = owners.breakdown_of(saved, self._tracker.device).total_bytes
            # Lightning builds it in a BytesIO, which reserves up to an eighth more than it holds.
            self.checkpoint_bytes, site = size + size // 8, Site(self._batches, "checkpoint")
            if self._tracker.device.type == "cpu":
                self._tracker.add_site(site, self.checkpoint_bytes, "the checkpoint's file")


class _Repeating:
    """A loader that gives one batch again and again, and otherwise looks like the user's."""

    def __init__(self, loader: object, found: Scan, batch: Batch) -> None:
        self._batch, self._length = batch, found.length
        for name in ("dataset", "batch_size", "sampler", "batch_sampler"):
            setattr(self, name, getattr(loader, name, None))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._length):
            with without_modes():  # The original can be a view of the whole dataset.
                batch = [fresh_copy(self._batch.value)]
            yield batch.pop()


def _stand_ins(combined: Any, scans: list[Scan], batches: list[Batch]) -> Any:
    if (twin := copy.copy(combined)) is not None:
        twin.flattened = list(map(_Repeating, combined.flattened, scans, batches))
    return twin


def _growth(levels: Sequence[int]) -> int:
    return max(0, levels[-1] - levels[-2]) if len(levels) > 1 else 0


def _spare_onednn(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Fail ahead of oneDNN, which does not work again after an allocation of its own has failed."""
    name = operator_name(operator)
    is_half_product = name in ("mm", "addmm", "bmm", "baddbmm") and args[-1].element_size() == 2
    if is_half_product or name.startswith(("convolution", "mkldnn")):
        input_bytes = sum(each.numel() * each.element_size() for each in tensors_in(args))
        # It copies inputs and results into a layout of its own, and generates code.
        if free_host_bytes() < input_bytes + 2 * result_bytes(operator, args, kwargs) + 8 * MIB:
            raise MemoryError(f"too little host memory is left for {name}")
    return operator(*args, **kwargs)
