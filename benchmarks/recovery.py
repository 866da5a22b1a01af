"""Fine-tunes distilgpt2 under a real memory cap, with MemGuard and its peers, against no cap.

    pip install transformers accelerate toma torch-max-mem
    python benchmarks/recovery.py
    python benchmarks/recovery.py --steps 36 --no-peers

The batches are 8 padded paragraphs of Python's help topics, and one batch in 12 holds a long one.
Each run has a process of its own, with one thread, and is timed over `fit`. Its ratio is to the
uncapped run of the same round. Drift is the distance from the uncapped run's weights, relative to
that run's whole update. Dropout is off, since a retry draws new masks. Linux only.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

MODEL = "distilbert/distilgpt2"
SHORT_TOKENS, LONG_TOKENS = 24, 160
PERIOD, FIRST_LONG = 12, 8
# Above the weights, of which the gradients take 312 MiB and AdamW's state 625 MiB.
HEADROOM_MIB = 1850
PRELOADED = ["lightning.pytorch", "torch._dynamo", "transformers.models.gpt2.modeling_gpt2"]
# Label: the function in recovery_contenders.py, and the package that it needs.
PEERS = {
    "plain Lightning": ("plain", "lightning"),
    "BatchSizeFinder": ("batch_size_finder", "lightning"),
    "accelerate": ("accelerate", "accelerate"),
    "toma": ("toma", "toma"),
    "torch-max-mem": ("torch_max_mem", "torch_max_mem"),
}


@dataclass(frozen=True)
class Result:
    outcome: str
    wall_s: float
    cpu_s: float
    peak_mib: float
    drift: float | None


def make_job(steps, folder):
    import transformers
    from recovery_contenders import ROWS, Job

    from lightning_memguard.cli.demo_model import paragraphs

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    for parameter in model.parameters():
        # Off the mapped file, whose pages would be read and copied inside the timed run.
        parameter.data = parameter.data.clone()
    texts = tokenizer(paragraphs(30, 2000))["input_ids"]
    rows = [ids[:SHORT_TOKENS] for ids in texts if len(ids) < 2 * SHORT_TOKENS][: steps * ROWS]
    long = [ids[:LONG_TOKENS] for ids in texts if len(ids) >= LONG_TOKENS]
    if len(rows) < steps * ROWS:
        raise ValueError(f"there is text for only {len(rows) // ROWS} steps")
    for count, step in enumerate(range(min(FIRST_LONG, steps - 1), steps, PERIOD)):
        rows[step * ROWS + 3] = long[count % len(long)]
    initial = {name: value.clone() for name, value in model.state_dict().items()}
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return Job(model.train(), initial, rows, collate, folder)


def drift(job, reference):
    """The first run leaves its weights for the others to be compared with."""
    import torch

    weights = {name: value.detach() for name, value in job.model.named_parameters()}
    if not reference.exists():
        torch.save(weights, reference)
    expected = torch.load(reference, mmap=True)

    def distance(other):
        return (
            sum((other[n] - w).double().square().sum().item() for n, w in expected.items()) ** 0.5
        )

    return distance(weights) / distance(job.initial)


def train(contender, steps, folder, capped):
    import resource

    import recovery_contenders

    from lightning_memguard import explain
    from lightning_memguard.probes.data_cap import host_cap, prepare_host

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    prepare_host()
    job, finished = make_job(steps, folder), True
    cap = host_cap(HEADROOM_MIB * 2**20) if capped else contextlib.nullcontext()
    # Importing is no part of a run's time.
    with contextlib.suppress(ImportError):
        __import__(contender)
    wall, cpu = time.perf_counter(), time.process_time()
    try:
        with cap, contextlib.redirect_stderr(io.StringIO()):
            outcome = getattr(recovery_contenders, contender)(job)
    except (RuntimeError, MemoryError) as error:
        if explain(error) is None:
            raise
        size = job.trainer.lightning_module.batch_size
        outcome, finished = f"dies at step {job.trainer.global_step}, batch size {size}", False
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    reference = Path(folder, f"uncapped-{steps}.pt")
    return Result(outcome, wall, cpu, peak, drift(job, reference) if finished else None)


def run(contender, steps, folder, *, capped):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with ProcessPoolExecutor(1, context) as pool:
        result = pool.submit(train, contender, steps, folder, capped).result()
    print(
        f"  {contender}, {'capped' if capped else 'uncapped'}: {result.wall_s:.1f} s, "
        f"{result.cpu_s:.1f} CPU s, peak {result.peak_mib:.0f} MiB; {result.outcome}"
        + (f"; drift {result.drift:.1e}" if result.drift else ""),
        flush=True,
    )
    return result


def spread(ratios):
    text = f"{statistics.median(ratios):.2f}"
    return text if len(ratios) == 1 else f"{text} ({min(ratios):.2f} to {max(ratios):.2f})"


def table_row(label, pairs):
    results = [result for result, _ in pairs]
    if any(result.drift is None for result in results):
        return f"| {label} | {' or '.join(sorted({r.outcome for r in results}))} | | | |"
    wall = spread([result.wall_s / base.wall_s for result, base in pairs])
    cpu = spread([result.cpu_s / base.cpu_s for result, base in pairs])
    worst = max(results, key=lambda result: result.drift)
    return f"| {label} | {worst.outcome} | {worst.drift:.1e} | {wall} | {cpu} |"


def compare(steps, repeats, peers, folder):
    """Each round has an uncapped run and a guarded one. Each peer runs in one of the rounds."""
    pairs = {label: [] for label in ["MemGuard()", *peers]}
    for index in range(repeats):
        # The order alternates, so that a machine that is speeding up favours neither.
        guarded = run("memguard", steps, folder, capped=True) if index % 2 else None
        base = run("plain", steps, folder, capped=False)
        pairs["MemGuard()"].append((guarded or run("memguard", steps, folder, capped=True), base))
        for label in peers[index::repeats]:
            pairs[label].append((run(PEERS[label][0], steps, folder, capped=True), base))
    print(f"\n{steps} steps, {HEADROOM_MIB} MiB above the weights; median (least to most)\n")
    print(
        "| Approach | Outcome | Drift | Time against uncapped | CPU time |\n|---|---|---|---|---|"
    )
    print(*(table_row(label, found) for label, found in pairs.items()), "", sep="\n")


def added_memory(folder):
    by_hand = run("pairs_by_hand", 2, folder, capped=False)
    guarded = run("pairs_by_memguard", 2, folder, capped=False)
    print(
        f"\nAdded peak memory while recovering: {guarded.peak_mib - by_hand.peak_mib:+.0f} MiB "
        "against a hand-written loop on the same micro-batches. A copy of the weights is 312 MiB."
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=PERIOD)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--no-peers", action="store_true", help="run MemGuard alone")
    parser.add_argument("--quick", action="store_true", help="one round, without peers")
    args = parser.parse_args(argv)
    # Page faults would otherwise take a third of the time, and bring most of the noise.
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    peers = []
    for label, (_, package) in PEERS.items():
        if args.quick or args.no_peers:
            break
        if find_spec(package):
            peers.append(label)
        else:
            print(f"Skipping {label}, which is not installed.")
    with tempfile.TemporaryDirectory() as folder:
        compare(args.steps, 1 if args.quick else args.repeats, peers, folder)
        added_memory(folder)


if __name__ == "__main__":
    main()
