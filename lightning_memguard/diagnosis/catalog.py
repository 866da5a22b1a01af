"""The messages that say that memory ran out. `formats` says how to write a pattern."""

from lightning_memguard.diagnosis.formats import Format

_MISMATCH = "a torch build that does not match the GPU or its CUDA libraries"
_EARLIER = "an earlier kernel that failed, or a mismatch of CUDA libraries"
_EXTENSION = "a compiled extension that does not match torch"
_WORKER = "full shared memory, a crash in the dataset's code, or a missing __main__ guard"
_KILL = "a kill by a person, a scheduler or a time limit"

ERRORS = {
    Format("allocator", "cuda", retry_safe=True): [
        "cuda out of memory",
        r"allocation on device \d* would exceed allowed",
    ],
    Format("allocator", "hip", retry_safe=True): ["hip out of memory"],
    Format("allocator", "xpu", retry_safe=True): ["xpu out of memory"],
    Format("allocator", "mps", retry_safe=True): [
        "mps backend out of memory",
        r"invalid buffer size: (?=[\d.]+ [gt]i?b)",
    ],
    # What is left of a message that a paste, or some releases of torch, cut short.
    Format("allocator", "cuda", retry_safe=True, echo=True): [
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
    ],
    Format("allocator", "mps", echo=True): [
        r"\(mps allocated: (?=\d)",
        "failed to allocate memory on mps",
    ],
    Format("allocator", "xpu"): [
        "allocation is out of device memory",
        "can not allocate memory block with size larger",
    ],
    Format("pinned", "cuda"): [
        r"pin_memory(\(|=true\)) [^,]{0,120}? cuda error: out of memory",
        "in pin memory thread .{0,2000}? error: out of memory",
        r"cuda runtime error \(2\): out of memory at .{0,120}? cachinghostallocator",
        "cuda(hostalloc|mallochost|hostregister) .{0,120}? out of memory",
        "failed to cuda host alloc",
    ],
    Format("pinned", "hip"): ["hiphost(malloc|alloc|register) .{0,120}? out of memory"],
    Format("nccl", "cuda"): [r"cuda failure:? \d* [:']? out of memory"],
    Format("nccl", "cuda", echo=True): [
        "failed to cuda [cm]alloc",
        "nccl error .{0,200}? out of memory",
    ],
    Format("nccl", "hip"): [r"hip failure:? \d* '?out of memory"],
    Format("driver", "cuda", retry_safe=True): [
        r"cuda (driver|runtime)? error (\(?2\)?)?:? out of memory",
        r"triton error \[cuda\]: out of memory",
        "cu(dnn|sparse|solver)_status_alloc_failed",
        "cudnn_status_[a-z_]{0,24}allocation_failed",
        "cufft_alloc_failed",
        "curand_status_allocation_failed",
        "cusolver error: 2, when calling",
        "memoryerror: (bad allocation|std::bad_alloc): (out_of_memory|cuda|rmm)",  # RMM
        "std::bad_alloc: (out_of_memory|cuda|rmm)",
    ],
    Format("driver", "cuda"): [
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
    ],
    Format("driver", "cuda", echo=True): [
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
    ],
    Format("driver", "cuda", retry_safe=True, doubt=_EARLIER): [
        "cublas_status_alloc_failed",
        "cublas runtime error: resource allocation failed",
    ],
    Format("driver", "cuda", retry_safe=True, doubt=_MISMATCH): [
        "unable to find a valid cudnn algorithm",
        "unable to find an engine to execute",
    ],
    Format("driver", "cuda", doubt=_EARLIER): [
        "cu(blas|dnn)_status_not_initialized",
        "cu(blas|solver|dnn)_status_internal_error",
        "cufft_internal_error",
        "cublas runtime error: library not initialized",
        "cusolver error: 7, when calling",
        "cusparse_status_insufficient_resources",
        "insufficient resources when calling cusparse",
    ],
    Format("driver", "cuda", doubt=_EARLIER, echo=True): [
        "(fail(ed)? to|not) create cu(blas|dnn) handle",
        "failed to create cufft",
        "failed to get convolution algorithm",
    ],
    Format("nvml", "cuda", retry_safe=True, doubt="a mismatch of the driver and NVML"): [
        "nvml_success == r internal assert failed .{0,200}? cudacachingallocator"
    ],
    Format("driver", "hip", retry_safe=True): [
        "hip error: (out of memory|hiperroroutofmemory)",
        "hip(fft|sparse|solver)_(status_)?alloc_failed",
        "rocblas_status_memory_error",
        "memory not available to allocate buffer",  # MIOpen
        "miopenstatusallocfailed",
    ],
    Format("driver", "hip", retry_safe=True, doubt=_EARLIER): ["hipblas_status_alloc_failed"],
    Format("driver", "hip", echo=True): [
        "hip_?error_?outofmemory",
        "failed to allocate .{0,40}? from device: hip",
        "hipmalloc .{0,200}? out of memory",
        "rocm error: out of memory",
        r"triton error \[hip\] .{0,30}? out of memory",
    ],
    Format("driver", "hip", doubt="a lack of queues"): ["hsa_status_error_out_of_resources"],
    # Level Zero's errors leave the device unusable, unlike those of torch's own allocator.
    Format("driver", "xpu"): ["_error_out_of_device_memory"],
    Format("driver", "xpu", doubt="a driver fault"): ["_error_out_of_resources"],
    Format("driver", "mps"): [
        "callbackerroroutofmemory",
        r"\[(metal::)?malloc(_or_wait)?\] (unable|attempting) (?=to allocate)",  # MLX
        "failed to allocate (private|shared)? mtlbuffer",
        r"insufficient memory \(ioaf code 8",
    ],
    Format("host", "cpu", retry_safe=True): [
        "defaultcpuallocator: (can|not enough memory)",
        "torch: not enough memory",
        "memoryerror: (bad allocation|std::bad_alloc)",
        r"posix_memalign\( .{0,40}? ==0\. 12 vs 0",
        r"unable to allocate (?=[\d.]+ [a-z]{3,5} for (an)? array|array with)",  # NumPy
    ],
    Format("host", "cpu", retry_safe=True, doubt=_EXTENSION): [
        "std::bad_alloc",
        "error: bad allocation",
        "st9bad_alloc",
        r"what\(\): bad allocation",
    ],
    Format("host", "cpu"): [
        r"\[errno 12\]",
        r"\(os error 12\)",
        r"\[winerror (8|14)\]",
        r"-4: insufficient memory\)",  # OpenCV
        r"alloc of size \d+ failed",  # Arrow
        r"memory allocation of \d+ bytes failed",  # Rust
        "_error_out_of_host_memory",
        r"unable to mmap (?=\d+ bytes from file <(?!/torch_|filename not) .{1,300}?>: cannot)",
        "c error: out of memory",  # pandas
        "memory allocation still failed",  # OpenBLAS
        "libgomp: out of memory",
        "can.?t allocate region",  # macOS
    ],
    Format("host", "cpu", doubt="a lack of handles"): [r"\[winerror 1450\]", "error code: <1450>"],
    Format("host", "cpu", doubt="the limit on locked memory (ulimit -l)"): [
        r"ibv_\w{1,24} failed .{0,20}? cannot allocate memory"
    ],
    Format("host", "cpu", retry_safe=True, echo=True): [
        "^memoryerror:",
        "^memoryerror$",
        ": memoryerror$",
        "^memoryerror traceback",
        "caught memoryerror in",
        r"reason: .?memoryerror\(",
        "memoryerror: (?=unable to allocate)",
        "_arraymemoryerror:",
        "memory: you tried (?=to allocate)",
    ],
    Format("host", "cpu", echo=True): [
        "cannot allocate memory (?!in static tls)",
        "not enough (memory resources are|storage is) available",
        "could not allocate bytes object",
        "pickle <class .memoryerror",  # A worker failed to send its error.
    ],
    Format("paging_file", "cpu"): ["winerror 1455", "os error 1455", "error code:? <?1455(?!\\d)"],
    Format("paging_file", "cpu", echo=True): [
        "paging file is too small",
        "auslagerungsdatei ist zu klein",
        "fichier de pagination est insuffisant",
        "archivo de paginaci.?n es demasiado",
        "arquivo de pagina.{0,8}? muito pequeno",
    ],
    Format("worker_killed", "cpu"): ["killed by signal:? (killed|sigkill)"],
    Format("worker_killed", "cpu", doubt=_WORKER, echo=True): [
        "dataloader worker .{0,300}? exited unexpectedly (?!with exit code)"
    ],
    Format("job_killed", "cpu"): [
        "out of memory: kill(ed)? process",  # the kernel
        r"detected \d+ oom[-_]kill event",  # Slurm
        "exceeded (job|step) memory limit",
        "term_memlimit",  # LSF
        "node running low on memory",  # Ray
        "using all available ram",  # Colab
        "allocate more memory than is available",  # Kaggle
        "job killed: [pv]?mem .{0,60}? exceeded limit",  # PBS
        "low on resource: memory",  # Kubernetes
        "of the memory on node .{0,80}? is used",  # Ray
    ],
    Format("job_killed", "cpu", echo=True): [
        r"task \d+: out of memory",
        "invoked oom-killer",
        "oom-kill: constraint",
        "oom_reaper: reaped process",
        "have been oom killed",
        "killed by the cgroup out-of-memory handler",
        "state: out_of_memory",
        'oomkilled (?!"?: false)',  # Kubernetes, Docker
    ],
    Format("job_killed", "cpu", doubt=_KILL, echo=True): [
        r"exit code [:=]? (137|-9)(?!\d)",
        r"return code [:=]? -9(?!\d)",
        r"with code (137|-9)(?!\d)",
        r"exit status:? (137|-9)(?!\d)",
        r"sigkill\(-9\)",
        r"line \d+: \d+ killed",
        "zsh: killed",
        r"\] killed$",
        r"signal 9 \(sigkill\)",
        "with signal sigkill",
        r"signals\.sigkill: 9",
        "killed (?<=[0-9]killed) (python|torchrun|accelerate)",
        "^killed(: 9)?$",
    ],
    Format("shm_full", "shm"): [
        "killed by signal: bus error",
        r"unable to allocate shared memory \(shm\)",
        "unable to (write to|resize) file </torch_",
        "unable to resize file <filename not specified>",
        "shared memory object .{0,100}? no space left",
        r"no space left on device: .?/(dev/shm|psm_)",
        r"semlock\( .{0,200}? no space left on device",
        "posix_fallocate failed: no space left",
        "error while creating shared memory segment",  # NCCL
        "failed to extend /dev/shm/nccl",
    ],
    Format("shm_full", "shm", echo=True): [
        "bus error encountered in worker",
        "are out of shared memory",
        r"insufficient shared memory \(shm",
    ],
    Format("shm_full", "shm", doubt="a mapped file that was cut short", echo=True): [
        "^bus error$",
        r"bus error \(core dumped",
        "fatal python error: bus error",
        r"exit code [:=]? (135|-7)(?!\d)",
        r"return code [:=]? -7(?!\d)",
        r"signal 7 \(sigbus\)",
        "with signal sigbus",
        "error while attaching to shared memory segment",
    ],
    Format("shm_mapping", "shm"): [
        r"unable to mmap \d+ bytes from file <(/torch_|filename not)",
        "unable to mmap memory: you tried",
    ],
    Format("overflow", "unknown"): [
        "storage size calculation overflowed",
        r"alloc_cpu\(\) seems to have been called with",
        r"array is too big; arr\.size",  # NumPy
    ],
    # The last resort, for the wordings of other libraries.
    Format("unplaced", "unknown", echo=True): [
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
    ],
}
