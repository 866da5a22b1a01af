"""The type of the catalog's rows."""

from dataclasses import dataclass
from typing import Any, Literal

Device = Literal["cuda", "hip", "mps", "xpu", "cpu", "shm", "unknown"]
ErrorKind = Literal[
    "allocator",  # torch's own device allocator, which reports sizes
    "driver",  # a driver or a library that allocates beside it
    "nccl",
    "nvml",
    "host",
    "pinned",
    "paging_file",
    "worker_killed",
    "job_killed",
    "shm_full",
    "shm_mapping",
    "overflow",  # a size that no integer holds
    "unplaced",  # says neither whose memory it is nor who asked
    "look_alike",
    "clue",  # no error, but says something about the run
]


@dataclass(frozen=True)
class Format:
    """One kind of message that says that memory ran out.

    Attributes:
        patterns: Each finds the opening of one spelling of the message.
        retry_safe: Whether a step that raised it can be run again in the same process.
        doubt: What else the message can mean. None if it always means memory.
        echo: Whether it only repeats a better message about the same memory, if there is one.
    """

    kind: ErrorKind
    device: Device
    patterns: tuple[str, ...] = ()
    retry_safe: bool = False
    doubt: str | None = None
    echo: bool = False

    @property
    def has_own_traceback(self) -> bool:
        """False for another process's trouble, which is raised wherever this one is."""
        return self.kind not in ("worker_killed", "job_killed", "shm_full", "look_alike", "clue")

    @property
    def on_host(self) -> bool:
        return self.device in ("cpu", "shm")


def known(kind: ErrorKind, device: Device, *patterns: str, **traits: Any) -> Format:
    """A row of the catalog."""
    return Format(kind, device, patterns, **traits)
