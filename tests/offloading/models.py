"""Steps that no split can serve. Each makes a module and a function that gives its loss."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 32


def layers(depth, *kinds):
    makers = [lambda: nn.Linear(WIDTH, WIDTH), *(kinds or [nn.Tanh])]
    return nn.Sequential(*(make() for _ in range(depth) for make in makers))


def batch_norm(rows, device):
    kinds = lambda: nn.BatchNorm1d(WIDTH), lambda: nn.ReLU(inplace=True)
    net, x = layers(12, *kinds).to(device), torch.randn(rows, WIDTH, device=device)
    return net, lambda: net(x).square().mean()


def dropout(rows, device):
    net = layers(10, nn.GELU, lambda: nn.Dropout(0.2)).to(device)
    x = torch.randn(rows, WIDTH, device=device)
    return net, lambda: net(x).square().mean()


def in_batch_negatives(rows, device):
    towers = nn.ModuleList([layers(12), layers(12)]).to(device)
    x = torch.randn(2, 16, rows // 16, WIDTH, device=device)

    def loss():
        left, right = (tower(side).mean(1) for tower, side in zip(towers, x, strict=True))
        return F.cross_entropy(left @ right.T, torch.arange(16, device=device))

    return towers, loss


def stacked_pairs(rows, device):
    # On a view, an in-place layer's saved tensors lie inside a `CopySlices` node.
    net = layers(24, lambda: nn.LeakyReLU(0.9, inplace=True)).to(device)
    x = torch.randn(4, rows // 4, WIDTH, device=device)

    def loss():
        chosen, rejected = net(x).mean((1, 2)).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    return net, loss


def graph(rows, device):
    net, x = layers(1).to(device), torch.randn(rows, WIDTH, device=device)
    source, target = torch.randperm(rows).to(device), torch.randperm(rows).to(device)

    def loss():
        nodes = x
        for _ in range(10):
            nodes = nodes.index_add(0, target, net(nodes[source])).tanh()
        return nodes.square().mean()

    return net, loss


def one_long_row(rows, device):
    block = nn.TransformerEncoderLayer(2 * WIDTH, 1, 2 * WIDTH, dropout=0.0, batch_first=True)
    net = nn.TransformerEncoder(block, 8, enable_nested_tensor=False).to(device)
    x = torch.randn(1, rows // 4, 2 * WIDTH, device=device)
    return net, lambda: net(x).sin().mean()


def gradient_penalty(rows, device):
    net = layers(10).to(device)
    x = torch.randn(rows, WIDTH, device=device, requires_grad=True)

    def loss():
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        critic = net(x.detach()).mean() - net(-x.detach()).mean()
        return critic + (slope.norm(dim=1) - 1).square().mean()

    return net, loss


def _checkpointed(rows, device, use_reentrant):
    net = nn.ModuleList(layers(1) for _ in range(32)).to(device)
    x = torch.randn(rows, WIDTH, device=device, requires_grad=True)

    def loss():
        hidden = x
        for block in net:
            hidden = checkpoint(block, hidden, use_reentrant=use_reentrant)
        return hidden.square().mean()

    return net, loss


def reentrant_checkpoint(rows, device):
    return _checkpointed(rows, device, use_reentrant=True)


def non_reentrant_checkpoint(rows, device):
    return _checkpointed(rows, device, use_reentrant=False)


def autocast(rows, device):
    net, x = layers(14, nn.GELU).to(device), torch.randn(rows, WIDTH, device=device)

    def loss():
        with torch.autocast(device, torch.bfloat16):
            return net(x).float().square().mean()

    return net, loss


def compiled_blocks(rows, device, backend="aot_eager"):
    net = nn.Sequential(*(layers(1, nn.GELU) for _ in range(16))).to(device)
    for block in net:
        block.forward = torch.compile(block.forward, backend=backend)
    x = torch.randn(rows, WIDTH, device=device, requires_grad=True)
    return net, lambda: net(x).square().mean()


def inductor_blocks(rows, device):
    return compiled_blocks(rows, device, backend="inductor")


STEPS = [
    batch_norm,
    dropout,
    in_batch_negatives,
    stacked_pairs,
    graph,
    one_long_row,
    gradient_penalty,
    reentrant_checkpoint,
    non_reentrant_checkpoint,
    autocast,
    compiled_blocks,
]


def run(make, *contexts, rows=256, device="cpu"):
    """One step within the contexts: its loss, gradients and buffers, and the next random draw."""
    torch.manual_seed(0)
    net, loss_of = make(rows, device)
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        loss = loss_of()
        loss.backward()
    gradients = [parameter.grad for parameter in net.parameters()]
    found = [loss.detach(), *gradients, *net.buffers(), torch.rand(1, device=device)]
    return torch.cat([tensor.cpu().flatten().double() for tensor in found])
