"""What offloading costs, beside the free run, activation checkpointing and `save_on_cpu`.

    python benchmarks/offloading.py
    python benchmarks/offloading.py --accelerator cuda

The step is forward and backward of a 56-layer BatchNorm ResNet. Its peak is what it adds to the
weights and the batch. A cap is a share of that: `RLIMIT_DATA` on a CPU (Linux only), where
activations go to a file, and the allocator's fraction on CUDA, where they go to the host. Each
round times every contender once, and a ratio is the median over the rounds of its time to the
free run's in the same round. Time is CPU time on one thread, or wall time on CUDA.
"""

import argparse
import contextlib
import statistics
import time

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lightning_memguard import offload_on_oom
from lightning_memguard.offloading.schedule import WatchSchedule
from lightning_memguard.probes.data_cap import cuda_cap, data_bytes, host_cap, prepare_host
from lightning_memguard.units import format_bytes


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


class Step:
    def __init__(self, device, rows):
        torch.manual_seed(0)
        widths = [width for width in (16, 32, 64) for _ in range(9)]
        self.net = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            *map(Block, [16, *widths], widths),
            nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
        ).to(device)
        self.images = torch.randn(rows, 3, 32, 32, device=device)
        self.labels = torch.randint(10, (rows,), device=device)
        self.is_cuda = device == "cuda"

    def now(self):
        if not self.is_cuda:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def __call__(self, context=None, *, cap=None, checkpointed=False):
        """The seconds that it took, and the gradient. Both are None if it ran out of memory."""
        self.net.zero_grad()
        capped = cuda_cap if self.is_cuda else host_cap
        with contextlib.nullcontext() if cap is None else capped(int(cap)):
            start = self.now()
            try:
                with context or contextlib.nullcontext():
                    self._forward(checkpointed).backward()
            except (RuntimeError, MemoryError):
                if cap is None:
                    raise
                return None, None
            seconds = self.now() - start
        return seconds, torch.cat([one.grad.flatten() for one in self.net.parameters()]).cpu()

    def _forward(self, checkpointed):
        hidden = self.images
        for layer in self.net:
            hidden = (
                checkpoint(layer, hidden, use_reentrant=False) if checkpointed else layer(hidden)
            )
        return nn.functional.cross_entropy(hidden, self.labels)

    def peak_bytes(self):
        self.net.zero_grad()
        if self.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            start = torch.cuda.memory_allocated()
            self()
            return torch.cuda.max_memory_allocated() - start
        start, sizes = data_bytes(), []
        self(AfterEachOperator(lambda: sizes.append(data_bytes())))
        return max(sizes) - start


class AfterEachOperator(TorchDispatchMode):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.call()
        return result


def compare(step, peak, expected, rounds):
    print(f"\n{'cap':<6}{'contender':<28}{'time':>6}  {'range':<12}{'moved':>9}  gradient")
    for share in (1 / 2, 1 / 4):
        remembering = offload_on_oom()
        step(remembering, cap=share * peak)
        contenders = {
            "offload_on_oom, first step": offload_on_oom,
            "offload_on_oom, later steps": lambda known=remembering: known,
            "activation checkpointing": lambda: None,
        }
        if step.is_cuda:
            contenders["save_on_cpu"] = lambda: torch.autograd.graph.save_on_cpu(pin_memory=True)
        ratios, notes = {name: [] for name in contenders}, {}
        for _ in range(rounds):
            free_seconds, _ = step()
            for name, make in contenders.items():
                context = make()
                seconds, gradient = step(context, cap=share * peak, checkpointed=context is None)
                if seconds is not None:
                    ratios[name].append(seconds / free_seconds)
                    moved = getattr(context, "offloaded_bytes", None)
                    gap = float((gradient - expected).abs().max())
                    verdict = f"off by {gap:.0e}" if gap else "same bits"
                    notes[name] = f"{format_bytes(moved) if moved else '':>9}  {verdict}"
        for name, found in ratios.items():
            if len(found) < rounds:
                print(f"{share:<6.0%}{name:<28}out of memory in {rounds - len(found)} of {rounds}")
                continue
            ratio, spread = statistics.median(found), f"{min(found):.2f}-{max(found):.2f}"
            print(f"{share:<6.0%}{name:<28}{ratio:>6.2f}  {spread:<12}{notes[name]}")


def smallest_exact_share(step, peak, expected):
    fails, works = 0.0, 0.5
    for _ in range(6):
        share = (fails + works) / 2
        _, gradient = step(offload_on_oom(), cap=share * peak)
        is_exact = gradient is not None and torch.equal(gradient, expected)
        fails, works = (fails, share) if is_exact else (share, works)
    return works if works < 0.5 else None


def microseconds_an_operator(device, rounds):
    """On a ResNet so small that its kernels take no time."""
    step, calls = Step(device, rows=2), []
    step.images = step.images[..., :4, :4].contiguous()
    step(AfterEachOperator(lambda: calls.append(1)))
    added = [step(offload_on_oom())[0] - step()[0] for _ in range(10 * rounds)]
    return 1e6 * statistics.median(added) / len(calls), len(calls)


def microseconds_a_decision(device):
    schedule, start = WatchSchedule(torch.device(device)), time.process_time()
    for _ in range(100_000):
        schedule.wants(100)
        schedule.record(100, offloaded=False)
    return 10 * (time.process_time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rows", type=int, help="the default is 32, or 512 on CUDA")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.accelerator == "cpu":
        prepare_host()
    torch.backends.cudnn.deterministic = True
    step = Step(args.accelerator, args.rows or (512 if args.accelerator == "cuda" else 32))
    step.peak_bytes()  # The libraries make their own allocations, and a first mode imports more.
    peak, (seconds, expected) = step.peak_bytes(), step()
    print(f"The free step takes {seconds:.3f} s, and {format_bytes(peak)} at its peak.")
    compare(step, peak, expected, args.rounds)
    share = smallest_exact_share(step, peak, expected)
    print("\nSmallest cap with the same bits:", f"{share:.1%}" if share else "none below 50%")
    each, count = microseconds_an_operator(args.accelerator, args.rounds)
    print(f"Watching a step that fits: {each:.1f} microseconds an operator, over {count}")
    print(f"Deciding not to watch: {microseconds_a_decision(args.accelerator):.1f} microseconds")


if __name__ == "__main__":
    main()
