"""An operator has its effect exactly once, however it fails."""

import pytest
import torch

from lightning_memguard.offloading.in_kernel import _conv_backward
from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.offloading.operators import Call, rule_for
from tests.offloading import models
from tests.offloading.meters import FailsAfter
from tests.support.memory_limit import MemoryLimit

pytestmark = pytest.mark.cpu_only
aten = torch.ops.aten


@pytest.mark.parametrize("times", [1, 99])
@pytest.mark.parametrize(
    ("make", "name"), [(models.batch_norm, "native_batch_norm"), (models.dropout, "bernoulli_")]
)
def test_a_retry_repeats_no_draw_and_no_statistic(make, name, times):
    actual = models.run(make, fails := FailsAfter(name, times), Offloader().watch(), rows=8)
    assert torch.equal(actual, models.run(make, rows=8))
    assert fails.calls > 1


def test_a_generator_of_the_users_is_restored():
    with FailsAfter("randn"), Offloader().watch():
        drawn = torch.randn(4, generator=torch.Generator().manual_seed(1))
    assert torch.equal(drawn, torch.randn(4, generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("add_", lambda x: x.add_(1)),
        ("add", lambda x: torch.add(x, 1, out=x)),
        ("index_add_", lambda x: x.index_add_(0, torch.arange(4), torch.ones(4))),
        ("rrelu_with_noise_", lambda x: torch.rrelu_(x.fill_(-1), -1, -1, training=True)),
        ("_foreach_add_", lambda x: torch._foreach_add_([x], 1)),
    ],
)
def test_an_edit_that_may_have_begun_is_not_made_twice(name, edit):
    x = torch.zeros(4)
    with pytest.raises(torch.OutOfMemoryError), FailsAfter(name), Offloader().watch():
        edit(x)
    assert x.tolist() == [1] * 4


def test_an_operator_that_only_overwrites_runs_again():
    x = torch.zeros(4)
    with FailsAfter("add"), Offloader().watch():
        torch.add(torch.ones(4), 1, out=x)
    assert x.tolist() == [2] * 4


@pytest.mark.parametrize(
    "operator", [aten._cudnn_rnn_backward, aten.miopen_rnn_backward, aten.mkldnn_rnn_layer_backward]
)
def test_a_backward_pass_that_overwrites_its_scratch_space_is_not_retried(operator):
    call = Call(rule_for(operator.default), (), {})
    assert (call.can_retry(), call.needs_memory_ahead()) == (False, True)


def _count_and_double(x):
    x.add_(1)
    return x * 2


# As in many older extensions, the schema does not say that the argument is edited.
_LIBRARY = torch.library.Library("memguard_tests", "FRAGMENT")
_LIBRARY.define("count_and_double(Tensor x) -> Tensor")
_LIBRARY.impl("count_and_double", _count_and_double, "CPU")


def test_an_extension_with_a_doubtful_schema_is_not_retried():
    x = torch.zeros(4)
    with pytest.raises(torch.OutOfMemoryError), FailsAfter("count_and_double"), Offloader().watch():
        torch.ops.memguard_tests.count_and_double(x)
    assert x.tolist() == [1] * 4


def test_once_memory_is_short_such_an_extension_is_served_from_within():
    with MemoryLimit(0), Offloader().watch():
        doubled = torch.ops.memguard_tests.count_and_double(x := torch.zeros(4))
    assert (x.tolist(), doubled.tolist()) == ([1] * 4, [2] * 4)


def test_an_error_of_rmm_is_retried():
    error = MemoryError(
        "std::bad_alloc: out_of_memory: CUDA error at: rmm/mr/device/cuda_memory_resource.hpp:60: "
        "cudaErrorMemoryAllocation out of memory"
    )
    with FailsAfter("sum", error=error), Offloader().watch():
        assert torch.ones(4).sum() == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.abs().long().flatten().bincount(),
        lambda x: x.long().unique(),
        lambda x: x.T.sort().indices,
        lambda x: x.T * 2,
        lambda x: x % 0.3,
        lambda x: torch.sparse.mm(x.relu().to_sparse(), x.T),
        lambda x: x.relu().to_sparse_csr() @ x.T,
        lambda x: x.softmax(1).multinomial(2),
        lambda x: x[None, None].expand(2, 3, -1, -1).to(memory_format=torch.channels_last),
        lambda x: torch.linalg.svd(x).U,
    ],
)
def test_a_result_in_overflow_memory_has_the_same_values_and_strides(function):
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(0)) * 3
    torch.manual_seed(0)
    expected = function(x)
    torch.manual_seed(0)
    with MemoryLimit(0), Offloader().watch():
        actual = function(x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("stride", "padding"), [((1, 1), (0, 0)), ((2, 3), (1, 2))])
def test_the_stand_in_for_a_convolutions_backward_gives_the_same_bits(layout, stride, padding):
    torch.manual_seed(0)
    images = torch.randn(2, 5, 17, 19).to(memory_format=layout)
    weight = torch.randn(4, 5, 3, 2).to(memory_format=layout)
    gradient = torch.conv2d(images, weight, None, stride, padding).sin()
    args = gradient, images, weight, (3, 2), stride, padding, [True] * 3
    expected = aten._slow_conv2d_backward.output_mask(*args)
    torch.testing.assert_close(_conv_backward(*args), expected, rtol=0, atol=0, check_stride=True)
