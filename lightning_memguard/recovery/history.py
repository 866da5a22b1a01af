"""What has been tried on one batch."""

from collections.abc import Mapping
from typing import Any

from lightning_memguard.recovery.errors import describe
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Cause, Failure, RecoveryResult, Unavailable


class History:
    """The engine's notes while it retries a batch. They end up in the ``RecoveryResult``.

    Args:
        first_plan: The plan that the batch begins with.
        dropped: The fallbacks that have raised on earlier batches, with the reason.

    Attributes:
        failures: The attempts that have not finished the batch.
        used: The fallbacks that have proposed a plan.
        dropped: Those that get no further turn.
        unavailable: For each fallback that could not help, the latest reason.
    """

    def __init__(self, first_plan: Plan, dropped: Mapping[str, str]) -> None:
        self.first_plan = first_plan
        self.failures: list[Failure] = []
        self.used: list[str] = []
        self.dropped = dict(dropped)
        self.unavailable = {name: Unavailable(reason) for name, reason in dropped.items()}
        self._errors: dict[str, str] = {}
        self._tried: list[str] = []
        self._proposed: str | None = None

    def has_tried(self, plan: Plan) -> bool:
        """Whether this very plan has failed, or was expected to."""
        return any(failure.plan == plan for failure in self.failures)

    def take(self, fallback: str, words: str) -> None:
        """Note the fallback whose plan comes next."""
        self.used.append(fallback)
        self.unavailable.pop(fallback, None)
        self._proposed = words

    def note_run(self) -> None:
        """Note that the latest plan has really run."""
        if self._proposed is not None:
            self._tried.append(self._proposed)

    def add(self, failure: Failure) -> None:
        """Note an attempt. If it raised an error of its own, its fallback is dropped."""
        self.failures.append(failure)
        if failure.cause is Cause.ERROR and failure.error is not None and self.used:
            reason = f"{self._proposed} raised {describe(failure.error)}"
            self._errors[self.used[-1]] = reason
            self.drop(self.used[-1], Unavailable(reason))

    def drop(self, fallback: str, why: Unavailable) -> None:
        """Give a fallback no further turn."""
        self.dropped[fallback], self.unavailable[fallback] = why.reason, why

    def dropped_for_errors(self) -> dict[str, str]:
        """The fallbacks that have raised on this batch."""
        return self._errors

    def last_shortage(self) -> Failure:
        """The latest attempt that lacked memory, under fallbacks that have not been dropped."""
        shortages = [
            failure
            for failure in self.failures
            if failure.cause in (Cause.MEMORY, Cause.EXPECTED)
            and not failure.plan.enabled & self.dropped.keys() - self.first_plan.enabled
        ]
        return shortages[-1] if shortages else self.failures[0]

    def result(self, output: Any, plan: Plan | None) -> RecoveryResult:
        """The batch's result, so far without what its last attempt has done."""
        obstacles = [Unavailable(f.obstacle) for f in self.failures if f.obstacle is not None]
        return RecoveryResult(
            output,
            plan,
            failures=tuple(self.failures),
            tried=tuple(dict.fromkeys(self._tried)),
            unavailable=tuple(dict.fromkeys([*obstacles, *self.unavailable.values()])),
        )
