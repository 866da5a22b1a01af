"""The messages that say that a device's memory ran out."""

from lightning_memguard.diagnosis.formats import known

_MISMATCH = "a torch build that does not match the GPU or its CUDA libraries"
_EARLIER = "an earlier kernel that failed, or a mismatch of CUDA libraries"

DEVICE_FORMATS = (
    known(
        "allocator",
        "cuda",
        "cuda out of memory",
        r"allocation on device \d* would exceed allowed",
        retry_safe=True,
    ),
    known("allocator", "hip", "hip out of memory", retry_safe=True),
    known("allocator", "xpu", "xpu out of memory", retry_safe=True),
    known(
        "allocator",
        "mps",
        "mps backend out of memory",
        r"invalid buffer size: (?=[\d.]+ [gt]i?b)",
        retry_safe=True,
    ),
    # What is left of a message that a paste, or some releases of torch, cut short.
    known(
        "allocator",
        "cuda",
        r"tried to allocate [\d.]+ [kmg]ib [.(] gpu \d",
        r"^torch\.(cuda\.)?outofmemoryerror",
        "outofmemoryerror: allocation on device",
        "message: allocation on device$",
        "^allocation on device$",
        "^outofmemoryerror traceback",  # IPython
        r"out of memory\. tried to allocate",
        "cuda (is|runs?|ran|running) out of memory",
        "cuda out-of-memory",
        "cuda out of the memory",
        retry_safe=True,
        echo=True,
    ),
    known(
        "allocator",
        "mps",
        r"\(mps allocated: (?=\d)",
        "failed to allocate memory on mps",
        echo=True,
    ),
    known(
        "allocator",
        "xpu",
        "allocation is out of device memory",
        "can not allocate memory block with size larger",
    ),
    known(
        "pinned",
        "cuda",
        r"pin_memory(\(|=true\)) [^,]{0,120}? cuda error: out of memory",
        "in pin memory thread .{0,2000}? error: out of memory",
        r"cuda runtime error \(2\): out of memory at .{0,120}? cachinghostallocator",
        "cuda(hostalloc|mallochost|hostregister) .{0,120}? out of memory",
        "failed to cuda host alloc",
    ),
    known("pinned", "hip", "hiphost(malloc|alloc|register) .{0,120}? out of memory"),
    known("nccl", "cuda", r"cuda failure:? \d* [:']? out of memory"),
    known(
        "nccl", "cuda", "failed to cuda [cm]alloc", "nccl error .{0,200}? out of memory", echo=True
    ),
    known("nccl", "hip", r"hip failure:? \d* '?out of memory"),
    known(
        "driver",
        "cuda",
        r"cuda (driver|runtime)? error (\(?2\)?)?:? out of memory",
        r"triton error \[cuda\]: out of memory",
        "cu(dnn|sparse|solver)_status_alloc_failed",
        "cudnn_status_[a-z_]{0,24}allocation_failed",
        "cufft_alloc_failed",
        "curand_status_allocation_failed",
        "cusolver error: 2, when calling",
        "memoryerror: (bad allocation|std::bad_alloc): (out_of_memory|cuda|rmm)",  # RMM
        "std::bad_alloc: (out_of_memory|cuda|rmm)",
        retry_safe=True,
    ),
    known(
        "driver",
        "cuda",
        r"out of memory allocating [\d,]+ bytes \(allocated so far",  # CuPy
        "oom when allocating tensor",  # TensorFlow
        "ran out of memory (?=trying to allocate)",
        "resource_?exhausted: out of memory",  # XLA
        r"cudasuccess \(2 vs\. 0\) out of memory",
        r"cufft_success \(2 vs\. 0\)",
        r"cufft (batched)? plan: 2(?!\d)",
        "std::bad_alloc: temporary_buffer",  # Thrust
        "failed to allocate memory for requested buffer of size",  # ONNX Runtime
        "error out of memory at line",  # bitsandbytes
        "cannot allocate memory on gpu",  # MAGMA
    ),
    known(
        "driver",
        "cuda",
        "cuda_error_out_of_memory",
        "_status_out_of_memory",
        r"device memory \(out of memory\)",
        # Extensions word CUDA's error 2 as they please.
        "cuda [^,]{0,30}? (err|fail) [^,]{0,30}? [:)2] out of memory",
        "cudaerrormemoryallocation",
        "cudamalloc .{0,200}? [:(] out of memory",
        r"cuda error [^,]{0,160}? \.(cu|cpp|cc|h):\d+ [:'(]? out of memory",
        "error=2: out of memory",
        "failed (with error|to synchronize)?:? out of memory",
        "runtimeerror: out of memory",
        "out of cuda memory",
        "out of gpu memory",
        "gpu out of memory",
        "allocate cuda memory",
        "allocate gpu memory",
        echo=True,
    ),
    known(
        "driver",
        "cuda",
        "cublas_status_alloc_failed",
        "cublas runtime error: resource allocation failed",
        retry_safe=True,
        doubt=_EARLIER,
    ),
    known(
        "driver",
        "cuda",
        "unable to find a valid cudnn algorithm",
        "unable to find an engine to execute",
        retry_safe=True,
        doubt=_MISMATCH,
    ),
    known(
        "driver",
        "cuda",
        "cu(blas|dnn)_status_not_initialized",
        "cu(blas|solver|dnn)_status_internal_error",
        "cufft_internal_error",
        "cublas runtime error: library not initialized",
        "cusolver error: 7, when calling",
        "cusparse_status_insufficient_resources",
        "insufficient resources when calling cusparse",
        doubt=_EARLIER,
    ),
    known(
        "driver",
        "cuda",
        "(fail(ed)? to|not) create cu(blas|dnn) handle",
        "failed to create cufft",
        "failed to get convolution algorithm",
        doubt=_EARLIER,
        echo=True,
    ),
    known(
        "nvml",
        "cuda",
        "nvml_success == r internal assert failed .{0,200}? cudacachingallocator",
        retry_safe=True,
        doubt="a driver that does not match its NVML library",
    ),
    known(
        "driver",
        "hip",
        "hip error: (out of memory|hiperroroutofmemory)",
        "hip(fft|sparse|solver)_(status_)?alloc_failed",
        "rocblas_status_memory_error",
        "memory not available to allocate buffer",  # MIOpen
        "miopenstatusallocfailed",
        retry_safe=True,
    ),
    known("driver", "hip", "hipblas_status_alloc_failed", retry_safe=True, doubt=_EARLIER),
    known(
        "driver",
        "hip",
        "hip_?error_?outofmemory",
        "failed to allocate .{0,40}? from device: hip",
        "hipmalloc .{0,200}? out of memory",
        "rocm error: out of memory",
        r"triton error \[hip\] .{0,30}? out of memory",
        echo=True,
    ),
    known("driver", "hip", "hsa_status_error_out_of_resources", doubt="a lack of queues"),
    # Level Zero's errors leave the device unusable, unlike those of torch's own allocator.
    known("driver", "xpu", "_error_out_of_device_memory"),
    known("driver", "xpu", "_error_out_of_resources", doubt="a driver fault"),
    known(
        "driver",
        "mps",
        "callbackerroroutofmemory",
        r"\[(metal::)?malloc(_or_wait)?\] (unable|attempting) (?=to allocate)",  # MLX
        "failed to allocate (private|shared)? mtlbuffer",
        r"insufficient memory \(ioaf code 8",
    ),
)
