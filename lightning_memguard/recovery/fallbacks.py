"""Ways to need less memory, in their order. Each yields plans until one finishes the batch."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

import torch

from lightning_memguard._compat import allocator_settings
from lightning_memguard.recovery.errors import can_retry, describe, release_memory
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.plan import Amp, Plan
from lightning_memguard.recovery.profile import NOT_YET_SEEN, are_harmless
from lightning_memguard.recovery.recompute import find_blocks, why_not_twice
from lightning_memguard.recovery.result import Failure, Refusal
from lightning_memguard.recovery.situation import Situation
from lightning_memguard.recovery.splitting.micro_batch import MicroBatch, RowRange
from lightning_memguard.recovery.step import Step
from lightning_memguard.snapshot.randomness import has_cudnn_dropout

WAIT_S = 0.5
# How many batches use activation checkpointing before offloading is timed against it.
_TIMED_BATCHES = 4


def expandable_segments(batch: Situation) -> Iterator[Plan]:
    """On CUDA, at the first failure: segments that were made before stay as they are."""
    if switch_to_expandable_segments(batch) and batch.has_failed:
        yield batch.usual


def switch_to_expandable_segments(batch: Situation) -> bool:
    """Returns whether they have just been switched on."""
    device = batch.context.step.device
    if device.type != "cuda" or not allocator_settings.can_enable_expandable_segments():
        return False
    try:
        allocator_settings.enable_expandable_segments(device)
    except RuntimeError as error:
        if not can_retry(error):  # Some drivers lack them, as under WSL2 and on virtual GPUs.
            batch.notes.append(f"expandable segments do not work here ({describe(error)})")
        return False
    batch.switched_on.append("expandable_segments")
    return True


def micro_batches(batch: Situation) -> Iterator[Plan]:
    """The fastest remedy, for a step that is known to be splittable."""
    profile, step = batch.context.profile, batch.context.step
    if not step.can_split or not profile.count_down():
        return
    whole, obstacle = batch.attempts.whole, profile.obstacle_to_splitting
    if obstacle is not None or not profile.harmless:
        refusal = Refusal(obstacle.reason if obstacle else NOT_YET_SEEN)
    elif isinstance(whole, Refusal):
        refusal = whole
    elif failure := (yield from _halve(batch, whole, batch.usual, tries_smallest=False)):
        refusal = Refusal(failure.reason or "")
    else:
        profile.refusal = Refusal(_why_no_smaller(whole))
        return
    profile.note_refusal(refusal)
    batch.should_observe = True


def whole_batch(batch: Situation) -> Iterator[Plan]:
    """Activation checkpointing or overflow memory, whichever is measured to be faster."""
    unguarded = []
    for plan in _whole_plans(batch):
        if not batch.expects_failure(plan):
            yield plan
            if plan.recompute and (reason := batch.failures[-1].reason):
                batch.should_observe = True
                batch.notes.append(f"activation checkpointing cannot be used: {reason}")
                if not reason.startswith("the code at"):
                    batch.context.profile.why_no_recompute = reason
                else:
                    unguarded.append(replace(plan, is_last_resort=True))
    yield from unguarded[-1:]


def wait_and_retry(batch: Situation) -> Iterator[Plan]:
    """Another process, or garbage, may have held the memory for a moment."""
    if batch.has_failed:
        release_memory(batch.context.step.device)
        time.sleep(WAIT_S)
    # A failure that is only expected is no ground for a result that differs.
    if batch.has_failed or batch.context.profile.is_inexact:
        yield _most_frugal(batch)


def last_resort(batch: Situation) -> Iterator[Plan]:
    """Micro-batches, as a smaller batch size with accumulation would run them."""
    if not batch.context.step.can_split:
        return
    if isinstance(whole := batch.attempts.whole, Refusal):
        batch.notes.append(f"{whole.reason}. {whole.remedy}".rstrip(". "))
        return
    plan = replace(batch.usual, is_last_resort=True)
    last = yield from _halve(batch, whole, plan, tries_smallest=True)
    frugal, smallest = (
        replace(_most_frugal(batch), is_last_resort=True, eager=False),
        whole.within(0),
    )
    if last is None and frugal.key != plan.key and len(smallest) > 1:
        yield replace(frugal, max_cost=max(part.cost for part in smallest))
    if last is None or last.reason is None:
        batch.notes.append(_why_no_smaller(whole))
        return
    options = batch.context.options
    note = f"micro-batches would not give the same result, since {last.reason}. {last.remedy}"
    if last.reason.startswith("the step raised"):
        note = f"on a micro-batch {last.reason}. If it needs a certain layout, pass split_batch"
    elif not (options.allow_inexact_split or options.strict):
        note = f"{note.rstrip()} OOMRecovery(allow_inexact_split=True) accepts that"
    batch.notes.append(note.rstrip(". "))


def confirm_failure(batch: Situation) -> Iterator[Plan]:
    """A failure that was only expected is no ground for mixed precision, a skip or giving up."""
    if not any(failure.error and not failure.plan.is_split for failure in batch.failures):
        yield _most_frugal(batch)


def mixed_precision(batch: Situation) -> Iterator[Plan]:
    """It stays on for the rest of training. Its first batch is a trial."""
    step, state = batch.context.step, batch.context.state
    if step.stage != "train" or state.amp is not None:
        return
    amp: Amp = "bf16" if has_native_bf16(step.device) else "fp16"
    if reason := why_no_amp(step, batch.context.options, amp):
        batch.notes.append(f"AMP cannot be switched on: {reason}")
        return
    before = batch.usual
    batch.usual = Plan(amp=amp, loss_scale=state.loss_scale if amp == "fp16" else 1.0)
    yield batch.usual
    if (reason := batch.failures[-1].reason) is None:
        for fallback in (whole_batch, last_resort):
            yield from fallback(batch)
    else:
        batch.notes.append(f"AMP was switched off again, since under it {reason}")
    batch.usual = before


def skip(batch: Situation) -> Iterator[Plan]:
    """The batch then counts as one whose step has returned ``None``."""
    step, options = batch.context.step, batch.context.options
    most = options.max_skipped_batches
    if not most or step.stage not in ("train", "predict"):
        return
    if options.strict:
        batch.notes.append("strict=True forbids skipping the batch")
    elif batch.context.state.skipped_batches >= most:
        batch.notes.append(f"max_skipped_batches={most} is used up")
    elif reason := step.runs_backward and step.sync.why_not_skip():
        batch.notes.append(f"max_skipped_batches cannot be used here: {reason}")
    else:
        yield Plan(skip=True)


FALLBACKS: list[Callable[[Situation], Iterator[Plan]]] = [
    # These give the same results.
    expandable_segments,
    micro_batches,
    whole_batch,
    wait_and_retry,
    # These may not, and say so.
    last_resort,
    confirm_failure,
    mixed_precision,
    skip,
]


def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 runs on the device without emulation."""
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def why_no_amp(step: Step, options: Options, amp: Amp) -> str | None:
    """What keeps a precision from being used for a training step."""
    if not options.amp:
        return "amp=False"
    if options.strict:
        return "strict=True"
    if not step.runs_backward:
        return "the step runs its own backward pass"
    if step.is_mixed_precision:
        return "the run already has mixed precision"
    if not any(parameter.dtype == torch.float32 for parameter in step.module.parameters()):
        return "it acts on float32 parameters, and there are none"
    if amp == "bf16" and not has_native_bf16(step.device):
        return "this GPU has no bf16"
    return None


def _halve(
    batch: Situation, whole: MicroBatch, plan: Plan, *, tries_smallest: bool
) -> Generator[Plan, None, Failure | None]:
    """Ever smaller micro-batches. Returns the attempt that was refused, if one was."""
    largest, limit = whole, batch.max_cost(plan)
    while len(halves := largest.split(2)) > 1:
        if largest.cost <= limit or batch.has_failed_at(plan, largest.cost):
            limit = min(limit, halves[0].cost)
        largest = max(whole.within(limit), key=lambda part: part.cost)
        is_unlikely = largest.cost > batch.max_cost(plan) or batch.has_failed_at(plan, largest.cost)
        is_futile = is_unlikely and largest.cost >= batch.search(plan).fails
        if not is_futile or (tries_smallest and len(largest.split(2)) == 1):
            yield replace(plan, max_cost=largest.cost)
            if batch.failures[-1].reason is not None:
                return batch.failures[-1]
    return None


def _why_no_smaller(whole: MicroBatch) -> str:
    if not isinstance(whole, RowRange):
        return "split_batch gives no micro-batch that fits"
    rows = max(part.rows or 0 for part in whole.within(0))
    if rows > 1:
        return f"{rows} rows failed too, and min_micro_batch or BatchNorm forbids fewer"
    beside = f" beside the whole of {whole.layout.unsliced}" if whole.layout.unsliced else ""
    return f"a single row{beside} failed too"


def _whole_plans(batch: Situation) -> list[Plan]:
    context, usual = batch.context, batch.usual
    profile, plans = context.profile, []
    if context.offloader is not None:
        plans.append(replace(usual, offload=True))
    elif not context.options.offload:
        batch.notes.append("overflow memory is not used: offload=False")
    if reason := _why_no_recompute(batch):
        batch.notes += [
            f"activation checkpointing cannot be used: {reason}"
        ] * context.step.runs_backward
    elif not (profile.harmless and are_harmless(profile.effects)):
        # It may run out of memory too, and the step's side effects would then come twice.
        plans += [replace(plan, recompute=True, is_last_resort=True) for plan in plans or [usual]]
    else:
        recomputed = replace(usual, recompute=True)
        rival = profile.seconds.get(recomputed.key, ())
        own = profile.seconds.get(plans[0].key, ()) if plans else ()
        is_slower = len(rival) >= _TIMED_BATCHES and (len(own) < 2 or min(own) < min(rival))
        combined = [replace(plan, recompute=True) for plan in plans]
        plans = [*plans, recomputed] if is_slower else [recomputed, *plans]
        plans += combined
    if profile.is_compiled and context.offloader is not None:
        # A compiled kernel allocates unseen by the operators' mode.
        plans.append(replace(usual, offload=True, eager=True))
    return plans


def _why_no_recompute(batch: Situation) -> str | None:
    step, profile = batch.context.step, batch.context.profile
    if not batch.context.options.recompute or not step.runs_backward:
        return "recompute=False"
    if profile.is_compiled:
        return "it would recompile the model, which changes its dropout masks"
    if reason := why_not_twice(profile.effects, profile):
        return reason
    if has_cudnn_dropout(step.module):
        return "cuDNN's recurrent layers would draw other dropout masks"
    if not find_blocks(step.module):
        return "it needs repeated blocks in a Sequential or ModuleList that do not use it already"
    return profile.why_no_recompute


def _most_frugal(batch: Situation) -> Plan:
    """The whole plan that needs the least memory, of those that have not raised."""
    refused = {
        failure.plan.key
        for failure in batch.failures
        if failure.reason and not failure.plan.is_split
    }
    plans = [plan for plan in _whole_plans(batch) if plan.key not in refused]
    return max(
        plans, key=lambda plan: (plan.offload, plan.eager, plan.recompute), default=batch.usual
    )
