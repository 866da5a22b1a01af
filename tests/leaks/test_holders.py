import functools
import gc
import itertools
import sys
import types
import weakref
from collections import deque

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.checkpoint import checkpoint

from lightning_memguard import LeakDetector
from lightning_memguard.leaks import holders
from lightning_memguard.leaks.holders import grown, take_snapshot
from lightning_memguard.units import KIB
from lightning_memguard.user_text import plain, shareable


class Owner(torch.nn.Module):
    pass


class Slotted:
    __slots__ = ("items", "unset")


@pytest.fixture(autouse=True)
def _few_modules(monkeypatch):
    """The globals of pytest's process would only cost time here."""
    loaded = holders.objects.loaded_modules
    wanted = lambda: {name: found for name, found in loaded().items() if name.startswith("leaky")}  # noqa: E731
    monkeypatch.setattr(holders.objects, "loaded_modules", wanted)


def block():
    return torch.ones(64 * KIB, dtype=torch.uint8)


def gains(owners, grow, amount="host", least=32 * KIB):
    before = take_snapshot(owners)
    grow()
    found = grown(before, take_snapshot(owners, earlier=before), amount, least)
    return {plain(holders.path_name(holder.path)): holder.gain for holder in found}


def test_the_innermost_holders_are_named_with_their_gain():
    owner = Owner()
    owner.still = [block()]
    owner.head = Owner()
    owner.head.kept = {"train": [block()], "val": [block()]}
    owner.slotted = Slotted()
    owner.slotted.items = deque([block()])

    def grow():
        owner.head.kept["val"] += [block() for _ in range(10)]
        owner.slotted.items.extend(np.ones(64 * KIB, np.uint8) for _ in range(5))

    expected = {"Owner.head.kept['val']": 640 * KIB, "Owner.slotted.items": 320 * KIB}
    assert gains([owner], grow) == pytest.approx(expected, rel=0.05)


def test_the_keys_of_the_user_s_dicts_are_private():
    name = holders.path_name(("Owner", ".seen", "['someone@example.org']", ".rows"))
    assert shareable(name) == "Owner.seen[<hidden>].rows"


def test_holders_with_a_cure_of_their_own_are_recognised():
    class WithData(LightningModule):
        def __init__(self, rows):
            super().__init__()
            self.save_hyperparameters()

    owner = WithData(block())
    owner.pairs = zip(itertools.cycle(block() for _ in range(9)), range(9), strict=False)
    owner.profiler = SimpleProfiler()
    owner.profiler.recorded_durations["step"] += map(float, range(1000))
    assert sum(1 for _ in owner.pairs) == 9
    held = take_snapshot([owner]).held
    assert {"".join(path[1:]): each.kind for path, each in held.items()}.items() >= {
        (".pairs", "cycle"),
        (".profiler", "profiler"),
        ("._hparams_initial['rows']", "hyperparameters"),
    }


def memoize(method):
    results = {}
    return lambda self, key: results.setdefault(key, method(self, key))


@pytest.mark.parametrize("decorate", [functools.cache, memoize])
def test_a_cache_on_a_special_method_of_a_base_class_is_named(decorate):
    class Base:
        @decorate
        def __getitem__(self, index):
            return block()

    dataset = type("Derived", (Base,), {})()
    dataset[0]
    (name,) = gains([dataset], lambda: [dataset[index] for index in range(9)])
    assert name.startswith("Base.__getitem__")


@pytest.mark.parametrize(
    ("keep", "is_wasteful"),
    [
        (lambda: [block()[:8]], True),
        (lambda: [block()[:8].detach()], True),
        (lambda: [block()[:8].clone()], False),
        (lambda: [block().view(8, -1)], False),
        (lambda: block().view(64, -1).unbind(), False),
    ],
)
def test_slices_are_told_from_views_that_show_all_they_keep(keep, is_wasteful):
    owner = Owner()
    owner.kept = [tensor for _ in range(20) for tensor in keep()]
    amounts = take_snapshot([owner]).held["Owner", ".kept"].amounts
    assert (amounts["unviewed"] > amounts["host"] / 2) == is_wasteful


def test_class_attributes_closures_and_cached_functions_are_searched():
    closed = [block()]

    class Local(Owner):
        shared = [block()]  # noqa: RUF012

        def method(self):
            return closed

        @functools.lru_cache(maxsize=1000)  # noqa: B019
        def cached(self, key):
            return block()

    owner = Local()

    def grow():
        for key in range(5):
            closed.append(block())
            owner.shared.append(block())
            owner.cached(key)

    assert gains([owner], grow).keys() == {"Local.shared", "Local.method.closed", "Local.cached"}


@pytest.mark.parametrize("file", ["/home/me/leaky.py", "/venv/site-packages/leaky.py"])
def test_globals_of_the_user_and_of_libraries_are_searched(monkeypatch, file):
    module = types.ModuleType("leaky")
    module.__file__, module.CACHE = file, {key: block() for key in range(20)}
    monkeypatch.setitem(sys.modules, "leaky", module)
    found = gains([], lambda: module.CACHE.update({key: block() for key in range(20, 30)}))
    assert found == pytest.approx({"leaky.CACHE": 640 * KIB}, rel=0.05)


def test_views_count_their_storage_once():
    owner, tensor, array = Owner(), torch.ones(2**20), np.ones(2**20)
    owner.views = [tensor[:1], array[:1]]
    grow = lambda: owner.views.extend([tensor[1:], array[1:], tensor.numpy()] * 20)  # noqa: E731
    assert gains([owner], grow) == {}


def test_a_huge_list_is_weighed_from_a_sample():
    owner = Owner()
    owner.rows = [bytes(1000) + b"%d" % index for index in range(50_000)]
    held = take_snapshot([owner]).held["Owner", ".rows"]
    assert held.amounts["host"] == pytest.approx(50_000 * 1050, rel=0.05)


def test_a_long_graph_is_weighed_from_its_newest_nodes():
    owner, weight = Owner(), torch.ones(1, requires_grad=True)
    owner.total = sum((weight * 2).sum() for _ in range(3000))
    assert take_snapshot([owner]).held["Owner", ".total"].amounts["nodes"] == pytest.approx(
        9000, rel=0.05
    )


def test_no_code_of_the_user_runs():
    calls = []

    def spy(*args, **_):
        calls.append(args[1:])
        raise AttributeError

    class Meta(type):
        __getattribute__ = __eq__ = __hash__ = spy

    traps = dict.fromkeys(["__getattribute__", "__len__", "__iter__", "__eq__", "__bool__"], spy)
    traps |= dict.fromkeys(["__class__", "__dict__", "nbytes", "base", "grad_fn"], property(spy))
    traps |= dict.fromkeys(["items", "values", "__getitem__", "__sizeof__", "__reversed__"], spy)
    owner = Owner()
    owner.plain = Meta("Plain", (), traps)()
    owner.list = Meta("List", (list,), traps)([block()])
    owner.dict = Meta("Dict", (dict,), traps)(key=block())
    owner.array = np.ones(KIB).view(type("Array", (np.ndarray,), traps))
    spying = type("Spying", (torch.Tensor,), {"__torch_function__": classmethod(spy)})
    owner.tensor = torch.Tensor._make_subclass(spying, block())
    owner.proxy = weakref.proxy(owner.plain)
    leaf = torch.ones(KIB, requires_grad=True)
    owner.loss = checkpoint(lambda x: (calls.append(x), x.exp())[1], leaf, use_reentrant=False)
    calls.clear()

    held = take_snapshot([owner]).held

    assert calls == []
    assert {("Owner", f".{name}") for name in ("list", "dict", "array", "tensor")} <= held.keys()


def test_tensors_without_plain_storage_do_no_harm():
    owner = Owner()
    owner.odd = [torch.eye(3).to_sparse(), torch.empty(2**30, device="meta")]
    owner.lazy = torch.nn.LazyLinear(3)
    amounts = take_snapshot([owner]).held["Owner", ".odd"].amounts
    assert amounts["tensors"] == 2
    assert amounts["host"] < 4 * KIB


def test_a_snapshot_keeps_nothing_alive_and_leaves_the_graph_usable():
    owner, weight, saved = Owner(), torch.ones(8, requires_grad=True), torch.full((8,), 3.0)
    owner.kept = [block(), (weight * saved).sum()]
    references = [weakref.ref(each) for each in (owner, *owner.kept)]
    gc.disable()
    try:
        result = take_snapshot([owner])
        assert not gc.isenabled()
        owner.kept[1].backward()
        del owner
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
    assert result.held
    assert weight.grad.tolist() == [3.0] * 8


def test_this_packages_objects_are_never_named():
    owner, detector = Owner(), LeakDetector()
    owner.guard, detector.rows = detector, [block()]
    assert gains([owner, detector], lambda: detector.rows.extend([block(), block()])) == {}


def test_a_snapshot_that_runs_out_of_time_accuses_nobody(monkeypatch):
    owner = Owner()
    owner.still = [block()]
    with monkeypatch.context() as patch:
        patch.setattr(holders, "SNAPSHOT_SECONDS", -1)
        hurried = take_snapshot([owner])
    assert not hurried.complete
    assert grown(hurried, take_snapshot([owner]), "host", 1) == []


def test_open_files_count_as_descriptors(tmp_path):
    owner = Owner()
    owner.files = []
    grow = lambda: owner.files.extend((tmp_path / "log").open("w") for _ in range(8))  # noqa: E731
    assert gains([owner], grow, "descriptors", 1) == {"Owner.files": 8}
    for file in owner.files:
        file.close()
