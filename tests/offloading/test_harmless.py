"""A watched step computes what a bare one does, wherever its tensors are."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint

from lightning_memguard.offloading import placement
from lightning_memguard.offloading.offloader import Offloader
from tests.offloading.meters import EverythingMoves

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]


def func_grad(x):
    return torch.vmap(torch.func.grad(lambda row: row.sin().sum().exp()))(x)


def func_nested(x):
    return torch.func.jacrev(torch.func.hessian(lambda row: row.sin().sum()))(x[0]).exp()


def func_forward(x):
    return torch.func.jvp(torch.func.functionalize(torch.vmap(torch.tanh)), (x,), (x.cos(),))[1]


def func_compiled(x):
    slope = torch.func.grad(lambda rows: rows.sin().sum())
    return torch.compile(lambda rows: slope(rows), backend="eager", fullgraph=True)(x).exp()


def forward_mode(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x.cos()).tanh().exp()).tangent


def flex(x):
    heads = x.detach().repeat(4, 4)[None, None]
    return x.sum() * flex_attention(heads, heads, heads, score_mod=lambda score, *_: score * 2)


def sparse(x):
    rows = F.embedding(torch.tensor([0, 2, 2, 1]), x, sparse=True).exp()
    compressed = torch.eye(4).to_sparse_csr() @ rows
    return torch.sparse.mm(x.relu().to_sparse(), compressed).tanh()


def nested(x):
    jagged = torch.nested.as_nested_tensor([x[:1], x[1:]], layout=torch.jagged)
    strided = torch.nested.as_nested_tensor([x[:1], x[1:]])
    return jagged.sin().values().sum() * strided.relu().to_padded_tensor(0.0)


def _scripted(x):
    return (x @ x).tanh() * x.sigmoid() + x


def torchscript(x):
    function = torch.jit.script(_scripted)
    return sum(function(x) for _ in range(4))


class Tagged(torch.Tensor):
    pass


def function_subclass(x):
    return x.as_subclass(Tagged).tanh().exp().as_subclass(torch.Tensor)


def wrapper_subclass(x):
    pair = TwoTensor(x.detach(), x.detach() * 2).requires_grad_()
    (slope,) = torch.autograd.grad(pair.tanh().exp().sum(), pair)
    return slope.b * x


def complex_views(x):
    z = torch.complex(x, x.cos().T)
    return (torch.linalg.pinv(z) * z.conj()).abs() * z.conj().imag


@torch.library.custom_op("memguard_tests::square", mutates_args=())
def _square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


def custom_operator_under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return _square(x.detach()).float() * x


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x * weight.scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].scale, None


def attribute_of_a_saved_subclass(x):
    weight = x.exp().as_subclass(Tagged)
    weight.scale = 3.0
    return _Scale.apply(x, weight)


def attribute_of_a_saved_parameter(x):
    weight = nn.Parameter(torch.ones(1))
    weight.scale = 3.0
    return _Scale.apply(x, weight)


_CODEBOOK = torch.ones(4)


def buffer_assigned_before_backward(x):
    _CODEBOOK.data = torch.ones(4)
    product = x * _CODEBOOK
    _CODEBOOK.data = torch.full((4,), 2.0)
    return product


def selective_checkpoint(x):
    contexts = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )
    return checkpoint.checkpoint(_scripted, x.exp(), use_reentrant=False, context_fn=contexts)


def overlapping_views(x):
    base = x.exp()
    return (
        base[1:].sin().sum() * base.T.cos() * base[0].expand(4, 4) * base.view(torch.int32).sign()
    )


def without_gradients(x):
    with torch.inference_mode():
        constant = x.exp()
    return x * constant.clone() * torch.ones(2, device="meta", requires_grad=True).exp().numel()


def nothing_in_it(x):
    return x[:0].exp().sum() + x.sum().exp()


def second_backward(x):
    y = x.exp().sin()
    return y * torch.autograd.grad(y.sum(), x, retain_graph=True)[0]


CASES = [
    func_grad,
    func_nested,
    func_forward,
    func_compiled,
    forward_mode,
    flex,
    sparse,
    nested,
    torchscript,
    function_subclass,
    wrapper_subclass,
    complex_views,
    custom_operator_under_autocast,
    attribute_of_a_saved_parameter,
    attribute_of_a_saved_subclass,
    buffer_assigned_before_backward,
    selective_checkpoint,
    overlapping_views,
    without_gradients,
    nothing_in_it,
    second_backward,
]


def step(case, context):
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with context:
        loss = case(x.tanh().tanh()).sin().sum()
        loss.backward()
    return loss.detach(), x.grad.to_dense()


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_the_same(case, monkeypatch):
    step(case, contextlib.nullcontext())  # TorchScript optimises after its first calls.
    expected = step(case, contextlib.nullcontext())
    torch.testing.assert_close(step(case, Offloader().watch()), expected, rtol=0, atol=0)
    monkeypatch.setattr(placement, "_SMALLEST_BYTES", 1)
    torch.testing.assert_close(step(case, moving := EverythingMoves()), expected, rtol=0, atol=0)
    assert moving.usage.offloaded_bytes > 0
