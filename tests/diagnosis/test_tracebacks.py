"""Real tracebacks of a real Trainer change the advice, however they were printed."""

import io
import pickle
import textwrap
import traceback
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.demos.boring_classes import BoringModel
from rich.console import Console
from rich.traceback import Traceback

from lightning_memguard import MemGuard, explain
from tests.diagnosis.samples import SAMPLES
from tests.support.trainers import quiet_trainer

TEXT = SAMPLES["too large"].text.partition("Error: ")[2]
RETRY = "Trainer(callbacks=[MemGuard()])"


def fail(*_, **__):
    raise torch.OutOfMemoryError(TEXT)


class Failing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        fail()


class FailsToPickle:
    __reduce__ = fail


class FailsToUnpickle:
    def __reduce__(self):
        return fail, ()


class Model(BoringModel):
    """Runs out of memory at one place."""

    def __init__(self, place):
        super().__init__()
        self.place = place

    def reach(self, place):
        if place == self.place:
            fail()

    def forward(self, x):
        self.reach("forward")
        return super().forward(x)

    def training_step(self, batch, batch_idx):
        logits = self(batch)
        if self.place == "backward":
            logits.register_hook(fail)
        if self.place == "loss":
            F.cross_entropy(logits.as_subclass(Failing), torch.zeros(1, dtype=torch.long))
        if self.place == "collective":
            torch.distributed.all_gather([logits], logits.as_subclass(Failing))
        return logits.sum()

    def validation_step(self, batch, batch_idx):
        self.reach("validation")

    def on_validation_epoch_end(self):
        if self.place == "epoch end":
            self.place = "forward"
            self(None)

    def on_train_batch_end(self, *_):
        self.reach("hook")

    def transfer_batch_to_device(self, batch, *_):
        self.reach("transfer")
        return batch

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = FailsToPickle() if self.place == "save" else None

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(place, *callbacks):
    trainer = quiet_trainer(*callbacks, limit_train_batches=1, limit_val_batches=1)
    trainer.fit(Model(place))
    trainer.save_checkpoint("last.ckpt")


def make_state():
    with mock.patch("torch.zeros_like", fail):
        fit(None)


def update():
    with mock.patch("torch.Tensor.sqrt", fail):
        fit(None)


def shuffle():
    with mock.patch("torch.randperm", fail):
        next(iter(torch.utils.data.DataLoader([1], shuffle=True)))


def compute_metric():
    metric = torchmetrics.CatMetric()
    metric.update(1.0)
    with mock.patch("torch.cat", fail):
        metric.compute()


def clip():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    with mock.patch("torch.stack", fail):
        torch.nn.utils.clip_grad_norm_(weight, 1)


def load():
    torch.save(FailsToUnpickle(), "model.pt")
    torch.load("model.pt", weights_only=False, pickle_module=pickle)


def move_weights():
    with mock.patch("torch.Tensor.to", fail):
        Model(None).to("cpu")


def collate():
    next(iter(torch.utils.data.DataLoader([1], collate_fn=fail)))


def plain_loop_with_a_closure():
    model = Model("forward")
    torch.optim.LBFGS(model.parameters()).step(lambda: model(None))


def error_of(run):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        fit(run) if isinstance(run, str) else run()
    return caught.value


def as_python_prints(error):
    return "".join(traceback.format_exception(error))


def as_rich_prints(error):
    console = Console(file=io.StringIO(), width=80, force_terminal=True)
    # Rich highlights each frame's whole file, which takes seconds for torch's.
    with mock.patch("rich.traceback.Traceback._guess_lexer", return_value="text"):
        console.print(Traceback.from_exception(type(error), error, error.__traceback__))
    return console.file.getvalue()


def with_frames_as(layout, error):
    frames = traceback.extract_tb(error.__traceback__)
    return "".join(layout.format(f=frame) for frame in frames) + f"OutOfMemoryError: {error}"


def printed_forms(error):
    plain = as_python_prints(error)
    lines = plain.splitlines(keepends=True)
    other = 'File "torch/serialization.py", line 1, in save\n'
    return {
        "python": plain,
        "windows": plain.replace("/", "\\").replace("\n", "\r\n"),
        "wrapped": "\n".join(part for line in lines for part in textwrap.wrap(line, 50)),
        "two ranks": "".join(f"[rank0]: {line}[rank1]: {other}" for line in lines),
        "no heading": "".join(lines[1:]),
        "logged first": f"ERROR {error}\n{plain}",
        "ipython": with_frames_as("File {f.filename}:{f.lineno}, in A.{f.name}(self)\n", error),
        "old ipython": with_frames_as("{f.filename} in {f.name}(self)\n--> 1 {f.line}\n", error),
        "pytest": with_frames_as("{f.filename}:{f.lineno}: in {f.name}\n    {f.line}\n", error),
    }


@pytest.mark.parametrize(
    ("run", "first", "can_retry"),
    [
        ("forward", RETRY, True),
        ("backward", RETRY, True),
        ("validation", RETRY, True),
        (plain_loop_with_a_closure, "Use a smaller batch", False),
        ("loss", "Compute the loss in chunks", True),
        (make_state, "Use an optimizer with less state", False),
        (update, "torch.optim.AdamW(..., fused=True)", False),
        ("save", "ModelCheckpoint(save_weights_only=True)", False),
        (load, 'torch.load(path, map_location="cpu")', False),
        (move_weights, "model.to(torch.bfloat16)", False),
        ("collective", "Gather less", False),
        ("epoch end", "If the hook joins", False),
        ("hook", "with torch.no_grad():", False),
        ("transfer", "Override transfer_batch_to_device", False),
        (collate, "Keep the dataset's tensors on the host", False),
        (shuffle, "RandomSampler(", False),
        (compute_metric, "Use a metric that keeps counts", False),
        (clip, "clip_grad_norm_(", False),
        (fail, "Look at what fail allocates", False),
    ],
)
def test_the_place_decides_the_first_advice(run, first, can_retry):
    error = error_of(run)
    diagnosis = explain(error)
    assert diagnosis.advice[0].startswith(first)
    assert ("MemGuard" in str(diagnosis)) == can_retry
    assert explain(str(diagnosis)) is None
    for name, text in printed_forms(error).items():
        assert explain(text) == diagnosis, name


@pytest.mark.parametrize("run", ["forward", update])
def test_richs_boxes_give_the_same(run):
    error = error_of(run)
    assert explain(as_rich_prints(error)) == explain(error)


def test_the_traceback_of_an_earlier_error_is_not_taken_for_this_ones():
    earlier = as_python_prints(error_of(load)).rpartition("torch.OutOfMemoryError")[0]
    earlier += "KeyError: 1\n"
    assert explain(f"{earlier}RuntimeError: {TEXT}") == explain(TEXT)
    assert explain(f"{earlier}{TEXT}") == explain(TEXT)
    later = as_python_prints(error_of("forward"))
    assert explain(earlier + later) == explain(later)


def test_a_workers_death_says_nothing_of_where_the_main_process_was():
    stack = as_python_prints(error_of(update)).rpartition("torch.OutOfMemoryError")[0]
    killed = SAMPLES["worker killed"].text
    assert explain(stack + killed) == explain(killed)


def test_the_hosts_memory_has_its_own_remedy():
    stack = as_python_prints(error_of(load)).rpartition("torch.OutOfMemoryError")[0]
    assert "mmap=True" in explain(stack + SAMPLES["CPU"].text).advice[0]


def test_memguards_own_log_does_not_recommend_memguard(capsys):
    error = error_of(lambda: fit("forward", MemGuard()))
    printed = capsys.readouterr().err
    killed = "[memguard, rank 1] step 9: host memory is short.\nKilled"
    for log in (error, as_python_prints(error), f"{TEXT}\n{printed}", killed):
        advice = explain(log).advice
        assert "MemGuard(" not in "".join(advice)
