"""What offloading costs, beside the free run and what a user would otherwise change.

    python benchmarks/offloading.py
    python benchmarks/offloading.py --accelerator cuda

A run trains a fresh model for a few steps. Its peak is what it adds to the weights and the batch,
and a cap is a share of that: `RLIMIT_DATA` on a CPU (Linux only), and the allocator's fraction on
CUDA. Each round makes one free run and one of each contender. A ratio is the median over the
rounds of a contender's time to the free run's. Time is CPU time on one thread, or wall time on
CUDA. The first two steps are timed apart, since they collect garbage and map the overflow memory.
"""

import argparse
import contextlib
import gc
import importlib.util
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.probes.data_cap import cuda_cap, data_bytes, host_cap, prepare_host
from lightning_memguard.units import format_bytes

STEPS = 5


class LanguageModel(nn.Module):
    """One row of tokens. `chunks` cuts the loss up, and recomputes each part in backward."""

    def __init__(self, tokens, vocabulary, width, depth, chunks=1):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.body = nn.Sequential(
            nn.Embedding(vocabulary, width),
            nn.TransformerEncoder(layer, depth, enable_nested_tensor=False),
        )
        self.head, self.chunks = nn.Linear(width, vocabulary, bias=False), chunks
        self.register_buffer("tokens", torch.randint(vocabulary, (tokens + 1,)))

    def forward(self):
        hidden, targets = self.body(self.tokens[None, :-1])[0], self.tokens[1:]
        if self.chunks == 1:
            return self._loss(hidden, targets)
        parts = zip(hidden.chunk(self.chunks), targets.chunk(self.chunks), strict=True)
        losses = [checkpoint(self._loss, *part, use_reentrant=False) for part in parts]
        return sum(losses) / self.chunks

    def _loss(self, hidden, targets):
        return F.cross_entropy(self.head(hidden), targets)


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(inputs, width, 1, stride)
        self.body = nn.Sequential(
            nn.Conv2d(inputs, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


class ResNet(nn.Sequential):
    """56 layers with BatchNorm."""

    def __init__(self, rows, side=32, checkpointed=False):
        widths = [width for width in (16, 32, 64) for _ in range(9)]
        super().__init__(
            nn.Conv2d(3, 16, 3, padding=1),
            *map(Block, [16, *widths], widths),
            nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
        )
        self.checkpointed = checkpointed
        self.register_buffer("images", torch.randn(rows, 3, side, side))
        self.register_buffer("labels", torch.randint(10, (rows,)))

    def forward(self):
        x = self.images
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return F.cross_entropy(x, self.labels)


class AfterEachOperator(TorchDispatchMode):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.call()
        return result


class Run:
    """One model, trained once."""

    def __init__(self, device, make, optimizer=None, around=contextlib.nullcontext, offload=False):
        torch.manual_seed(0)
        with torch.device(device):
            self.net = make()
        self.is_cuda, self.around, self.overflow_bytes = device == "cuda", around, 0
        self.optimizer = (optimizer or partial(torch.optim.SGD, lr=0.01))(self.net.parameters())
        self.offloader = Offloader(long_lived=self.net.parameters) if offload else None
        gc.collect()

    def now(self):
        if not self.is_cuda:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def step(self):
        start = self.now()
        with self.offloader.watch() if self.offloader else self.around() as usage:
            self.net().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        if self.offloader:
            self.offloader.bring_back()
            self.overflow_bytes = max(self.overflow_bytes, usage.overflow_bytes)
        return self.now() - start

    def train(self, cap_bytes=None, steps=STEPS):
        """The seconds of each step, and the weights. Both are None if memory ran out."""
        cap = cuda_cap if self.is_cuda else host_cap
        try:
            with contextlib.nullcontext() if cap_bytes is None else cap(int(cap_bytes)):
                seconds = [self.step() for _ in range(steps)]
        except (RuntimeError, MemoryError):
            if cap_bytes is None:
                raise
            return None, None
        return seconds, nn.utils.parameters_to_vector(self.net.parameters()).detach()

    def peak_bytes(self):
        if self.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            start = torch.cuda.memory_allocated()
            self.train(steps=2)
            return torch.cuda.max_memory_allocated() - start
        start, sizes = data_bytes(), []
        with AfterEachOperator(lambda: sizes.append(data_bytes())):
            self.step(), self.step()
        return max(sizes) - start


def cases(device):
    """Each case's free run, the shares of its peak to try, and the rivals of offloading."""
    is_cuda = device == "cuda"
    logits = partial(LanguageModel, *((8192, 32768, 512, 2) if is_cuda else (1024, 16384, 64, 2)))
    wide = partial(LanguageModel, *((2048, 8192, 1024, 8) if is_cuda else (64, 2048, 384, 4)))
    resnet = partial(ResNet, 512 if is_cuda else 16)
    adam = partial(torch.optim.AdamW, foreach=True)
    for_adam = {}
    for_resnet = {"activation checkpointing": {"make": partial(resnet, checkpointed=True)}}
    if is_cuda:
        on_cpu = partial(torch.autograd.graph.save_on_cpu, pin_memory=True)
        for_resnet["`save_on_cpu`"] = {"around": on_cpu}
    if is_cuda and importlib.util.find_spec("torchao"):
        from torchao.optim import CPUOffloadOptimizer

        offloaded = partial(CPUOffloadOptimizer, optimizer_class=torch.optim.AdamW, fused=True)
        for_adam["torchao's `CPUOffloadOptimizer`"] = {"optimizer": offloaded}
    chunked = {"a loss in 16 chunks": {"make": partial(logits, chunks=16)}}
    return {
        "logits": (partial(Run, device, make=logits), [0.25], chunked),
        "AdamW": (partial(Run, device, make=wide, optimizer=adam), [0.6], for_adam),
        "ResNet": (partial(Run, device, make=resnet), [0.5, 0.25], for_resnet),
    }


def compare(run, cap_bytes, contenders, rounds):
    """Yields the cells of each contender's row."""
    found = {name: [] for name in contenders}
    for _ in range(rounds):
        free, expected = run().train()
        for name, options in contenders.items():
            seconds, weights = (tried := run(**options)).train(cap_bytes)
            if seconds is not None:
                ratios = sum(seconds[:2]) / sum(free[:2]), sum(seconds[2:]) / sum(free[2:])
                gap = float((weights - expected).abs().max())
                found[name].append((*ratios, gap, tried.overflow_bytes))
            del tried, weights
    for name, results in found.items():
        if len(results) < rounds:
            yield name, "out of memory", "", "", ""
            continue
        first, later, gaps, sizes = zip(*results, strict=True)
        yield (
            name,
            *(f"{statistics.median(ratios):.2f}" for ratios in (first, later)),
            format_bytes(max(sizes)) if any(sizes) else "",
            f"off by {max(gaps):.0e}" if any(gaps) else "same bits",
        )


def smallest_exact_share(run, peak_bytes):
    """Of a tenth of the peak and its halves. On CUDA two free runs differ too, by rounding."""
    smallest, (_, expected) = None, run().train(steps=2)
    for share in (0.1, 0.05, 0.025):
        _, weights = run(offload=True).train(share * peak_bytes, steps=2)
        tolerance = 1e-5 if expected.is_cuda else 0
        if weights is None or (weights - expected).abs().max() > tolerance:
            break
        smallest = share
    return smallest


def microseconds_an_operator(device, rounds):
    """On a ResNet so small that its kernels take no time."""
    tiny, calls = partial(Run, device, partial(ResNet, 2, side=4)), []
    bare, watched = tiny(), tiny(offload=True)
    with AfterEachOperator(lambda: calls.append(1)):
        bare.step()
    added = [watched.step() - bare.step() for _ in range(10 * rounds)]
    return 1e6 * statistics.median(added) / len(calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, help="the default is 3, or 1 on CUDA")
    args = parser.parse_args()
    rounds = args.rounds or (1 if args.accelerator == "cuda" else 3)
    if args.accelerator == "cpu":
        prepare_host()
    torch.backends.cudnn.deterministic = True
    notes = [f"Watching an operator: {microseconds_an_operator(args.accelerator, rounds):.0f} µs."]
    print("| Case | Free peak | Cap | Contender | Steps 1-2 | Steps 3-5 | Overflow | Weights |")
    print("|---" * 8 + "|")
    for case, (run, shares, rivals) in cases(args.accelerator).items():
        run().step()  # The libraries make their own allocations.
        peak_bytes, contenders = run().peak_bytes(), {"offloading": {"offload": True}, **rivals}
        notes.append(f"A free step of {case}: {1e3 * run().train(steps=2)[0][1]:.0f} ms.")
        for share in shares:
            for cells in compare(run, share * peak_bytes, contenders, rounds):
                row = case, format_bytes(peak_bytes), f"{share:.0%}", *cells
                print(f"| {' | '.join(row)} |", flush=True)
        if case == "logits":
            share = smallest_exact_share(run, peak_bytes)
            notes.append(f"Smallest exact cap for logits: {f'{share:.1%}' if share else 'none'}.")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
