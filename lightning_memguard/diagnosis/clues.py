"""Lines that are no memory error, but tell something about the whole log."""

from lightning_memguard.diagnosis.formats import Format


def _clue(*patterns: str) -> Format:
    # As an echo it can overlap a memory error, and does not cut that error's sizes off.
    return Format("clue", "unknown", patterns, echo=True)


MEMGUARD = _clue(r"\[memguard[\],]", "lightning_memguard/?(callbacks|r?ecovery|t?rainer)")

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

# Failures that people take for a lack of memory, with one line on where to look.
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
}

CLUES = (MEMGUARD, *SCHEDULERS, *POINTERS)
