import functools

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_memguard.leaks.code_reading import (
    SOME_METRIC,
    dataset_caches,
    dataset_classes,
    emptied_names,
    largest_collection,
)

SEEN = []


def test_what_the_hooks_empty():
    class Module:
        def training_step(self):
            self.total += 1
            self.flushed.clear()

        def on_train_epoch_end(self):
            self.log(self.only_read.compute())
            self.cleared.clear()
            self._helper()

        def on_validation_epoch_start(self):
            self.assigned = []
            for metric in self.metrics:
                metric.reset()

        def on_fit_end(self):
            self.too_late.clear()

        def _helper(self):
            SEEN.clear()

    expected = {"cleared", "assigned", "SEEN", SOME_METRIC}
    assert set(emptied_names([Module()], each_epoch=True)) == expected
    assert set(emptied_names([Module()], each_epoch=False)) == {"flushed"}


class Rows(Dataset):
    def __init__(self):
        self.files, self.cache = ["a", "b"], {0: None}

    def __len__(self):
        return 2


class Storing(Rows):
    def __getitem__(self, index):
        self.cache[self.files[index] + "x"] = self.files[index]


class Aliasing(Rows):
    def __getitem__(self, index):
        cache = self.cache
        cache[index] = self.files[index]


class Innocent(Rows):
    def __getitem__(self, index):
        sample = {}
        sample["file"] = self.files[index]
        return sample


class Memoized(Rows):
    @functools.cache  # noqa: B019
    def __getitem__(self, index):
        return index


class Extending(Memoized):
    def __getitem__(self, index):
        return super().__getitem__(index)


def memoize(method):
    results = {}
    return functools.wraps(method)(lambda self, key: results.setdefault(key, method(self, key)))


class Decorated(Rows):
    @memoize
    def __getitem__(self, index):
        return index


class Transforming(Rows):
    def __getitem__(self, index):
        return self.transform(index)


class Remember:
    def __call__(self, sample):
        SEEN.append(sample)


def with_attributes(dataset, **attributes):
    vars(dataset).update(attributes)
    return dataset


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (Storing(), ["Storing.cache"]),
        (Subset(ConcatDataset([Innocent(), Storing()]), [0]), ["Storing.cache"]),
        (with_attributes(Aliasing(), cache={}), ["Aliasing.cache"]),
        (Memoized(), ["Memoized.__getitem__"]),
        (with_attributes(Transforming(), transform=Remember()), [f"{__name__}.SEEN"]),
        (Extending(), ["Extending.__getitem__"]),
        (Decorated(), ["Decorated.__getitem__"]),
        (Innocent(), []),
    ],
)
def test_the_caches_of_a_dataset(dataset, expected):
    assert dataset_caches(dataset) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([("path", 1)] * 30_000, (60_000, "Innocent.files")),
        (np.full(30_000, "path", object), (30_000, "Innocent.files")),
        (np.full(30_000, "path"), None),
        (["path"] * 100, None),
    ],
)
def test_only_many_python_objects_are_blamed_for_copying(files, expected):
    assert largest_collection(Subset(with_attributes(Innocent(), files=files), [0])) == expected


def test_wrapped_datasets_and_their_bases_are_datasets_and_transforms_are_not():
    dataset = Subset(with_attributes(Extending(), transform=Remember()), [0])
    assert dataset_classes(dataset) == {"Subset", "Extending", "Memoized", "Rows"}
