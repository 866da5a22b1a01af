"""The known memory errors, and the errors that only look like them.

Patterns run on squeezed text (see `log_text`): lower case, with no blanks or line breaks, so that
it does not matter where a terminal wrapped a message. The blanks below are for the reader only.
A pattern is tried only on text that holds all its words outside groups. Give it one that is rare
in a healthy log: `memory` alone makes every training log slow to read.
"""

from lightning_memguard.diagnosis.clues import CLUES
from lightning_memguard.diagnosis.device_formats import DEVICE_FORMATS
from lightning_memguard.diagnosis.formats import known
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
        "memory allocation fail",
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

# Clues are first, so that an error which starts at the same place does not hide one.
FORMATS = CLUES + DEVICE_FORMATS + HOST_FORMATS + _ANYWHERE + _LOOK_ALIKES
