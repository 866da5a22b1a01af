"""Words a tally: how the steps ran, what that cost, and which settings would avoid it."""

from collections import Counter
from collections.abc import Iterator

from lightning_memguard.reporting.tally import STAGE_NAMES, LoaderTally, RecoveryTally
from lightning_memguard.units import format_bytes

NEXT_RUN = "For a next run without recovery:"
_MOST_ROWS = 2**20  # Bounds the search for a divisor.
_WORDS = {"amp": "in mixed precision", "recomputed": "with activation checkpointing"}
_CHECKPOINTING = "activation checkpointing (torch.utils.checkpoint)"
_OUTSIDE_STEPS = {
    "optimizer": " Try foreach=False, or an optimizer with less state, such as "
    "torch.optim.Adafactor, which gives other updates.",
    "model": ' Try Trainer(precision="bf16-true"), which rounds more, or FSDP.',
}


def how_steps_ran(tally: RecoveryTally) -> list[str]:
    """A line for each stage that needed recovery, and one for the time."""
    lines = []
    for stage, name in STAGE_NAMES.items():
        methods = sum((Counter(t.methods) for t in tally.loaders if t.stage == stage), Counter())
        counts = [
            f"{count:,} of {tally.steps.get(stage, count):,} {_WORDS.get(method, method)}"
            for method, count in sorted(methods.items(), key=lambda item: (-item[1], item[0]))
        ]
        lines += [f"{name.capitalize()} steps: {', '.join(counts)}"] if counts else []
    if tally and tally.lost_seconds:
        steps = f"; the recovered steps took {_duration(tally.seconds)}" if tally.seconds else ""
        lines.append(f"Time lost to recovery: at least {_duration(tally.lost_seconds)}{steps}")
    return lines


def settings(tally: RecoveryTally) -> list[str]:
    """What to change: code for what the run has shown to fit, and comments for the rest."""
    lines = [line for loader in tally.loaders for line in _for_loader(loader)]
    for place, size_bytes in tally.overflow_bytes.items():
        size, remedy = format_bytes(size_bytes), _OUTSIDE_STEPS.get(place, "")
        lines.append(f"# Outside the steps ({place}), {size} was in slower memory.{remedy}")
    return lines


def _for_loader(loader: LoaderTally) -> Iterator[str]:
    name = STAGE_NAMES.get(loader.stage, loader.stage)
    name += f", loader {loader.loader}" if loader.loader else ""
    if loader.split_steps:
        yield from _smaller_batch(loader, name)
    if loader.precision:
        yield f'Trainer(precision="{loader.precision}")  # as this run went on; it rounds more'
    # A step may have run whole only to be observed, with rows that fitted as micro-batches later.
    if loader.needs_more or loader.whole_row_cost > loader.split_row_cost:
        yield from _beyond_batch_size(loader, name)
    if loader.methods.get("skipped"):
        yield f"# No setting is known to fit the skipped batches ({name})."


def _beyond_batch_size(loader: LoaderTally, name: str) -> Iterator[str]:
    methods = Counter(loader.methods)
    moved = methods["offloaded"]
    if methods["recomputed"]:
        steps = _steps(methods["recomputed"], name)
        yield f"# Use {_CHECKPOINTING} on your blocks, as {steps} did."
        if not moved:
            return
    if moved:
        size = f"up to {format_bytes(loader.moved_bytes)} of " if loader.moved_bytes else ""
        yield f"# {_steps(moved, name)} needed {size}slower memory. No setting is known to fit."
    remedies = []
    if 0 < loader.likely_rows < loader.rows:
        remedies.append(f"batches of {loader.likely_rows} rows")
    elif not moved or (loader.rows > 1 and not methods["split"]):
        remedies.append(f"a smaller batch in {name}")
    has_smaller_batch = bool(remedies)
    remedies += [] if loader.precision else ['Trainer(precision="bf16-mixed")']
    remedies += [_CHECKPOINTING] if loader.stage == "train" and not methods["recomputed"] else []
    yield f"# Try {', or '.join(remedies or ['shorter inputs'])}."
    if has_smaller_batch and loader.is_unsplittable:
        yield "# A smaller batch is not known to give the same result for this step."


def _smaller_batch(loader: LoaderTally, name: str) -> Iterator[str]:
    size = loader.batch_size or loader.rows
    # A collate function may make several rows of a sample, such as a chosen and a rejected answer.
    fitting = min(loader.fitting_rows * size // max(loader.rows, size), size)
    if not fitting:
        yield f"# In {name}, a batch of one sample still has to be split. Try shorter inputs."
        return
    is_training = loader.stage == "train"
    if is_training:
        fitting = next(rows for rows in range(min(fitting, _MOST_ROWS), 0, -1) if size % rows == 0)
    code = f"DataLoader(batch_size={fitting})" if loader.batch_size else ""
    note = name if code else f"{name}, with batches of at most {fitting} rows in place of {size}"
    if is_training and loader.accumulation:
        accumulation = size // fitting * loader.accumulation
        code = f"{code}, Trainer(accumulate_grad_batches={accumulation})".removeprefix(", ")
        note += f"; the effective batch stays {size * loader.accumulation:,}"
    yield f"{code}  # {note}".lstrip()
    if loader.is_unproven:
        yield "# These smaller batches fit, but are not known to give the whole batch's result."
    elif loader.is_unequal and is_training:
        yield "# The update changes: your loss is no mean over rows, which accumulation assumes."


def _steps(count: int, name: str) -> str:
    return f"{count:,} step{'s' * (count != 1)} ({name})"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
