"""The known memory errors, and the errors that only look like them.

Patterns run on squeezed text (see `log_text`): lower case, with no blanks or line breaks, so that
it does not matter where a terminal wrapped a message. The blanks below are for the reader only.
A pattern that starts with plain text is searched ten times faster than one that does not.
"""

from lightning_memguard.diagnosis.formats import Device, Format, Kind


def _format(
    kind: Kind,
    device: Device,
    *patterns: str,
    retry: bool = False,
    doubt: str | None = None,
    echo: bool = False,
) -> Format:
    return Format(kind, device, patterns, retry, doubt, echo)


_MISMATCH = "a torch build that does not match the GPU or its CUDA libraries"
_EARLIER = "an earlier kernel that failed, or a mismatch of CUDA libraries"

_DEVICE = (
    _format(
        "allocator",
        "cuda",
        "cuda out of memory",
        r"allocation on device \d* would exceed allowed",
        retry=True,
    ),
    _format("allocator", "hip", "hip out of memory", retry=True),
    _format("allocator", "xpu", "xpu out of memory", retry=True),
    _format(
        "allocator",
        "mps",
        "mps backend out of memory",
        r"invalid buffer size: (?=[\d.]+ [gt]i?b)",
        retry=True,
    ),
    # What is left of a message that a paste, or some releases of torch, cut short.
    _format(
        "allocator",
        "cuda",
        r"tried to allocate [\d.]+ [kmg]ib [.(] gpu \d",
        r"^torch\.(cuda\.)?outofmemoryerror",
        "outofmemoryerror: allocation on device",
        "message: allocation on device$",
        "^allocation on device$",
        retry=True,
        echo=True,
    ),
    _format("pinned", "cuda", r"\.pin_memory\( .{0,120}? cuda error: out of memory"),
    _format("nccl", "cuda", r"cuda failure \d* '?out of memory"),
    _format("nccl", "cuda", "failed to cuda [cm]alloc", echo=True),
    _format("nccl", "hip", r"hip failure:? \d* '?out of memory"),
    _format(
        "driver",
        "cuda",
        r"cuda (driver|runtime)? error (\(?2\)?)?:? out of memory",
        r"triton error \[cuda\]: out of memory",
        "cu(dnn|sparse|solver)_status_alloc_failed",
        "cudnn_status_[a-z_]{0,24}allocation_failed",
        "cufft_alloc_failed",
        "curand_status_allocation_failed",
        retry=True,
    ),
    _format(
        "driver",
        "cuda",
        r"out of memory allocating [\d,]+ bytes \(allocated so far",  # CuPy
        "oom when allocating tensor",  # TensorFlow
        "resource_exhausted: out of memory",  # XLA
        r"cudasuccess \(2 vs\. 0\) out of memory",
    ),
    _format(
        "driver",
        "cuda",
        "cuda_error_out_of_memory",
        "_status_out_of_memory",
        r"device memory \(out of memory\)",
        # Extensions word CUDA's error 2 as they please.
        "cuda [^,]{0,30}? (err|fail) [^,]{0,30}? [:)2] out of memory",
        "cudaerrormemoryallocation",
        "cudamalloc .{0,200}? [:(] out of memory",
        echo=True,
    ),
    _format("driver", "cuda", "cublas_status_alloc_failed", retry=True, doubt=_EARLIER),
    _format(
        "driver",
        "cuda",
        "unable to find a valid cudnn algorithm",
        "unable to find an engine to execute",
        retry=True,
        doubt=_MISMATCH,
    ),
    _format(
        "driver",
        "cuda",
        "cu(blas|dnn)_status_not_initialized",
        "cu(solver|dnn)_status_internal_error",
        "cufft_internal_error",
        doubt=_EARLIER,
    ),
    _format(
        "nvml",
        "cuda",
        "nvml_success == r internal assert failed .{0,200}? cudacachingallocator",
        retry=True,
        doubt="a driver that does not match its NVML library",
    ),
    _format(
        "driver",
        "hip",
        "hip error: (out of memory|hiperroroutofmemory)",
        "hip[a-z]{3,6}_(status_)?alloc_failed",
        "miopenstatusallocfailed",
        retry=True,
    ),
    _format("driver", "hip", "hiperroroutofmemory", echo=True),
    _format("driver", "hip", "hsa_status_error_out_of_resources", doubt="a lack of queues"),
    # Level Zero's errors leave the device unusable, unlike those of torch's own allocator.
    _format("driver", "xpu", "_error_out_of_device_memory"),
    _format("driver", "xpu", "_error_out_of_resources", doubt="a driver fault"),
    _format("driver", "mps", "callbackerroroutofmemory"),
)

_HOST = (
    _format(
        "host",
        "cpu",
        "defaultcpuallocator: (can|not enough memory)",
        "torch: not enough memory",
        r"unable to allocate (?=[\d.]+ [a-z]{3,5} for an array|array with)",  # NumPy
        retry=True,
    ),
    _format(
        "host",
        "cpu",
        "std::bad_alloc",
        "error: bad allocation",
        retry=True,
        doubt="a compiled extension that does not match torch",
    ),
    _format(
        "host",
        "cpu",
        r"\[errno 12\]",
        r"\(os error 12\)",
        r"\[winerror (8|14)\]",
        r"-4: insufficient memory\)",  # OpenCV
        r"alloc of size \d+ failed",  # Arrow
        r"memory allocation of \d+ bytes failed",  # Rust
        "_error_out_of_host_memory",
    ),
    _format("host", "cpu", "^memoryerror:", "^memoryerror$", retry=True, echo=True),
    _format("host", "cpu", "cannot allocate memory (?!in static tls)", echo=True),
    _format("paging_file", "cpu", "winerror 1455", "os error 1455", "error code: <1455>"),
    _format("paging_file", "cpu", "paging file is too small", echo=True),
    _format("worker_killed", "cpu", "killed by signal: killed"),
    _format(
        "worker_killed",
        "cpu",
        r"dataloader worker \(pid\(s\) [\d,]+\) exited unexpectedly",
        doubt="full shared memory, a crash in the dataset's code, or a missing __main__ guard",
        echo=True,
    ),
    _format(
        "job_killed",
        "cpu",
        "out of memory: kill(ed)? process",  # the kernel
        r"detected \d+ oom[-_]kill event",  # Slurm
        "exceeded (job|step) memory limit",
        "term_memlimit",  # LSF
        "node running low on memory",  # Ray
        "using all available ram",  # Colab
        "allocate more memory than is available",  # Kaggle
    ),
    _format(
        "job_killed",
        "cpu",
        r"task \d+: out of memory",
        "invoked oom-killer",
        'oomkilled (?!"?: false)',  # Kubernetes, Docker
        echo=True,
    ),
    _format(
        "job_killed",
        "cpu",
        r"exit code [:=]? (137|-9)(?!\d)",
        r"return code [:=]? -9(?!\d)",
        "exited with code 137",
        r"signal 9 \(sigkill\)",
        "with signal sigkill",
        r"signals\.sigkill: 9",
        "killed (?<=[0-9]killed) (python|torchrun|accelerate)",
        "^killed(: 9)?$",
        doubt="a kill by a person, a scheduler or a time limit",
        echo=True,
    ),
    _format(
        "shm_full",
        "shm",
        "killed by signal: bus error",
        r"unable to allocate shared memory \(shm\)",
        "unable to (write to|resize) file </torch_",
        "error while (creating|attaching to) shared memory segment",  # NCCL
        "failed to extend /dev/shm/nccl",
    ),
    _format(
        "shm_full", "shm", "bus error encountered in worker", "are out of shared memory", echo=True
    ),
    _format("shm_mapping", "shm", r"unable to mmap \d+ bytes from file <(/torch_|filename not)"),
)

# Each of these explains a doubtful message in the same log. After the first kind, CUDA is dead.
_LOOK_ALIKES = (
    _format(
        "look_alike",
        "cuda",
        "illegal (memory access|instruction) was",
        "device-side assert triggered",
        "unspecified launch failure",
        "launch timed out",
        ": misaligned address",
        "uncorrectable (ecc|nvlink) error",
        r"thread: \[[\d,]+\] assertion",
    ),
    _format(
        "look_alike",
        "cpu",
        "killed by signal: (segm|abort|term|float|illegal|hangup|interr)",
        "segmentation fault encountered",
        "finished its bootstrapping phase",
    ),
)

FORMATS = _DEVICE + _HOST + _LOOK_ALIKES
