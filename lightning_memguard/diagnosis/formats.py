"""What a known message is, and the messages that are no memory errors. `catalog` has the others.

A format has one pattern for the opening of each spelling. Patterns run on squeezed text (see
`log_text`), so their blanks are for the reader only. A pattern is tried only on text that holds all
its words outside groups. Give it one that is rare in a healthy log: `memory` alone is slow.
"""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Format:
    """One kind of message. No two are equal, so a table's rows cannot replace each other."""

    kind: str  # A key of `causes.KINDS` or of `CLUES`, or "look_alike".
    device: str = "unknown"
    retry_safe: bool = False  # Whether a step that raised it can run again in the same process.
    doubt: str | None = None  # What else it can mean.
    echo: bool = False  # Whether it can be a part of a better message, or repeat one.

    @property
    def has_own_traceback(self) -> bool:
        """False for another process's trouble, which is raised wherever this one is."""
        return self.kind not in ("worker_killed", "job_killed", "shm_full", "look_alike", *CLUES)

    @property
    def on_host(self) -> bool:
        return self.device in ("cpu", "shm")


# Each of these explains a doubtful message in the same log. After the first kind, CUDA is dead.
LOOK_ALIKES = {
    Format("look_alike", "cuda"): [
        "illegal (memory access|instruction) was",
        "device-side assert triggered",
        "unspecified launch failure",
        "launch timed out",
        ": misaligned address",
        "uncorrectable (ecc|nvlink) error",
        "memory access fault by gpu",
        r"thread: \[[\d,]+\] assertion",
    ],
    Format("look_alike", "cpu"): [
        "killed by signal: (segm|abort|term|float|illegal|hangup|interr)",
        "segmentation fault encountered",
        "finished its bootstrapping phase",
    ],
}

# Lines that say something about the whole log.
CLUES = {
    "memguard": [r"\[memguard[\],]", "lightning_memguard/?(callbacks|r?ecovery|t?rainer)"],
    "not_expandable": ["expandable_segments not supported on this platform"],
    "slurm": [
        "slurmstepd",
        "srun: (error|job step)",
        "/slurm(/uid_|d/job)",
        r"detected \d+ oom[-_]kill event",
        "exceeded (job|step) memory limit",
        r"task \d+: out of memory",
        "have been oom killed",
        "killed by the cgroup out-of-memory handler",
        "state: out_of_memory",
    ],
    "kubernetes": ["kubepods", "low on resource: memory", 'oomkilled (?!"?:)'],
    "docker": ['oomkilled "?: true'],
    "timeout": [
        "watchdog caught collective operation timeout",
        r"timed out waiting \d+ ms for (recv|send) operation",  # Gloo
        "failed to pass monitoredbarrier",
    ],
    "descriptors": ["too many open files", "received 0 items of ancdata"],
    "cache_flush": ["memory (allocation|mapping) failed with oom on device"],
}
