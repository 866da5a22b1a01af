"""Real runs that leak, and real runs that only look as if they did.

Each scenario takes the callbacks and a seeded generator, which also varies its sizes. One
whose leak starts late returns that batch. The models are tiny, so that the steps are fast.
"""

import ctypes
import functools
import gc
import itertools
import os
import tempfile
import time
from collections import deque
from dataclasses import dataclass
from subprocess import Popen

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.profilers import PyTorchProfiler
from torch.utils.data import DataLoader, Dataset, Subset
from torchmetrics import CatMetric

MIB = 2**20
HALF_MIB = MIB // 8  # In float32.
STEPS = 420

ARRAYS = {}
FEATURES = {}
SCENARIOS = {}


@dataclass(frozen=True)
class Scenario:
    """A run, and the words that its event must have: none if it is healthy."""

    run: object
    words: tuple[str, ...]


def scenario(*words):
    def register(run):
        SCENARIOS[run.__name__] = Scenario(run, words)
        return run

    return register


class Rows(Dataset):
    """Whole batches, which are `ragged` with log-normal lengths of the same mean."""

    def __init__(self, rng, batches, *, ragged=False, rows=16):
        spread = rng.lognormal(-0.18, 0.6, batches) if ragged else np.ones(batches)
        self.lengths = np.ceil(rows * spread).astype(int)

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return torch.randn(self.lengths[index], 8)


class Lit(pl.LightningModule):
    """Calls `extra(self, batch, batch_idx)` in every step, or only in the given stage's."""

    def __init__(self, extra=None, *, stage="train", net=None):
        super().__init__()
        self.net = net or torch.nn.Linear(8, 8)
        self.extra, self.stage = extra or (lambda *_: None), stage
        self.outputs = []

    def step(self, stage, batch, batch_idx):
        self.loss = self.net(batch).square().mean()
        return self.extra(self, batch, batch_idx) if stage == self.stage else None

    def training_step(self, batch, batch_idx):
        self.step("train", batch, batch_idx)
        return self.loss

    def validation_step(self, batch, batch_idx):
        self.step("validate", batch, batch_idx)

    def test_step(self, batch, batch_idx):
        self.step("test", batch, batch_idx)

    def predict_step(self, batch, batch_idx):
        return self.step("predict", batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class Clearing(Lit):
    def on_train_epoch_end(self):
        self.outputs.clear()


class ClearingValidation(Lit):
    def on_validation_epoch_end(self):
        self._finish()

    def _finish(self):
        self.outputs = []


def trainer(callbacks, epochs=1, **options):
    return pl.Trainer(
        callbacks=list(callbacks),
        max_epochs=epochs,
        **{
            "accelerator": "cpu",
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
            "limit_val_batches": 0,
        }
        | options,
    )


def loader(dataset, workers=0, **options):
    context = "fork" if workers else None
    return DataLoader(
        dataset, None, num_workers=workers, multiprocessing_context=context, **options
    )


def fit(callbacks, rng, model, batches=STEPS, epochs=1, **rows):
    trainer(callbacks, epochs).fit(model, loader(Rows(rng, batches, **rows)))


def fit_and_validate(callbacks, rng, model, batches, val_batches, epochs):
    loaders = loader(Rows(rng, batches)), loader(Rows(rng, val_batches))
    trainer(callbacks, epochs, limit_val_batches=1.0).fit(model, *loaders)


def output(batch):
    """Half a MiB for 16 rows."""
    return torch.ones(len(batch), HALF_MIB // 16)


def keep_output(model, batch, _):
    model.outputs.append(output(batch))


def keep_loss(model, batch, _):
    model.outputs.append((output(batch) * model.net.bias[0]).mean())


class Wide(torch.nn.Linear):
    """Temporaries of several MiB for 16 rows, so that ragged batches churn the heap."""

    def forward(self, batch):
        scale = torch.ones(len(batch), MIB // 32).neg()[:, :8]
        return super().forward(batch) * scale


# Leaks


@scenario("host memory", "Lit.outputs", "Clear it")
def outputs_in_a_list(callbacks, rng):
    fit(callbacks, rng, Lit(keep_output))


@scenario("Lit.outputs")
def outputs_with_ragged_batches(callbacks, rng):
    fit(callbacks, rng, Lit(keep_output, net=Wide(8, 8)), ragged=True)


@scenario("Lit.outputs")
def outputs_with_slow_steps(callbacks, rng):
    fit(callbacks, rng, Lit(lambda *step: (time.sleep(0.02), keep_output(*step))))


@scenario("Lit.outputs")
def outputs_over_short_epochs(callbacks, rng):
    batches = int(rng.integers(10, 60))
    fit(callbacks, rng, Lit(keep_output), batches, epochs=STEPS // batches + 1)


@scenario("Lit.outputs")
def outputs_after_a_healthy_start(callbacks, rng):
    onset = int(rng.integers(200, 600))
    fit(callbacks, rng, Lit(lambda *step: step[2] < onset or keep_output(*step)), onset + STEPS)
    return onset


@scenario("Lit.outputs", "graph", "detach()")
def losses_with_their_graphs(callbacks, rng):
    fit(callbacks, rng, Lit(keep_loss))


@scenario("Lit.total", "graph", "loss.detach()")
def running_total_with_saved_tensors(callbacks, rng):
    def add_loss(model, batch, _):
        model.total += (output(batch) * model.net.bias[0]).mean()

    model = Lit(add_loss)
    model.total = 0
    fit(callbacks, rng, model)


@scenario("Lit.total", "graph", "loss.detach()")
def running_total_after_backward(callbacks, rng):
    """Backward frees the saved tensors, and what piles up is the nodes."""

    def add_loss(model, *_):
        for _ in range(250):
            model.loss = model.loss * 1.0
        model.total += model.loss

    model = Lit(add_loss)
    model.total = 0
    fit(callbacks, rng, model, 600)


@scenario("Lit.outputs", "malloc")
def small_arrays_that_fragment_the_heap(callbacks, rng):
    """Any small array may do this, by chance. One that shrinks in place always does."""

    def keep_corner(model, *_):
        model.outputs.append(np.ones(HALF_MIB, np.float32))
        if len(model.outputs) > 1:
            model.outputs[-2].resize(64, refcheck=False)

    np.ones(MIB)  # Freeing a large block makes glibc take smaller ones from the heap.
    fit(callbacks, rng, Lit(keep_corner))


@scenario("Lit.scores", "reset()")
def metric_never_reset(callbacks, rng):
    model = Lit(lambda model, batch, _: model.scores.update(output(batch)))
    model.scores = CatMetric(nan_strategy=0.0)
    fit(callbacks, rng, model, 60, epochs=7)


@scenario(".ARRAYS", "arrays")
def arrays_in_a_global_dict(callbacks, rng):
    fit(callbacks, rng, Lit(lambda _, batch, index: ARRAYS.update({index: output(batch).numpy()})))


@scenario("Recorder.seen")
def outputs_in_a_callback(callbacks, rng):
    class Recorder(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.seen = [*getattr(self, "seen", ()), {"output": output(batch)}]

    fit([*callbacks, Recorder()], rng, Lit())


@scenario("Data.history")
def arrays_in_the_datamodule(callbacks, rng):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            self.history = []
            return loader(Rows(rng, STEPS))

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.history.append(np.ones(HALF_MIB, np.float32))
            return batch

    trainer(callbacks).fit(Lit(), datamodule=Data())


@scenario("matplotlib", "plt.close")
def unclosed_figures(callbacks, rng):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    plt.rcParams["figure.max_open_warning"] = 0
    fit(callbacks, rng, Lit(lambda *step: step[2] % 4 or plt.figure(dpi=130).canvas.draw()))


@scenario("Lit.outputs")
def validation_outputs(callbacks, rng):
    model = Lit(keep_output, stage="validate")
    fit_and_validate(callbacks, rng, model, int(rng.integers(10, 30)), 40, epochs=9)


@scenario("Lit.outputs", "a batch")
def outputs_while_testing(callbacks, rng):
    trainer(callbacks).test(Lit(keep_output, stage="test"), loader(Rows(rng, STEPS)), verbose=False)


@scenario("predict_loop.predictions", "return_predictions=False")
def prediction_outputs(callbacks, rng):
    model = Lit(lambda _, batch, __: output(batch), stage="predict")
    trainer(callbacks).predict(model, loader(Rows(rng, STEPS, ragged=True)))


@scenario("Lit.outputs")
def a_copy_each_epoch(callbacks, rng):
    model = Lit(lambda model, _, index: index or model.outputs.append(torch.ones(6 * MIB)))
    fit(callbacks, rng, model, int(rng.integers(50, 90)), epochs=9)


class Cached(Rows):
    def __init__(self, rng, batches, keys=None):
        super().__init__(rng, batches)
        self.keys, self.cache = keys or batches, {}

    def __getitem__(self, index):
        if index % self.keys not in self.cache:
            self.cache[index % self.keys] = np.ones(HALF_MIB, np.float32)
        return super().__getitem__(index)


@scenario("workers", "Cached.cache")
def cache_in_the_workers(callbacks, rng):
    trainer(callbacks).fit(Lit(), loader(Cached(rng, STEPS), workers=2))


@scenario("workers", "Memoized.decode")
def cached_method_in_persistent_workers(callbacks, rng):
    class Memoized(Rows):
        @functools.cache  # noqa: B019
        def decode(self, key):
            return np.ones(HALF_MIB, np.float32)

        def __getitem__(self, index):
            self.decode(time.monotonic_ns())
            return super().__getitem__(index)

    trainer(callbacks, 7).fit(Lit(), loader(Memoized(rng, 60), 2, persistent_workers=True))


@scenario("Captions.texts", "copy-on-write")
def copy_on_write_list(callbacks, rng):
    class Captions(Rows):
        def __getitem__(self, index):
            sum(len(self.texts[i]) for i in rng.integers(len(self.texts), size=rows))
            return super().__getitem__(index)

    rows = int(rng.integers(100, 600))
    dataset = Captions(rng, 300)
    dataset.texts = [f"{i:400}" for i in range(int(rng.integers(200_000, 300_000)))]
    trainer(callbacks).fit(Lit(), loader(dataset, workers=2))


@scenario("descriptors", "Lit.outputs", "clone()")
def descriptors_of_kept_batches(callbacks, rng):
    model = Lit(lambda model, batch, _: model.outputs.append(batch))
    trainer(callbacks).fit(model, loader(Rows(rng, STEPS), workers=1))


@scenario("No Python object explains it")
def native_allocations(callbacks, rng):
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    fit(callbacks, rng, Lit(lambda *_: ctypes.memset(malloc(MIB // 2), 1, MIB // 2)))


@scenario("garbage collection freed")
def reference_cycles(callbacks, rng):
    def make_cycle(_, batch, __):
        cycle = [output(batch)]
        cycle.append(cycle)

    gc.disable()
    fit(callbacks, rng, Lit(make_cycle))


def fit_part_of_a_huge_epoch(callbacks, rng, keep):
    def keep_and_stop(model, batch, index):
        keep(model, batch, index)
        model.trainer.should_stop = index == STEPS

    class Huge(Rows):
        def __len__(self):
            return 10**8

    trainer(callbacks).fit(Clearing(keep_and_stop), loader(Huge(rng, 2 * STEPS)))


@scenario("Clearing.outputs", "will not fit", "running result")
def cleared_outputs_that_will_not_fit(callbacks, rng):
    fit_part_of_a_huge_epoch(callbacks, rng, keep_output)


@scenario("Clearing.outputs", "will not fit", "detach()")
def cleared_graphs_that_will_not_fit(callbacks, rng):
    fit_part_of_a_huge_epoch(callbacks, rng, keep_loss)


@scenario("Lit.outputs", "slices", "clone()")
def slices_of_large_outputs(callbacks, rng):
    fit(callbacks, rng, Lit(lambda model, batch, _: model.outputs.append(output(batch)[:, 0])))


class Decoded(Rows):
    @functools.cache  # noqa: B019
    def __getitem__(self, index):
        return torch.ones(HALF_MIB // 8, 8)


@scenario("Decoded.__getitem__", "maxsize")
def cached_getitem(callbacks, rng):
    trainer(callbacks).fit(Lit(), loader(Decoded(rng, STEPS)))


@scenario("descriptors in each DataLoader worker", "Shards.files")
def files_open_in_the_workers(callbacks, rng):
    class Shards(Rows):
        def __getitem__(self, index):
            self.files[index] = open(__file__, "rb", buffering=0)  # noqa: SIM115
            return super().__getitem__(index)

    dataset = Shards(rng, STEPS)
    dataset.files = {}
    trainer(callbacks).fit(Lit(), loader(dataset, workers=2))


@scenario("child processes", "Lit.outputs")
def subprocesses_never_waited_for(callbacks, rng):
    model = Lit(lambda model, _, index: index % 10 or model.outputs.append(Popen(["true"])))
    fit(callbacks, rng, model)


@scenario("Lit.second", "itertools.cycle")
def second_loader_in_a_cycle(callbacks, rng):
    model = Lit(lambda model, *_: next(model.second))
    model.second = itertools.cycle(loader(Rows(rng, 10 * STEPS, rows=HALF_MIB // 8)))
    fit(callbacks, rng, model)


@scenario("Trainer's profiler")
def profiler_without_a_schedule(callbacks, rng):
    class Ends(pl.Callback):
        def on_train_end(self, trainer, module):
            trainer.profiler.describe = lambda: None  # Its summary would take minutes.

    model = Lit(lambda _, batch, __: [batch.sum() for _ in range(400)])
    profiler = PyTorchProfiler(schedule=lambda _: torch.profiler.ProfilerAction.RECORD)
    trainer([*callbacks, Ends()], profiler=profiler).fit(model, loader(Rows(rng, STEPS)))


@scenario("torch.compile has compiled")
def recompilations(callbacks, rng):
    """The backend's native allocation stands for the kernels that Inductor would load."""
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p

    def backend(graph, inputs):
        ctypes.memset(malloc(5 * MIB), 1, 5 * MIB)
        return graph

    torch._dynamo.config.cache_size_limit = STEPS
    compiled = torch.compile(lambda rows: rows + 1, backend=backend, dynamic=False)
    compiled(torch.ones(1))
    fit(callbacks, rng, Lit(lambda _, __, index: compiled(torch.ones(1 + index // 10))))


# Healthy runs


@scenario()
def persistent_workers_of_many_loaders(callbacks, rng):
    class Suites(Lit):
        def test_step(self, batch, batch_idx, dataloader_idx):
            pass

    loaders = [loader(Rows(rng, 24), workers=1, persistent_workers=True) for _ in range(18)]
    trainer(callbacks).test(Suites(), loaders, verbose=False)


@scenario()
def cached_getitem_of_a_subset_in_the_first_epoch(callbacks, rng):
    dataset = Subset(Decoded(rng, STEPS), range(STEPS))
    trainer(callbacks, 2, max_steps=550).fit(Lit(), loader(dataset))


@scenario()
def warm_up(callbacks, rng):
    half_life = rng.uniform(10, 60)

    def settle(model, _, index):
        model.outputs.append(torch.ones(int(MIB * 0.5 ** (index / half_life))))

    fit(callbacks, rng, Lit(settle), 500)


@scenario()
def ragged_batches(callbacks, rng):
    fit(callbacks, rng, Lit(net=Wide(8, 8)), 600, ragged=True)


@scenario()
def one_jump(callbacks, rng):
    at = rng.integers(20, 300)
    model = Lit(lambda model, _, index: index == at and model.outputs.append(torch.ones(50 * MIB)))
    fit(callbacks, rng, model, 600)


@scenario()
def bounded_deque(callbacks, rng):
    model = Lit(keep_output)
    model.outputs = deque(maxlen=int(rng.integers(400, 500)))
    fit(callbacks, rng, model, 600)


@scenario()
def bounded_list(callbacks, rng):
    bound = int(rng.integers(100, 300))

    def keep_latest(model, batch, _):
        model.outputs = [*model.outputs[-bound:], output(batch)]

    fit(callbacks, rng, Lit(keep_latest), 600, ragged=True)


@scenario()
def cache_that_levels_off(callbacks, rng):
    keys = rng.integers(100, 250)
    model = Lit(lambda _, batch, __: FEATURES.setdefault(rng.integers(keys), output(batch)))
    fit(callbacks, rng, model, 600)


@scenario()
def kernel_cache(callbacks, rng):
    """oneDNN keeps kernels for each shape that a convolution sees."""
    net = torch.nn.Sequential(torch.nn.Unflatten(1, (8, 1)), torch.nn.Conv1d(8, 8, 3, padding=1))
    fit(callbacks, rng, Lit(net=net), 500, ragged=True, rows=64)


@scenario()
def dataset_cached_in_the_first_epoch(callbacks, rng):
    trainer(callbacks, 2, max_steps=550).fit(Lit(), loader(Cached(rng, STEPS)))


@scenario()
def memory_mapped_dataset(callbacks, rng):
    with tempfile.TemporaryDirectory() as folder:
        data = np.memmap(os.path.join(folder, "data"), np.uint8, "w+", shape=(STEPS, MIB // 2))
        fit(callbacks, rng, Lit(lambda _, __, index: data[index, ::4096].sum()))


@scenario()
def workers_restarting_each_epoch(callbacks, rng):
    trainer(callbacks, 4).fit(Lit(), loader(Cached(rng, int(rng.integers(100, 140))), workers=2))


@scenario()
def worker_cache_that_levels_off(callbacks, rng):
    dataset = Cached(rng, STEPS, keys=2 * int(rng.integers(50, 120)))
    trainer(callbacks).fit(Lit(), loader(dataset, workers=2))


@scenario()
def outputs_cleared_each_short_epoch(callbacks, rng):
    fit(callbacks, rng, Clearing(keep_output), int(rng.integers(65, 160)), epochs=5, ragged=True)


@scenario()
def outputs_cleared_each_long_epoch(callbacks, rng):
    fit(callbacks, rng, Clearing(keep_output), int(rng.integers(330, 450)), epochs=2)


@scenario()
def validation_outputs_cleared(callbacks, rng):
    model = ClearingValidation(keep_output, stage="validate")
    fit_and_validate(callbacks, rng, model, 20, int(rng.integers(330, 450)), epochs=2)


@scenario()
def metric_reset_by_lightning(callbacks, rng):
    class Count(CatMetric):
        def compute(self):
            return torch.tensor(float(len(self.value)))

    def log_metric(model, batch, _):
        model.scores.update(output(batch))
        model.log("scores", model.scores, on_step=False, on_epoch=True)

    model = Lit(log_metric)
    model.scores = Count(nan_strategy=0.0)
    fit(callbacks, rng, model)
