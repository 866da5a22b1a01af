"""What offloading assumes of torch's private names."""

import pytest
import torch

from lightning_memguard._compat.dispatch import (
    OperatorMode,
    Schema,
    open_kernel,
    with_numbers_wrapped,
)

aten = torch.ops.aten


def test_schemas_tell_what_is_written_and_what_draws():
    assert Schema(aten.add_.Tensor).written == ("self",)
    assert Schema(aten.add_.Tensor).is_pointwise
    assert Schema(aten.mm.out).outputs == ("out",)
    assert Schema(aten.native_dropout.default).is_random
    assert "running_mean" in Schema(aten.cudnn_batch_norm.default).arguments
    assert Schema(torch.ops.higher_order.cond).namespace == "higher_order"
    assert Schema(aten.neg.default).call(torch.ones(())) == -1


def test_a_mode_leaves_the_threads_settings_as_they_were():
    before = str(torch._C._dispatch_tls_local_exclude_set())
    with OperatorMode(lambda operator, args, kwargs: operator(*args, **kwargs)):
        torch.ones(2).sin()
        assert str(torch._C._dispatch_tls_local_exclude_set()) == before


def test_schemas_tell_what_allocates():
    allocating = [aten.mm.default, aten.reshape.default, aten.split_copy.Tensor]
    others = [aten.view.default, aten.t_.default, aten.add_.Tensor, aten.sym_size.int]
    assert [Schema(one).allocates for one in allocating + others] == [True] * 3 + [False] * 4


@pytest.mark.parametrize("operator", [aten.neg.default, aten.flip.default, aten.nonzero.default])
def test_an_open_kernel_asks_the_dispatcher_for_its_result(operator):
    addresses = []

    def record(inner, args, kwargs):
        result = inner(*args, **kwargs)
        if inner.overloadpacket in (aten.empty, aten.empty_like, aten.empty_strided, aten.resize_):
            addresses.append(result.data_ptr())
        return result

    args = (torch.ones(3), [0]) if operator is aten.flip.default else (torch.ones(3),)
    with OperatorMode(record):
        result = open_kernel(operator, torch.device("cpu"), [])(*args)
    assert result.data_ptr() in addresses
    assert torch.equal(result, operator(*args))


def test_a_scalar_is_wrapped_again_for_an_operator_that_wants_a_tensor():
    args = with_numbers_wrapped(aten.remainder.Tensor, (torch.arange(4), 1.5))
    torch.testing.assert_close(aten.remainder.Tensor(*args), torch.arange(4) % 1.5)
