"""Whole training runs whose memory no split of the batch and no saved activation can lower."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn


def long_row(device):
    """The logits of one row are most of the peak."""
    net = nn.Sequential(nn.Embedding(4096, 32), nn.Linear(32, 32), nn.Linear(32, 4096))
    tokens = torch.randint(4096, (1025,), device=device)
    return net, lambda: F.cross_entropy(net(tokens[None, :-1])[0], tokens[1:])


def graph_messages(device):
    net = nn.Linear(32, 32)
    nodes = torch.randn(512, 32, device=device)
    source, target = torch.randint(512, (2, 2**17), device=device)

    def loss():
        messages = net(nodes)[source].relu()
        degrees = torch.bincount(target, minlength=512)[:, None]
        return (torch.zeros_like(nodes).index_add_(0, target, messages) / degrees).square().mean()

    return net, loss


def similarity_matrix(device):
    net = nn.Linear(16, 16)
    pairs, labels = torch.randn(2, 2048, 16, device=device), torch.arange(2048, device=device)

    def loss():
        left, right = F.normalize(net(pairs), dim=-1)
        return F.cross_entropy(left @ right.T / 0.1, labels)

    return net, loss


def large_images(device):
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 1, 3)
    )
    images = torch.randn(4 if device == "cpu" else 8, 3, 256, 256, device=device)
    return net, lambda: net(images).square().mean()


def packed_sequences(device, width=16):
    """Shapes depend on the data, and torch keeps the address of the 130 batch sizes."""
    net = nn.RNN(8, width)
    rows = torch.randn(130, 64, 8, device=device)

    def loss():
        states = net(nn.utils.rnn.pack_padded_sequence(rows, range(130, 66, -1)))[0].data
        return states[states > 0].mean()

    return net, loss


def wide_layers(device):
    """Gradients, the optimizer's state and its temporaries are the peak."""
    net = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3)))
    rows = torch.randn(4, 1024, device=device)
    return net, lambda: net(rows).square().mean()


def many_small_tensors(device, count=300):
    net = nn.Linear(32, 32)
    rows = torch.randn(256, 32, device=device)

    def loss():
        hidden = net(rows)
        for _ in range(count):
            hidden = hidden.sin()
        return hidden.mean()

    return net, loss


WORKLOADS = [
    long_row,
    graph_messages,
    similarity_matrix,
    large_images,
    wide_layers,
    packed_sequences,
    many_small_tensors,
]


def train(make, *contexts, device="cpu", **options):
    """Two updates of two batches each, and a validation. Returns all that they have produced."""
    torch.manual_seed(0)
    net, loss_of = make(device)
    optimizer = torch.optim.AdamW(net.to(device).parameters(), **options or {"foreach": True})
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        for _ in range(2):
            loss_of().backward()
            loss_of().backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.01, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        with torch.inference_mode():
            loss = loss_of()
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    found = [loss, *net.state_dict().values(), *moments]
    return torch.cat([tensor.cpu().flatten().double() for tensor in found])
