"""What offloading assumes of the layout of a storage."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lightning_memguard._compat.storages import (
    StorageHooks,
    address_of,
    has_plain_memory,
    installed,
    swap_memory,
    tensors_on,
)

pytestmark = pytest.mark.cpu_only


def test_a_storage_counts_its_views_also_those_that_only_autograd_holds():
    x = torch.ones(4)
    storage, view = x.untyped_storage(), x[1:]
    product = torch.ones(3, requires_grad=True) * view
    del view
    assert tensors_on(storage) == 2
    del product
    assert tensors_on(storage) == 1


def test_swapped_memory_shows_in_every_view_and_can_be_resized():
    x, buffer = torch.zeros(4, dtype=torch.uint8), bytearray(range(8))
    view, other = x[1:], torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    swap_memory(x.untyped_storage(), other)
    assert (view.tolist(), x.untyped_storage().nbytes(), other.tolist()) == ([1, 2, 3], 8, [0] * 4)
    assert address_of(x.untyped_storage()) == x.data_ptr()
    x.resize_(16)
    buffer[1] = 9
    assert (view.tolist(), x._version) == ([1, 2, 3], 1)


def test_only_an_allocators_own_block_is_plain():
    tensors = [torch.ones(4), torch.ones(4).share_memory_(), torch.ones(4)._lazy_clone()]
    assert [has_plain_memory(one.untyped_storage()) for one in tensors] == [True, False, False]


def test_the_hooks_see_resizing_and_exports_and_leave_no_trace():
    seen, x, before = [], torch.ones(2), dict(vars(torch.Tensor))
    hooks = StorageHooks(lambda _, size: seen.append(size), lambda one: seen.append(one is x))
    with installed(hooks), FlopCounterMode(display=False):
        x.untyped_storage().resize_(64)
        x.data_ptr()
        torch.from_dlpack(x)
    x.untyped_storage().resize_(8)
    assert seen == [64, True, True]
    assert vars(torch.Tensor) == before
