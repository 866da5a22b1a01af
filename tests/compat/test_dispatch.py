"""What offloading assumes of torch's private names."""

import pytest
import torch

from lightning_memguard._compat.dispatch import OperatorMode, kernel_of, schema_of
from lightning_memguard._compat.saved_tensors import (
    Hooks,
    compiled_region_that_saves,
    installed,
    is_parameter_view,
    storage_key,
    tensors_on,
)

aten = torch.ops.aten


def test_a_storage_counts_its_views_also_those_that_only_autograd_holds():
    x = torch.ones(4)
    storage, view = x.untyped_storage(), x[1:]
    assert storage_key(view.untyped_storage()) == storage_key(storage)
    product = torch.ones(3, requires_grad=True) * view
    del view
    assert tensors_on(storage) == 2
    del product
    assert tensors_on(storage) == 1


def test_assigning_data_frees_the_storage_and_keeps_the_version():
    x = torch.ones(4)
    alias = x.detach()
    alias.data = torch.empty(0)
    x.add_(1)
    assert (tensors_on(x.untyped_storage()), alias._version) == (1, 1)


def test_a_transposed_weight_is_known_for_a_parameter():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    assert is_parameter_view(weight.T)
    assert not is_parameter_view((weight * 2).T)


def test_schemas_tell_what_is_written_and_what_draws():
    assert schema_of(aten.add_.Tensor).written == ("self",)
    assert schema_of(aten.add_.Tensor).is_pointwise
    assert schema_of(aten.mm.out).outputs == ("out",)
    assert schema_of(aten.native_dropout.default).is_random
    assert "running_mean" in schema_of(aten.cudnn_batch_norm.default).arguments
    assert schema_of(torch.ops.higher_order.cond).namespace == "higher_order"
    assert kernel_of(aten.neg.default)(torch.ones(())) == -1


def test_a_mode_leaves_the_threads_settings_as_they_were():
    before = str(torch._C._dispatch_tls_local_exclude_set())
    with OperatorMode(lambda operator, args, kwargs: operator(*args, **kwargs)):
        torch.ones(2).sin()
        assert str(torch._C._dispatch_tls_local_exclude_set()) == before


def test_resizing_a_storage_reaches_the_hook():
    sizes, storage = [], torch.ones(2).untyped_storage()
    with installed(Hooks(id, id, lambda resize: sizes.append(resize().nbytes()))):
        storage.resize_(64)
    storage.resize_(0)
    assert sizes == [64]


@pytest.mark.slow
def test_a_compiled_region_is_told_from_an_operator_and_from_the_next_region():
    regions = []

    def pack(tensor):
        regions.append(compiled_region_that_saves())
        return tensor.detach()

    block = torch.compile(torch.sin, backend="aot_eager")
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        block(block(torch.ones(2, requires_grad=True).sin()))
    assert regions[0] is None
    assert len(set(regions)) == 3
