"""Complete messages in the formats that torch and its neighbours print, with made-up numbers."""

from typing import NamedTuple

from lightning_memguard.units import GIB, KIB, MIB

_OLD_TAIL = (
    " If reserved memory is >> allocated memory try setting max_split_size_mb to avoid "
    "fragmentation.  See documentation for Memory Management and PYTORCH_CUDA_ALLOC_CONF"
)
_NEW_TAIL = (
    " If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF="
    "expandable_segments:True to avoid fragmentation.  See documentation for Memory Management  "
    "(https://pytorch.org/docs/stable/notes/cuda.html#environment-variables)"
)
_ASYNC_TAIL = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call, so the "
    "stacktrace below might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
    "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
)


def old(asked, total, allocated, free, reserved, allowed=None):
    cap = f"{allowed} allowed; " if allowed else ""
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {asked} (GPU 0; {total} total "
        f"capacity; {allocated} already allocated; {free} free; {cap}{reserved} reserved in total "
        f"by PyTorch){_OLD_TAIL}"
    )


def new(asked, total, free, allocated, cached, middle="", device="CUDA"):
    return (
        f"torch.OutOfMemoryError: {device} out of memory. Tried to allocate {asked}. GPU 1 has a "
        f"total capacity of {total} of which {free} is free. {middle}Of the allocated memory "
        f"{allocated} is allocated by PyTorch, and {cached} is reserved by PyTorch but "
        f"unallocated.{_NEW_TAIL}"
    )


def own(size):
    return f"Including non-PyTorch memory, this process has {size} memory in use. "


def pooled(allocated, asked, total, free, limit="17179869184.00 GiB"):
    return (
        "torch.OutOfMemoryError: Allocation on device 2 would exceed allowed memory. (out of "
        f"memory)\nCurrently allocated     : {allocated}\nRequested               : {asked}\n"
        f"Device limit            : {total}\nFree (according to CUDA): {free}\nPyTorch limit (set "
        f"by user-supplied memory fraction)\n                        : {limit}"
    )


def mps(allocated, other, allowed, asked):
    return (
        f"RuntimeError: MPS backend out of memory (MPS allocated: {allocated}, other allocations: "
        f"{other}, max allowed: {allowed}). Tried to allocate {asked} on private pool. Use "
        "PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 to disable upper limit for memory allocations (may "
        "cause system failure)."
    )


def cpu(size):
    return (
        "RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: can't "
        f"allocate memory: you tried to allocate {size} bytes. Error code 12 (Cannot allocate "
        "memory)"
    )


class Sample(NamedTuple):
    text: str
    cause: str
    device: str = "cuda"
    requested: float | None = None
    ambiguous: bool = False


SAMPLES = {
    "too large": Sample(
        new("1.50 GiB", "24.00 GiB", "512.00 MiB", "22.25 GiB", "256.00 MiB", own("23.25 GiB")),
        "too_large",
        requested=1.5 * GIB,
    ),
    "too large, old": Sample(
        old("96.00 MiB", "8.00 GiB", "7.00 GiB", "0 bytes", "7.25 GiB"),
        "too_large",
        requested=96 * MIB,
    ),
    "too large, older": Sample(
        "RuntimeError: CUDA out of memory. Tried to allocate 512.00 KiB (GPU 3; 11.00 GiB total "
        "capacity; 10.25 GiB already allocated; 128.00 KiB free; 64.00 MiB cached)",
        "too_large",
        requested=512 * KIB,
    ),
    "larger than the device": Sample(
        old("30.00 GiB", "16.00 GiB", "1.00 GiB", "14.00 GiB", "1.25 GiB"),
        "too_large",
        requested=30 * GIB,
    ),
    "nearly the whole device": Sample(
        new("6.50 GiB", "8.00 GiB", "8.00 GiB", "0 bytes", "0 bytes", device="XPU"),
        "too_large",
        "xpu",
        6.5 * GIB,
    ),
    "a little free is none": Sample(
        old("20.00 MiB", "12.00 GiB", "10.50 GiB", "180.00 MiB", "10.75 GiB"),
        "too_large",
        requested=20 * MIB,
    ),
    "itself, by a host pid": Sample(
        new(
            *("2.00 GiB", "40.00 GiB", "1.00 GiB", "38.00 GiB", "128.00 MiB"),
            "Process 4107 has 39.00 GiB memory in use. ",
        ),
        "too_large",
        requested=2 * GIB,
    ),
    "unknown share under WSL": Sample(
        new("1.00 GiB", "6.00 GiB", "0 bytes", "5.25 GiB", "64.00 MiB", own("17179869184.00 GiB")),
        "too_large",
        requested=GIB,
    ),
    "absurd": Sample(
        new("931.25 GiB", "24.00 GiB", "22.00 GiB", "1.00 GiB", "8.00 MiB"),
        "absurd_request",
        requested=931.25 * GIB,
    ),
    "over an exabyte": Sample(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.",
        "absurd_request",
        requested=2**60,
    ),
    "absurd on the host": Sample(cpu(4 * 10**12), "absurd_request", "cpu", 4 * 10**12),
    "fragmented": Sample(
        new("3.00 GiB", "48.00 GiB", "1.50 GiB", "34.00 GiB", "11.50 GiB", own("46.50 GiB")),
        "fragmentation",
        requested=3 * GIB,
    ),
    "fragmented, old": Sample(
        old("200.00 MiB", "16.00 GiB", "9.00 GiB", "50.00 MiB", "15.00 GiB"),
        "fragmentation",
        requested=200 * MIB,
    ),
    "fragmented, HIP": Sample(
        new("2.00 GiB", "64.00 GiB", "1.00 GiB", "40.00 GiB", "22.00 GiB", device="HIP"),
        "fragmentation",
        "hip",
        2 * GIB,
    ),
    "neighbour": Sample(
        new(
            *("256.00 MiB", "80.00 GiB", "32.00 MiB", "8.00 GiB", "128.00 MiB"),
            "Process 812 has 512.00 MiB memory in use. Process 9041 has 70.50 GiB memory in use. "
            + own("8.75 GiB"),
        ),
        "other_process",
        requested=256 * MIB,
    ),
    "neighbour, old": Sample(
        old("48.00 MiB", "12.00 GiB", "1.00 GiB", "8.00 MiB", "1.25 GiB"),
        "other_process",
        requested=48 * MIB,
    ),
    "another library": Sample(
        new("64.00 MiB", "24.00 GiB", "16.00 MiB", "2.00 GiB", "32.00 MiB", own("23.75 GiB")),
        "other_library",
        requested=64 * MIB,
    ),
    "capped": Sample(
        new(
            *("1.00 GiB", "24.00 GiB", "17.50 GiB", "5.50 GiB", "64.00 MiB"),
            own("6.25 GiB") + "6.00 GiB allowed; ",
        ),
        "process_cap",
        requested=GIB,
    ),
    "plenty free": Sample(
        old("32.00 MiB", "6.00 GiB", "400.00 MiB", "4.25 GiB", "420.00 MiB"),
        "host_memory",
        requested=32 * MIB,
    ),
    "plenty free under a cap": Sample(
        old("128.00 MiB", "16.00 GiB", "4.00 GiB", "10.00 GiB", "4.25 GiB", allowed="12.00 GiB"),
        "host_memory",
        requested=128 * MIB,
    ),
    "async": Sample(
        pooled("15.00 GiB", "800.00 MiB", "16.00 GiB", "0 bytes"), "too_large", requested=800 * MIB
    ),
    "async pool": Sample(
        pooled("28.00 GiB", "1.00 GiB", "40.00 GiB", "12.00 MiB"), "fragmentation", requested=GIB
    ),
    "async neighbour": Sample(
        pooled("3.00 GiB", "1.00 GiB", "40.00 GiB", "12.00 MiB"), "other_process", requested=GIB
    ),
    "async cap": Sample(
        pooled("7.50 GiB", "1.00 GiB", "40.00 GiB", "31.00 GiB", limit="8.00 GiB"),
        "process_cap",
        requested=GIB,
    ),
    "async, cut by torch": Sample("torch.OutOfMemoryError: Allocation on device ", "unknown"),
    "cut by torch": Sample(
        "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 72.00 MiB. GPU ",
        "unknown",
        requested=72 * MIB,
    ),
    "rejected": Sample(
        "torch.OutOfMemoryError: CUDA out of memory. Allocation was preemptively rejected",
        "unknown",
    ),
    "XPU without free": Sample(
        "RuntimeError: XPU out of memory. Tried to allocate 1.25 GiB (GPU 0; 16.00 GiB total "
        "capacity; 300.00 MiB already allocated; 300.00 MiB reserved in total by PyTorch)",
        "unknown",
        "xpu",
        1.25 * GIB,
    ),
    "MPS": Sample(
        mps("16.50 GB", "1.25 GB", "18.00 GB", "640.00 MB"), "too_large", "mps", 640 * MIB
    ),
    "virtual Mac": Sample(mps("0 bytes", "0 bytes", "8.00 GB", "512 bytes"), "unknown", "mps", 512),
    "Metal buffer": Sample(
        "RuntimeError: Invalid buffer size: 22.50 GB", "too_large", "mps", 22.5 * GIB
    ),
    "driver": Sample("RuntimeError: CUDA error: out of memory" + _ASYNC_TAIL, "unknown"),
    "driver, old": Sample(
        "RuntimeError: cuda runtime error (2) : out of memory at "
        "/pytorch/aten/src/THC/generic/THCStorage.cu:58",
        "unknown",
    ),
    "extension": Sample(
        "RuntimeError: scatter.cu 91\ncuda call failed with error 2 out of memory.", "unknown"
    ),
    "Triton": Sample("RuntimeError: Triton Error [CUDA]: out of memory", "unknown"),
    "HIP driver": Sample("RuntimeError: HIP error: out of memory", "unknown", "hip"),
    "Level Zero": Sample(
        "RuntimeError: level_zero backend failed with error: 39 "
        "(UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "unknown",
        "xpu",
    ),
    "cuDNN": Sample("RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "unknown"),
    "cuDNN algorithm": Sample(
        "RuntimeError: Unable to find a valid cuDNN algorithm to run convolution",
        "unknown",
        ambiguous=True,
    ),
    "cuBLAS": Sample(
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "unknown",
        ambiguous=True,
    ),
    "cuFFT": Sample("RuntimeError: cuFFT error: CUFFT_ALLOC_FAILED", "unknown"),
    "cuFFT internal": Sample(
        "RuntimeError: cuFFT error: CUFFT_INTERNAL_ERROR", "unknown", ambiguous=True
    ),
    "NVML": Sample(
        'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/'
        'CUDACachingAllocator.cpp":1016, please report a bug to PyTorch. ',
        "unknown",
        ambiguous=True,
    ),
    "NCCL": Sample(
        "torch.distributed.DistBackendError: NCCL error in: /pytorch/torch/csrc/distributed/c10d/"
        "NCCLUtils.cpp:81, unhandled cuda error (run with NCCL_DEBUG=INFO for details), NCCL "
        "version 2.21.5\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
        "Cuda failure 2 'out of memory'",
        "unknown",
    ),
    "pinning": Sample(
        "RuntimeError: Caught RuntimeError in pin memory thread for device 0.\nOriginal Traceback "
        '(most recent call last):\n  File "pin_memory.py", line 64, in pin_memory\n    return '
        "data.pin_memory(device)\n           ^^^^^^^^^^^^^^^^^^^^^^^\nRuntimeError: CUDA error: "
        "out of memory" + _ASYNC_TAIL,
        "host_memory",
    ),
    "CPU": Sample(cpu(805306368), "host_memory", "cpu", 805306368),
    "CPU, Windows": Sample(
        "RuntimeError: [enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not enough "
        "memory: you tried to allocate 52428800 bytes.",
        "host_memory",
        "cpu",
        52428800,
    ),
    "NumPy": Sample(
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 240. GiB for an array with "
        "shape (31457280, 1024) and data type float64",
        "host_memory",
        "cpu",
        240 * GIB,
    ),
    "MemoryError": Sample("MemoryError", "host_memory", "cpu"),
    "bad_alloc": Sample("RuntimeError: std::bad_alloc", "unknown", "cpu", ambiguous=True),
    "fork": Sample("OSError: [Errno 12] Cannot allocate memory", "host_memory", "cpu"),
    "paging file": Sample(
        "OSError: [WinError 1455] ページング ファイルが小さすぎます。 Error loading "
        '"D:\\venv\\Lib\\site-packages\\torch\\lib\\cublas64_12.dll" or one of its dependencies.',
        "host_memory",
        "cpu",
    ),
    "worker killed": Sample(
        "RuntimeError: DataLoader worker (pid 5120) is killed by signal: Killed. ",
        "host_memory",
        "cpu",
    ),
    "worker lost": Sample(
        "RuntimeError: DataLoader worker (pid(s) 5120, 5121) exited unexpectedly",
        "host_memory",
        "cpu",
        ambiguous=True,
    ),
    "Slurm": Sample(
        "slurmstepd: error: Detected 3 oom_kill events in StepId=7731.0. Some of the step tasks "
        "have been OOM Killed.",
        "host_memory",
        "cpu",
    ),
    "torchrun": Sample(
        "E0304 10:11:12.345000 611 torch/distributed/elastic/multiprocessing/api.py:869] failed "
        "(exitcode: -9) local_rank: 1 (pid: 640) of binary: /usr/bin/python3",
        "host_memory",
        "cpu",
        ambiguous=True,
    ),
    "shell": Sample("Killed", "host_memory", "cpu", ambiguous=True),
    "bus error": Sample(
        "RuntimeError: DataLoader worker (pid 77) is killed by signal: Bus error. It is possible "
        "that dataloader's workers are out of shared memory. Please try to raise your shared "
        "memory limit.",
        "shared_memory",
        "shm",
    ),
    "shm full": Sample(
        "RuntimeError: unable to write to file </torch_4410_2209817733_12>: No space left on "
        "device (28)",
        "shared_memory",
        "shm",
    ),
    "shm allocation": Sample(
        "RuntimeError: unable to allocate shared memory(shm) for file </torch_4410_220981_3>: No "
        "space left on device (28)",
        "shared_memory",
        "shm",
    ),
    "shm mappings": Sample(
        "RuntimeError: unable to mmap 8256 bytes from file </torch_4410_2209817733_65102>: Cannot "
        "allocate memory (12)",
        "shared_memory",
        "shm",
        8256,
    ),
    "XPU block limit": Sample(
        new("5.00 GiB", "16.00 GiB", "15.50 GiB", "0 bytes", "0 bytes", device="XPU"),
        "too_large",
        "xpu",
        5 * GIB,
    ),
    "negative size": Sample(
        "RuntimeError: [enforce fail at alloc_cpu.cpp:66] ((ptrdiff_t)nbytes) >= 0. alloc_cpu() "
        f"seems to have been called with negative number: {2**64 - 4096}",
        "absurd_request",
        "unknown",
        2**64 - 4096,
    ),
    "another library's words": Sample(
        "RuntimeError: arena: failed to allocate 4096 bytes", "unknown", "unknown", 4096
    ),
    "pinned allocator, old": Sample(
        "RuntimeError: cuda runtime error (2) : out of memory at /src/THC/"
        "THCCachingHostAllocator.cpp:260",
        "host_memory",
    ),
    "RMM": Sample("RuntimeError: std::bad_alloc: out_of_memory: CUDA error at pool.hpp", "unknown"),
    "CuPy": Sample(
        "Out of memory allocating 2,147,483,648 bytes (allocated so far: 1,024 bytes).",
        "unknown",
        requested=2 * GIB,
    ),
    "cuBLAS, old": Sample(
        "RuntimeError: cublas runtime error : resource allocation failed at THCGeneral.cpp:216",
        "unknown",
        ambiguous=True,
    ),
    "hipBLAS": Sample(
        "RuntimeError: CUDA error: HIPBLAS_STATUS_ALLOC_FAILED", "unknown", "hip", ambiguous=True
    ),
    "CPU, old": Sample(
        "RuntimeError: [enforce fail at CPUAllocator.cpp:56] posix_memalign(&data, gAlignment, "
        "nbytes) == 0. 12 vs 0",
        "host_memory",
        "cpu",
    ),
    "mapped weights": Sample(
        "RuntimeError: unable to mmap 8589934592 bytes from file <weights.safetensors>: Cannot "
        "allocate memory (12)",
        "host_memory",
        "cpu",
        8 * GIB,
    ),
    "Lightning's launcher": Sample(
        "[rank: 1] Child process with PID 640 terminated with code -9. Forcefully terminating all "
        "other processes to avoid zombies",
        "host_memory",
        "cpu",
        ambiguous=True,
    ),
    "Thrust": Sample(
        "MemoryError: bad allocation: cudaErrorMemoryAllocation: out of memory", "unknown"
    ),
    "bad_alloc as MemoryError": Sample("MemoryError: std::bad_alloc", "host_memory", "cpu"),
    "cuFFT by number": Sample("failed to create cuFFT batched plan:2", "unknown"),
    "cuDNN in TensorFlow": Sample(
        "UnknownError: Failed to get convolution algorithm.", "unknown", ambiguous=True
    ),
    "MIOpen": Sample(
        "MIOpen Error: Memory not available to allocate buffer: 1048576", "unknown", "hip", MIB
    ),
    "HIP in TensorFlow": Sample(
        "failed to allocate 1.50G (1610612736 bytes) from device: HIP_ERROR_OutOfMemory",
        "unknown",
        "hip",
        1.5 * GIB,
    ),
    "SIGBUS": Sample("Bus error (core dumped)", "shared_memory", "shm", ambiguous=True),
}

LOOK_ALIKES = [
    "",
    "RuntimeError: CUDA error: an illegal memory access was encountered" + _ASYNC_TAIL,
    "RuntimeError: CUDA error: device-side assert triggered" + _ASYNC_TAIL,
    "Indexing.cu:1308: indexSelectLargeIndex: block: [9,0,0], thread: [64,0,0] Assertion `srcIndex "
    "< srcSelectDimSize` failed.\n" + SAMPLES["cuBLAS"].text,
    "RuntimeError: DataLoader worker (pid 5120) is killed by signal: Segmentation fault. \n"
    + SAMPLES["worker lost"].text,
    "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in "
    "a non-contiguous input.",
    "ImportError: /usr/lib/libgomp.so.1: cannot allocate memory in static TLS block",
    "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 131072, "
    "Hardware limit: 101376. Reducing block sizes or `num_stages` may help.",
    "OSError: [Errno 28] No space left on device: 'last.ckpt'",
    "OSError: [Errno 122] Disk quota exceeded",
    "RuntimeError: unable to open shared memory object </torch_1_2_3> in read-write mode: Too many "
    "open files (24)",
    "ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 'invalid argument'",
    'if "CUDA out of memory" in str(error):\n    except torch.cuda.OutOfMemoryError:\nKeyError: 1',
    '{\n  "OOMKilled": false,\n  "killed": false\n}',
    "RuntimeError: DataLoader worker (pid 5120) exited unexpectedly with exit code 1.",
    "OSError: failed to allocate 2 ports",
    "killed: 0\nfailed (exitcode: -11) local_rank: 1",
    "GPU available: True (cuda), used: True\nstep 412: out of memory in backward; ran it in pieces",
]
