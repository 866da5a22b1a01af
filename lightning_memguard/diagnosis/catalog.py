"""The known memory errors, the errors that only look like them, and other clues in a log.

Patterns run on squeezed text (see `log_text`): lower case, with no blanks or line breaks, so that
it does not matter where a terminal wrapped a message. The blanks below are for the reader only.
A pattern is tried only on text that holds all its words outside groups. Give it one that is rare
in a healthy log: `memory` alone makes every training log slow to read.
"""

from lightning_memguard.diagnosis.device_formats import DEVICE_FORMATS
from lightning_memguard.diagnosis.formats import Format, known
from lightning_memguard.diagnosis.host_formats import HOST_FORMATS

_ANYWHERE = (
    known(
        "overflow",
        "unknown",
        "storage size calculation overflowed",
        r"alloc_cpu\(\) seems to have been called with",
        r"array is too big; arr\.size",  # NumPy
    ),
    # The last resort, for the wordings of other libraries.
    known(
        "unplaced",
        "unknown",
        r"(failed|unable|tried) to allocate [\d.]+ (bytes|[kmgt]i?b)",
        "(failed to|unable to|could not|can.?t) allocate memory",
        "(failed|unable) to allocate (the|enough|device|host) memory",
        "could not allocate (the|enough|device|host) memory",
        r"could not allocate tensor with \d+ bytes",
        "memory allocation fail (?!ed with oom on device)",
        "insufficient (graphics?|gpu|video|device) memory",
        "not enough (graphics?|gpu|video|device) memory",
        "allocatememory failed",
        "error: (out of|not enough|insufficient) memory",
        "^out of memory[.!]?$",
        echo=True,
    ),
)

# Each of these explains a doubtful message in the same log. After the first kind, CUDA is dead.
_LOOK_ALIKES = (
    known(
        "look_alike",
        "cuda",
        "illegal (memory access|instruction) was",
        "device-side assert triggered",
        "unspecified launch failure",
        "launch timed out",
        ": misaligned address",
        "uncorrectable (ecc|nvlink) error",
        "memory access fault by gpu",
        r"thread: \[[\d,]+\] assertion",
    ),
    known(
        "look_alike",
        "cpu",
        "killed by signal: (segm|abort|term|float|illegal|hangup|interr)",
        "segmentation fault encountered",
        "finished its bootstrapping phase",
    ),
)


def _clue(*patterns: str) -> Format:
    """A line that is no memory error, but says something about the whole log."""
    # As an echo it can overlap a memory error, and does not cut that error's sizes off.
    return Format("clue", "unknown", patterns, echo=True)


MEMGUARD = _clue(r"\[memguard[\],]", "lightning_memguard/?(callbacks|r?ecovery|t?rainer)")
NOT_EXPANDABLE = _clue("expandable_segments not supported on this platform")

# With the line that asks each system for more memory.
SCHEDULERS = {
    _clue(
        "slurmstepd",
        "srun: (error|job step)",
        "/slurm(/uid_|d/job)",
        r"detected \d+ oom[-_]kill event",
        "exceeded (job|step) memory limit",
        r"task \d+: out of memory",
        "have been oom killed",
        "killed by the cgroup out-of-memory handler",
        "state: out_of_memory",
    ): (
        "#SBATCH --mem=64G  # ask Slurm for more; "
        "sacct -j JOBID -o State,ReqMem,MaxRSS shows what the job had and used"
    ),
    _clue("kubepods", "low on resource: memory", 'oomkilled (?!"?:)'): (
        "resources: {requests: {memory: 64Gi}, limits: {memory: 64Gi}}  # ask Kubernetes for "
        "more, in the container's spec; a /dev/shm in memory counts against it"
    ),
    _clue('oomkilled "?: true'): "docker run --memory=64g ...  # raise the container's limit",
}

# Lines that people take for a lack of memory, with one line on where to look.
POINTERS = {
    _clue(
        "watchdog caught collective operation timeout",
        r"timed out waiting \d+ ms for (recv|send) operation",  # Gloo
        "failed to pass monitoredbarrier",
    ): (
        "A collective timed out, which is no memory error: another rank died, hangs or has fewer "
        "batches, so read each rank's log for an earlier error."
    ),
    _clue("too many open files", "received 0 items of ancdata"): (
        "File descriptors ran out, which is no memory error: raise ulimit -n, and clone() the "
        "tensors that you keep from a DataLoader's batches."
    ),
    _clue("memory (allocation|mapping) failed with oom on device"): (
        "This is a warning, and no error: the GPU was full for a moment, so torch emptied its "
        "cache and tried again."
    ),
}

# Clues are first, so that an error which starts at the same place does not hide one.
_CLUES = (MEMGUARD, NOT_EXPANDABLE, *SCHEDULERS, *POINTERS)
FORMATS = _CLUES + DEVICE_FORMATS + HOST_FORMATS + _ANYWHERE + _LOOK_ALIKES
