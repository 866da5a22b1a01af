"""The messages that say that host or shared memory ran out."""

from lightning_memguard.diagnosis.formats import known

HOST_FORMATS = (
    known(
        "host",
        "cpu",
        "defaultcpuallocator: (can|not enough memory)",
        "torch: not enough memory",
        "memoryerror: (bad allocation|std::bad_alloc)",
        r"posix_memalign\( .{0,40}? ==0\. 12 vs 0",
        r"unable to allocate (?=[\d.]+ [a-z]{3,5} for (an)? array|array with)",  # NumPy
        retry_safe=True,
    ),
    known(
        "host",
        "cpu",
        "std::bad_alloc",
        "error: bad allocation",
        "st9bad_alloc",
        r"what\(\): bad allocation",
        retry_safe=True,
        doubt="a compiled extension that does not match torch",
    ),
    known(
        "host",
        "cpu",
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
    ),
    known("host", "cpu", r"\[winerror 1450\]", "error code: <1450>", doubt="a lack of handles"),
    known(
        "host",
        "cpu",
        r"ibv_\w{1,24} failed .{0,20}? cannot allocate memory",
        doubt="the limit on locked memory (ulimit -l)",
    ),
    known(
        "host",
        "cpu",
        "^memoryerror:",
        "^memoryerror$",
        ": memoryerror$",
        "^memoryerror traceback",
        "caught memoryerror in",
        r"reason: .?memoryerror\(",
        "memoryerror: (?=unable to allocate)",
        "_arraymemoryerror:",
        "memory: you tried (?=to allocate)",
        retry_safe=True,
        echo=True,
    ),
    known(
        "host",
        "cpu",
        "cannot allocate memory (?!in static tls)",
        "not enough (memory resources are|storage is) available",
        "could not allocate bytes object",
        "pickle <class .memoryerror",  # A worker failed to send its error.
        echo=True,
    ),
    known("paging_file", "cpu", "winerror 1455", "os error 1455", "error code:? <?1455(?!\\d)"),
    known(
        "paging_file",
        "cpu",
        "paging file is too small",
        "auslagerungsdatei ist zu klein",
        "fichier de pagination est insuffisant",
        "archivo de paginaci.?n es demasiado",
        "arquivo de pagina.{0,8}? muito pequeno",
        echo=True,
    ),
    known("worker_killed", "cpu", "killed by signal:? (killed|sigkill)"),
    known(
        "worker_killed",
        "cpu",
        "dataloader worker .{0,300}? exited unexpectedly (?!with exit code)",
        doubt="full shared memory, a crash in the dataset's code, or a missing __main__ guard",
        echo=True,
    ),
    known(
        "job_killed",
        "cpu",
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
    ),
    known(
        "job_killed",
        "cpu",
        r"task \d+: out of memory",
        "invoked oom-killer",
        "oom-kill: constraint",
        "oom_reaper: reaped process",
        "have been oom killed",
        "killed by the cgroup out-of-memory handler",
        "state: out_of_memory",
        'oomkilled (?!"?: false)',  # Kubernetes, Docker
        echo=True,
    ),
    known(
        "job_killed",
        "cpu",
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
        doubt="a kill by a person, a scheduler or a time limit",
        echo=True,
    ),
    known(
        "shm_full",
        "shm",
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
    ),
    known(
        "shm_full",
        "shm",
        "bus error encountered in worker",
        "are out of shared memory",
        r"insufficient shared memory \(shm",
        echo=True,
    ),
    known(
        "shm_full",
        "shm",
        "^bus error$",
        r"bus error \(core dumped",
        "fatal python error: bus error",
        r"exit code [:=]? (135|-7)(?!\d)",
        r"return code [:=]? -7(?!\d)",
        r"signal 7 \(sigbus\)",
        "with signal sigbus",
        "error while attaching to shared memory segment",
        doubt="a mapped file that was cut short or removed",
        echo=True,
    ),
    known(
        "shm_mapping",
        "shm",
        r"unable to mmap \d+ bytes from file <(/torch_|filename not)",
        "unable to mmap memory: you tried",
    ),
)
