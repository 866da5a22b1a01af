import copy
import dataclasses
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from traceback import FrameSummary
from types import SimpleNamespace
from unittest import mock

import lightning.pytorch as pl
import psutil
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_memguard import MemGuard, StallWatchdog
from lightning_memguard._compat import frames
from lightning_memguard.callbacks.base import GuardCallback
from lightning_memguard.probes import worker_stacks
from lightning_memguard.probes.process import SharedMemory
from lightning_memguard.probes.worker_stacks import WorkerStack, WorkerStacks
from lightning_memguard.stalls import analysis
from lightning_memguard.stalls import watch as stall_watch
from tests.host.data import Hang, Rows, Stream, reseed
from tests.host.tools import Model, OnStall, OtherModel, Validated, examine_only_while, kinds
from tests.support.isolation import Isolated
from tests.support.ranks import run_ranks
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks and signals workers")


def stack_of(thread):
    return traceback.extract_stack(sys._current_frames()[thread.ident])


@pytest.fixture
def hang(tmp_path, monkeypatch):
    hang = Hang(tmp_path)
    examine_only_while(monkeypatch, hang.is_on)
    return hang


def stall_of(hang, model, *loaders, call="fit", delay_s=0.0, **options):
    """Where a run's one stall was, and the functions that its processes were in."""
    watchdog = StallWatchdog(timeout=0.1)
    trainer = quiet_trainer(watchdog, OnStall(lambda _: hang.released.touch(), delay_s), **options)
    with mock.patch.object(stall_watch, "describe_stall", wraps=analysis.describe_stall) as spy:
        getattr(trainer, call)(model, *loaders)
    assert kinds(watchdog) == ["stall"]
    own, stack, workers, _ = spy.call_args.args
    main, *others = (
        {frame.name for frame in each} for each in (stack, *(w.frames for w in workers))
    )
    causes = list(analysis._loader_causes(stack, workers))
    return SimpleNamespace(place=own.place, wait=own.wait, main=main, workers=others, causes=causes)


def test_the_wording_of_a_stall():
    def frame(file, name):
        return FrameSummary(file, 1, name, line="pass")

    loop = frame("/torch/utils/data/_utils/worker.py", "_worker_loop")
    idle = WorkerStack(7, "sleeping", (loop, frame("/multiprocessing/queues.py", "get")))
    busy = WorkerStack(9, "running", (frame("parent.py", "fork"), loop, frame("data.py", "load")))
    stack = [frame("cli.py", "run"), frame("train.py", "main")]
    stack += [frame("/lightning/pytorch/trainer/trainer.py", name) for name in ("fit", "a", "b")]
    own = analysis.RankStatus("after training batch 1", "data")
    workers = [idle, dataclasses.replace(idle, pid=8), busy]
    text = analysis.describe_stall(own, stack, workers, {0: own, 1: analysis.RankStatus()})
    assert [line.strip() for line in text.splitlines() if line.strip() != "pass"] == [
        "after training batch 1. The run waits on data.",
        "Rank 0: after training batch 1, waits on data.",
        "Rank 1: still moves, or has left the run.",
        "Main thread (most recent call last):",
        'File "train.py", line 1, in main',
        "[2 frames of Lightning]",
        'File "/lightning/pytorch/trainer/trainer.py", line 1, in b',
        "Worker pid 9: running (most recent call last):",
        'File "/torch/utils/data/_utils/worker.py", line 1, in _worker_loop',
        'File "data.py", line 1, in load',
        "Worker pid 7, 8: idle.",
    ]


@pytest.mark.parametrize(
    ("context", "call", "stage"),
    [
        ("fork", "fit", "training"),
        ("spawn", "fit", "training"),
        ("forkserver", "fit", "training"),
        ("fork", "validate", "validation"),
        ("forkserver", "test", "test"),
        ("fork", "predict", "prediction"),
    ],
)
def test_a_worker_that_hangs_in_the_first_batch_is_named_and_survives(context, call, stage, hang):
    rows = Rows(at=0, call=hang.users_own_function)
    loader = DataLoader(rows, num_workers=1, multiprocessing_context=context)
    model = Model() if call == "fit" else Validated()
    stall = stall_of(hang, model, loader, call=call)
    assert stall.place.removesuffix(" of epoch 0") == f"before the first {stage} batch"
    assert (stall.wait, stall.causes) == ("data", [])
    assert "_try_get_data" in stall.main
    assert any("users_own_function" in worker for worker in stall.workers)
    assert len(model.seen) == 8


def test_a_wrapped_loader_in_the_validation_of_a_fit(hang):
    class Wrapper:
        def __iter__(self):
            yield from DataLoader(Rows(at=3, call=hang.users_own_function), num_workers=2)

    stall = stall_of(hang, Validated(), DataLoader(Rows(2)), Wrapper())
    assert stall.wait == "data"
    assert sum("users_own_function" in worker for worker in stall.workers) == 1


def test_a_dataset_that_hangs_without_workers(hang):
    stall = stall_of(hang, Model(), DataLoader(Rows(at=2, call=hang.users_own_function)))
    assert (stall.place, stall.wait) == ("after training batch 1 of epoch 0", "data")
    assert "users_own_function" in stall.main


def test_a_step_that_hangs_gives_one_event(hang):
    model = OtherModel(lambda model: len(model.seen) == 3 and hang.users_own_function())
    stall = stall_of(hang, model, DataLoader(Rows()), delay_s=0.5, namespace=pytorch_lightning)
    assert (stall.place, stall.wait) == ("in training batch 2 of epoch 0", "step")
    assert "users_own_function" in stall.main


def test_an_explicit_timeout_also_covers_a_checkpoint(hang):
    model = Model()
    model.on_save_checkpoint = lambda _: hang.users_own_function()
    stall = stall_of(hang, model, DataLoader(Rows()), enable_checkpointing=True)
    assert stall.wait == "hook"


@pytest.mark.parametrize(
    ("used", "words"), [(0, "failed to send its batch"), (64, "shared memory is full")]
)
def test_a_batch_that_a_worker_drops(used, words, monkeypatch):
    class Unsendable:
        def __reduce__(self):
            raise RuntimeError("unable to allocate shared memory(shm)")

    def rescue(event):
        messages.append(event.message)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)

    def is_dropped():
        receiving = frames.RECEIVING.is_in(stack_of(threading.main_thread()))
        workers = watchdog._watch._stacks.collect() if receiving else []
        idle = list(map(analysis._is_idle, workers))
        return not messages and idle and all(idle)

    def interrupt(*_):
        raise TimeoutError

    monkeypatch.setattr(analysis, "shared_memory", lambda: SharedMemory(used, 64))
    examine_only_while(monkeypatch, is_dropped)
    loader = DataLoader(Rows(1), num_workers=1, collate_fn=lambda _: Unsendable())
    watchdog, messages = StallWatchdog(timeout=0.3), []
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(TimeoutError):
            quiet_trainer(watchdog, OnStall(rescue)).fit(Model(), loader)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert words in messages[0]


@pytest.mark.parametrize(
    ("line", "forked", "loaded", "words"),
    [
        ("image = cv2.resize(image, size)", True, True, "Likely cause: OpenCV"),
        ("image = resize(image, size)", True, True, "Possible cause: OpenCV"),
        ("image = cv2.resize(image, size)", False, True, None),
        ("image = resize(image, size)", True, False, None),
    ],
)
def test_opencv_is_named_only_after_a_fork(line, forked, loaded, words, monkeypatch):
    worker = WorkerStack(7, "sleeping", (FrameSummary("data.py", 1, "load", line=line),), forked)
    monkeypatch.setattr(analysis, "sys", SimpleNamespace(modules={"cv2"} if loaded else ()))
    message = analysis.describe_stall(analysis.RankStatus("here", "data"), [], [worker], {})
    assert words in message if words else "cause" not in message


def deadlock_in_openmp(folder):
    hang = Hang(folder)

    def parallel_sum():
        Path(folder, "pid").write_text(str(os.getpid()))
        torch.set_num_threads(2)
        hang.begun.touch()
        torch.ones(2**22).sum()

    class Recorder(GuardCallback):
        def _on_event(self, trainer, event):
            Path(folder, "message").write_text(event.message)

    def is_blocked():
        library = hang.is_on() and worker_stacks._blocking_library(Path(folder, "pid").read_text())
        return "omp" in (library or "")

    tempfile.tempdir = str(folder)
    examine_only_while(pytest.MonkeyPatch(), is_blocked)
    torch.set_num_threads(2)
    torch.ones(2**22).sum()
    loader = DataLoader(
        Rows(at=0, call=parallel_sum), num_workers=1, multiprocessing_context="fork"
    )
    quiet_trainer(StallWatchdog(timeout=0.3, abort=True), Recorder()).fit(Model(), loader)


@pytest.mark.skipif(not Path("/proc/self/syscall").exists(), reason="needs /proc/PID/syscall")
def test_a_real_openmp_deadlock_is_named_and_aborted(tmp_path):
    if "libgomp" not in Path("/proc/self/maps").read_text():
        pytest.skip("only GNU's OpenMP deadlocks after a fork")
    run = Isolated(deadlock_in_openmp, tmp_path)
    try:
        run.process.join(100)
        assert run.process.exitcode == 124
        worker = int((tmp_path / "pid").read_text())
        deadline = time.monotonic() + 60
        while is_running(worker) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert not is_running(worker)
    finally:
        run.kill()
    message = (tmp_path / "message").read_text()
    assert "Likely cause: OpenMP after fork" in message
    assert "in parallel_sum" in message
    assert list(tmp_path.glob("memguard-*")) == []


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_worker_that_has_not_registered_is_not_signalled(monkeypatch):
    batches = iter(DataLoader(Rows(), num_workers=1))
    stacks, signalled = WorkerStacks(), []
    with monkeypatch.context() as patch:
        patch.setattr(os, "kill", lambda pid, number: signalled.append(number))
        answers = stacks.collect()
    stacks.close()
    assert answers
    assert not any(signalled)
    assert not any(answer.frames for answer in answers)
    assert len(list(batches)) == 8


def test_files_of_workers_that_ended_are_pruned():
    stacks = WorkerStacks()
    list(DataLoader(Rows(1), num_workers=1))
    assert len(list(stacks._folder.iterdir())) == 1
    stacks.prune()
    assert list(stacks._folder.iterdir()) == []
    stacks.close()


@pytest.mark.parametrize(
    ("context", "workers", "init"),
    [
        ("fork", False, None),
        ("fork", True, None),
        ("fork", True, reseed),
        ("forkserver", True, None),
    ],
)
def test_worker_seeding_is_untouched(context, workers, init, monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")

    def draws(*callbacks):
        pl.seed_everything(3, workers=workers, verbose=False)
        train, val, test, predict = (
            DataLoader(Rows(2), num_workers=1, worker_init_fn=init, multiprocessing_context=context)
            for _ in range(4)
        )
        model, trainer = Validated(), quiet_trainer(*callbacks)
        trainer.fit(model, train, val)
        trainer.test(model, test, verbose=False)
        trainer.predict(model, predict)
        return model.seen, torch.rand(()).item(), type(train.worker_init_fn)

    assert draws(StallWatchdog()) == draws()


@pytest.mark.parametrize("ending", ["success", "error", "error in on_exception"])
def test_nothing_is_left_behind(ending, tmp_path, monkeypatch):
    class Failing(pl.Callback):
        def on_exception(self, *_):
            if ending == "error in on_exception":
                raise ZeroDivisionError

    def each(_):
        assert copy.deepcopy(pickle.loads(pickle.dumps(watchdog))).events == []
        assert handlers() == before[0]
        threads.extend(thread for thread in threading.enumerate() if "memguard" in thread.name)
        if ending != "success":
            raise ZeroDivisionError

    def handlers():
        return [signal.getsignal(n) for n in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG)]

    def state():
        return handlers(), set(multiprocessing.current_process()._config)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    examine_only_while(monkeypatch, lambda: False)
    watchdog, before, threads = StallWatchdog(timeout=1), state(), []
    trainer = quiet_trainer(Failing(), watchdog)
    if ending == "success":
        trainer.fit(Model(each), DataLoader(Rows(1)))
    else:
        with pytest.raises(ZeroDivisionError):
            trainer.fit(Model(each), DataLoader(Rows(1)))
    if ending == "error in on_exception":
        threads[-1].join(60)
    assert not threads[-1].is_alive()
    assert state() == before
    assert list(tmp_path.glob("memguard-*")) == []


def test_the_default_is_patient_with_what_is_slow_by_nature(tmp_path):
    """Reads the patience that applies at real points of a run, rather than waiting it out."""
    watchdog, patience = StallWatchdog(), {}

    def note(name):
        patience[name] = watchdog._watch._status(traceback.extract_stack()).patience_s / 60

    def backend(graph, inputs):
        note("compile")
        return graph

    def each(model):
        note(f"{model.trainer.state.stage.value} {len(model.seen)}")
        if len(model.seen) == 2:
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))

    model = Validated(each)
    model.on_save_checkpoint = lambda _: note("checkpoint")
    model.on_validation_epoch_end = lambda: note("metrics")
    loader = DataLoader(Rows(2, at=1, call=lambda: note("fetch")))
    quiet_trainer(watchdog, enable_checkpointing=True).fit(model, loader, loader)
    assert patience == {
        **{"train 2": 5, "validate 4": 5, "fetch": 5},
        **{"train 1": 20, "validate 3": 20, "metrics": 20},
        **{"compile": 60, "checkpoint": 60},
    }


def test_the_default_is_at_least_three_times_the_longest_pause():
    def each(_):
        watchdog._watch._longest_pause_s = 500
        seen.append(watchdog._watch._status([]).patience_s)

    watchdog, seen = StallWatchdog(), []
    quiet_trainer(watchdog).fit(Model(each), DataLoader(Rows(2)))
    assert seen == [1500, 1500]


def test_places_are_told_through_the_sanity_check_validation_and_a_resume(tmp_path):
    def places(**fit):
        watchdog, seen = StallWatchdog(), []

        def note(*_):
            seen.append(watchdog._watch._status([]).place.removesuffix(" of epoch 0"))

        def save(trainer, *_):
            if trainer.global_step == 3 and not fit:
                trainer.save_checkpoint(tmp_path / "middle.ckpt")

        loader, model = DataLoader(Rows(4)), Validated(note)
        model.train_dataloader = lambda: note() or loader
        model.val_dataloader = lambda: DataLoader(Rows(1))
        model.on_validation_model_eval = note
        saver = pl.callbacks.LambdaCallback(on_train_batch_end=save)
        quiet_trainer(watchdog, saver, val_check_interval=2, num_sanity_val_steps=1).fit(
            model, **fit
        )
        return seen

    between, validation = "between the loops", "in validation batch 0"
    assert places() == [
        *[between, "in sanity-check batch 0", between],
        *["in training batch 0", "in training batch 1", between, validation],
        *["in training batch 2", "in training batch 3", between, validation],
    ]
    resumed = places(ckpt_path=tmp_path / "middle.ckpt")
    assert [resumed[0], *resumed[-3:]] == [between, "in training batch 3", between, validation]


def test_every_batch_is_progress_after_a_tuner_has_wound_the_counts_back():
    class EachEpoch(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, pl_module):
            self.lr_find(trainer, pl_module)
            marks.clear()

    watchdog, marks = StallWatchdog(), []
    model = Model(
        lambda _: marks.append((watchdog._watch._position(), watchdog._watch._status([])))
    )
    finder = EachEpoch(num_training_steps=5, update_attr=False)
    quiet_trainer(watchdog, finder).fit(model, DataLoader(Rows()))
    assert len({str(position) for position, _ in marks}) == len(marks) >= 2
    assert {status.wait for _, status in marks} == {"step"}


TUNERS = {
    "lr_find": lambda trainer, model: Tuner(trainer).lr_find(model, num_training=5),
    **{
        f"scale_batch_size in {method}": lambda trainer, model, method=method: Tuner(
            trainer
        ).scale_batch_size(model, method=method, init_val=1, max_trials=1)
        for method in ("fit", "validate", "test", "predict")
    },
}


class Tunable(Validated):
    lr, batch_size = 0.1, 1

    def train_dataloader(self):
        return DataLoader(Rows(), batch_size=self.batch_size)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


@pytest.mark.parametrize("tuner", TUNERS)
def test_every_batch_of_a_tuner_is_progress(tuner):
    """A tuner takes the callbacks off the Trainer while it runs its loops."""
    watchdog, positions = StallWatchdog(), []
    model = Tunable(lambda _: positions.append(watchdog._watch._position()))
    TUNERS[tuner](quiet_trainer(watchdog), model)
    assert len(positions) >= 3
    assert all(before != after for before, after in itertools.pairwise(positions))
    assert watchdog._watch is None


def test_a_stall_in_a_tuner_s_run_is_among_the_bundle_s_events(hang):
    def on_event(event):
        hang.released.touch()

    guard = MemGuard(stall=StallWatchdog(timeout=0.1), on_event=on_event, summary=False)
    model = Tunable(lambda model: len(model.seen) == 2 and hang.users_own_function())
    TUNERS["lr_find"](quiet_trainer(guard), model)
    assert kinds(guard) == ["stall"]
    assert "in a Tuner's run. The run waits on its own step" in guard.events[0].message


def test_the_default_reports_in_the_end(hang, monkeypatch):
    monkeypatch.setattr(stall_watch, "USUAL_PATIENCE_S", 0.1)
    watchdog = StallWatchdog()
    model = Model(lambda model: len(model.seen) == 2 and hang.users_own_function())
    quiet_trainer(watchdog, OnStall(lambda _: hang.released.touch())).fit(model, DataLoader(Rows()))
    assert kinds(watchdog) == ["stall"]


@pytest.mark.parametrize(("timeout", "reports"), [(None, [False, True]), (600, [True, True])])
def test_only_the_default_waits_for_a_rank_that_compiles(timeout, reports, monkeypatch):
    compiling = {1: analysis.RankStatus("in training batch 0", "step", patience_s=3600)}
    monkeypatch.setattr(stall_watch.StallWatch, "_read_statuses", lambda _: dict(compiling))
    watchdog, seen = StallWatchdog(timeout=timeout), []

    def each(_):
        watch = watchdog._watch
        seen.extend(watch._examine(watch._position(), idle_s) for idle_s in (3000, 3600))

    quiet_trainer(watchdog).fit(Model(each), DataLoader(Rows(1)))
    assert seen == reports


@pytest.mark.parametrize(
    ("ended", "words"),
    [([(0, 4), (6, 4)], "rank 1 had 3 batches and rank 0 4."), ([(0, 3), (6, 5)], "Look for")],
)
def test_counts_are_compared_within_an_epoch(ended, words):
    ranks = {
        0: analysis.RankStatus("here", "ranks", ended=ended, running=(7, 2)),
        1: analysis.RankStatus(ended=[(0, 3), (9, 3)]),
    }
    assert words in analysis.describe_stall(ranks[0], [], [], ranks)


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": "5"}, {"abort": "yes"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match="must be"):
        StallWatchdog(**options)


def stall_on_two_ranks(folder, uneven):
    """Rank 1 hangs in its step, or has fewer batches. Returns without waiting for the fit."""
    rank, hang = int(os.environ["RANK"]), Hang(folder)
    watchdog, tempfile.tempdir = StallWatchdog(timeout=0.3), str(folder)

    def is_stuck():
        if rank == 1:
            return hang.is_on()
        stack = stack_of(fit)
        waits = analysis.what_waits(stack, in_batch=True, distributed=True) in ("ranks", "backward")
        return waits and len(model.seen) >= 2 and Path(folder, "reported-1").exists()

    model = Model()
    if rank == 1 and uneven:
        model.on_train_end = hang.users_own_function
    elif rank == 1:
        model.each = lambda model: len(model.seen) == 3 and hang.users_own_function()
    examine_only_while(pytest.MonkeyPatch(), is_stuck)
    listener = OnStall(lambda _: Path(folder, f"reported-{rank}").touch())
    trainer = quiet_trainer(watchdog, listener, strategy="ddp", devices=2)
    loader = DataLoader(Stream(2 if uneven and rank == 1 else 4))
    fit = threading.Thread(target=trainer.fit, args=(model, loader), daemon=True)
    fit.start()
    while fit.is_alive() and len(list(folder.glob("reported-*"))) < 2:
        time.sleep(0.02)
    return watchdog.events[0].message


def test_a_rank_that_waits_points_to_the_one_that_hangs(tmp_path):
    waiting, hanging = run_ranks(stall_on_two_ranks, tmp_path, uneven=False)
    assert "The run waits on other ranks" in waiting
    assert "Rank 1: in training batch 2 of epoch 0, waits on its own step" in waiting
    assert "uneven batch counts" not in waiting
    assert "The run waits on its own step" in hanging
    assert "in users_own_function" in hanging


def test_uneven_batch_counts_are_named(tmp_path):
    waiting, _ = run_ranks(stall_on_two_ranks, tmp_path, uneven=True)
    assert "The run waits on other ranks" in waiting
    assert "In epoch 0, rank 1 had 2 batches and rank 0 at least 3." in waiting
