"""The known memory errors, and the errors that only look like them.

Patterns run on squeezed text (see `log_text`): lower case, with no blanks or line breaks, so that
it does not matter where a terminal wrapped a message. The blanks below are for the reader only.
"""

import re
from dataclasses import dataclass
from typing import Literal

Device = Literal["cuda", "hip", "mps", "xpu", "cpu", "shm"]
Kind = Literal[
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
    "look_alike",
]


@dataclass(frozen=True)
class Format:
    """One way of saying that memory ran out.

    Attributes:
        kind: Decides the cause and the advice.
        device: Whose memory it is.
        pattern: Finds the message's opening.
        retry_safe: Whether a step that raised it can be run again in the same process.
        doubt: What else the message can mean. None if it always means memory.
        echo: Whether it only repeats a better message about the same memory, if there is one.
        starts_line: Whether it counts only at the start of a line.
        ends_line: Whether it counts only at the end of a line, or before a colon.
    """

    kind: Kind
    device: Device
    pattern: str
    retry_safe: bool = False
    doubt: str | None = None
    echo: bool = False
    starts_line: bool = False
    ends_line: bool = False

    @property
    def on_host(self) -> bool:
        return self.device in ("cpu", "shm")

    def compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern.replace(" ", ""))


_MISMATCH = "a torch build that does not match the GPU or its CUDA libraries"
_EARLIER = "an earlier kernel that failed, or a mismatch of CUDA libraries"
_ANY_KILL = "a kill by a person, a scheduler or a time limit"

_DEVICE = (
    Format("allocator", "cuda", "cuda out of memory", retry_safe=True),
    Format("allocator", "hip", "hip out of memory", retry_safe=True),
    Format("allocator", "xpu", "xpu out of memory", retry_safe=True),
    Format("allocator", "mps", "mps backend out of memory", retry_safe=True),
    Format("allocator", "mps", r"invalid buffer size: (?=[\d.]+ [gt]i?b)", retry_safe=True),
    Format("allocator", "cuda", r"allocation on device \d* would exceed allowed", retry_safe=True),
    # Some releases cut the async allocator's message short.
    Format("allocator", "cuda", "allocation on device", retry_safe=True, ends_line=True),
    Format("allocator", "cuda", r"tried to allocate [\d.]+ [kmg]ib [.(] gpu \d", echo=True),
    Format("allocator", "cuda", r"torch\.(cuda\.)?outofmemoryerror", echo=True, starts_line=True),
    Format("pinned", "cuda", r"\.pin_memory\( .{0,120}? cuda error: out of memory"),
    Format("nccl", "cuda", r"cuda failure \d* '?out of memory"),
    Format("nccl", "cuda", "failed to cuda (calloc|malloc)", echo=True),
    Format("nccl", "hip", r"hip failure:? \d* '?out of memory"),
    Format("driver", "cuda", r"cuda (driver|runtime)? error (\(?2\)?)?:? out of memory", True),
    Format("driver", "cuda", r"triton error \[cuda\]: out of memory", retry_safe=True),
    Format("driver", "cuda", "cuda_error_out_of_memory|cudaerrormemoryallocation", echo=True),
    Format("driver", "cuda", "cudamalloc .{0,60}? out of memory", echo=True),
    Format("driver", "cuda", r"out of memory allocating [\d,]+ bytes \(allocated so far"),
    Format("driver", "cuda", "oom when allocating tensor|resource_exhausted: out of memory"),
    Format("driver", "hip", "hip error: (out of memory|hiperroroutofmemory)", retry_safe=True),
    Format("driver", "hip", "(hip|roc)[a-z]{3,6}_(status_)?alloc_failed", retry_safe=True),
    Format("driver", "hip", "miopenstatusallocfailed", retry_safe=True),
    Format("driver", "hip", "hiperroroutofmemory", echo=True),
    Format("driver", "hip", "hsa_status_error_out_of_resources", doubt="a lack of queues"),
    Format("driver", "xpu", "_error_out_of_device_memory", retry_safe=True),
    Format("driver", "xpu", "(pi|ur_result)_error_out_of_resources", doubt="a driver fault"),
    Format("driver", "mps", "callbackerroroutofmemory"),
    Format("driver", "cuda", "cu(dnn|sparse|solver)_status_alloc_failed", retry_safe=True),
    Format("driver", "cuda", "cudnn_status_[a-z_]{0,24}allocation_failed", retry_safe=True),
    Format("driver", "cuda", "cufft_alloc_failed|curand_status_allocation_failed", True),
    Format("driver", "cuda", "cublas_status_alloc_failed", retry_safe=True),
    Format("driver", "cuda", "unable to find a valid cudnn algorithm", True, _MISMATCH),
    Format("driver", "cuda", "unable to find an engine to execute", True, _MISMATCH),
    Format("driver", "cuda", "cu(blas|dnn)_status_not_initialized", doubt=_EARLIER),
    Format("driver", "cuda", "cu(solver|dnn)_status_internal_error", doubt=_EARLIER),
    Format("driver", "cuda", "cufft_internal_error", doubt=_MISMATCH),
    Format(
        "nvml",
        "cuda",
        "nvml_success == r internal assert failed .{0,200}? cudacachingallocator",
        retry_safe=True,
        doubt="a driver that does not match its NVML library",
    ),
)

_HOST = (
    Format("host", "cpu", "defaultcpuallocator: (can|not enough memory)", retry_safe=True),
    Format("host", "cpu", r"\$ torch: not enough memory", retry_safe=True),
    Format(
        "host", "cpu", r"unable to allocate (?=[\d.]+ [a-z]{3,5} for an array|array with)", True
    ),
    Format("host", "cpu", "std::bad_alloc|error: bad allocation", True, "mismatched extensions"),
    Format("host", "cpu", "memoryerror", True, echo=True, starts_line=True, ends_line=True),
    Format("host", "cpu", r"\[errno 12\]|\(os error 12\)"),
    Format("host", "cpu", "cannot allocate memory (?!in static tls)", echo=True),
    Format("host", "cpu", r"\(-4: insufficient memory\)|alloc of size \d+ failed"),
    Format("host", "cpu", r"memory allocation of \d+ bytes failed|_error_out_of_host_memory"),
    Format("host", "cpu", r"\[winerror (8|14)\]"),
    Format("paging_file", "cpu", r"winerror 1455|os error 1455|error code: <1455>"),
    Format("paging_file", "cpu", "paging file is too small", echo=True),
    Format("worker_killed", "cpu", "killed by signal: killed"),
    Format(
        "worker_killed",
        "cpu",
        r"dataloader worker \(pid\(s\) [\d,]+\) exited unexpectedly",
        doubt="a crash in the dataset's code, or a script with no __main__ guard",
        echo=True,
    ),
    Format("job_killed", "cpu", r"detected \d+ oom[-_]kill event|exceeded (job|step) memory limit"),
    Format("job_killed", "cpu", r"out of memory: kill(ed)? process|(?<!\")oomkilled (?!\"?:false)"),
    Format("job_killed", "cpu", r"oomkilled\": true|term_memlimit|node running low on memory"),
    Format("job_killed", "cpu", "using all available ram|allocate more memory than is available"),
    Format("job_killed", "cpu", r"task \d+: out of memory|invoked oom-killer", echo=True),
    Format(
        "job_killed",
        "cpu",
        r"exitcode: -9 \(|signal 9 \(sigkill\)|with signal sigkill|signals\.sigkill: 9"
        r"|(exit|with|return) code [:=]? (137|-9)|\d killed (python|torchrun|accelerate|cuda_)",
        doubt=_ANY_KILL,
        echo=True,
    ),
    Format(
        "job_killed", "cpu", "killed", doubt=_ANY_KILL, echo=True, starts_line=True, ends_line=True
    ),
    Format("shm_full", "shm", "killed by signal: bus error|bus error encountered in worker"),
    Format("shm_full", "shm", r"unable to allocate shared memory \(shm\)"),
    Format("shm_full", "shm", "unable to (write to|resize) file </torch_"),
    Format("shm_full", "shm", "error while (creating|attaching to) shared memory segment"),
    Format("shm_full", "shm", r"failed to extend /dev/shm/nccl"),
    Format("shm_full", "shm", "workers are out of shared memory", echo=True),
    Format("shm_mapping", "shm", r"unable to mmap \d+ bytes from file <(/torch_|filename not)"),
)

# Each of these explains a doubtful message near it, and after the first kind the context is dead.
_LOOK_ALIKES = (
    Format(
        "look_alike",
        "cuda",
        "an illegal (memory access|instruction) was|device-side assert triggered"
        "|unspecified launch failure|launch timed out|error: misaligned address"
        r"|uncorrectable (ecc|nvlink) error|assertion [^;]{0,120}? failed\. .{0,40}? block: \[",
    ),
    Format("look_alike", "cpu", "killed by signal: (segm|abort|term|float|illegal|hangup|interr)"),
    Format("look_alike", "cpu", "segmentation fault encountered|finished its bootstrapping phase"),
)

FORMATS = _DEVICE + _HOST + _LOOK_ALIKES

# Whatever a pattern matches holds one of these. Looking for them is far cheaper than the patterns,
# and most of a log has none.
CUES = (
    *(
        "outofmemory",
        "_out_of_",
        "memoryerror",
        "allocat",
        "alloc_",
        "_alloc",
        "allocof",
        "allocfailed",
    ),
    *("failedtocuda", "_status_", "cufft_", "unableto", "invalidbuffer", "errno12", "error12"),
    *("winerror", "1455", "pagingfile", "kill", "unexpected", "memorylimit", "memlimit"),
    *("enoughmemory", "insufficientmemory", "lowonmemory", "availableram", "sharedmemory"),
    *("dev/shm", "code", "illegal", "assert", "launch", "misaligned", "uncorrectable"),
    *("bootstrapping", "encountered"),
)
