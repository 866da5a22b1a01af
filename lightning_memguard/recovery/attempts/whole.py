"""Runs the whole batch: the first time as the loop would, and later alone, under fallbacks."""

from typing import Any

from lightning_memguard.recovery.attempts.attempt import Attempt, Completed


def run_as_usual(attempt: Attempt, batch: Any, outputs: list[Any]) -> Completed:
    """The first attempt, and the only one in a healthy run.

    Args:
        attempt: The attempt.
        batch: The loop's own batch.
        outputs: Gets the step's output, whose graph shows DDP how far a failed backward came.
    """
    step, gradient = attempt.step, attempt.gradient
    with step.logs.passing(), attempt.around_forward():
        outputs.append(step.forward(batch))
    if not step.runs_backward:
        return Completed(outputs[0], None)
    loss = attempt.run_hooks(step.loss(outputs[0]))
    if loss is None:
        return Completed(outputs[0], None)
    if attempt.options.max_skipped_batches and not step.sync.is_reducing():
        # Should the batch be skipped, no part of its gradient may be among the earlier ones.
        gradient.set_aside(step.parameters(), None)
        step.backward(loss)
        gradient.put_back(keep_new=True)
    else:
        gradient.backward_in_place(loss)
    return Completed(outputs[0], loss)


def run_alone(attempt: Attempt) -> Completed:
    """Any later attempt on the whole batch, which the other ranks must not notice."""
    step, gradient, scale = attempt.step, attempt.gradient, attempt.plan.loss_scale
    batch, has_run_hooks = attempt.transaction.batch.again(), attempt.transaction.has_run_hooks
    with step.sync.alone(step.parameters()) as parameters:
        with step.logs.holding() as logs, step.sync.no_collectives(), attempt.around_forward():
            output = step.forward(batch)
        step.sync.before_logs()
        step.logs.send(logs)
        if not step.runs_backward:
            return Completed(output, None)
        loss = attempt.run_hooks(step.loss(output))
        has_overflowed = False
        if loss is not None:
            gradient.set_aside(parameters, attempt.gradient_store())
            gradient.backward(loss, scale)
            gradient.rescale(1 / scale)
            has_overflowed = scale != 1 and not gradient.is_finite()
            gradient.put_back(keep_new=True)
    if has_run_hooks:
        attempt.transaction.redo_hooks()
    return Completed(output, loss, has_overflowed=has_overflowed)
