"""What to do about host memory, DataLoader workers and hangs."""

FEWER_WORKERS = "Lower num_workers, prefetch_factor or the batch size"
FEWER_VALIDATION_WORKERS = (
    "Lower num_workers of the validation loader. persistent_workers=False does not help: "
    "Lightning keeps training's workers during validation."
)
MORE_HOST_MEMORY = "Ask for more memory, or keep less in it; a `leak` event names what grows."
MORE_SHARED_MEMORY = (
    f"{FEWER_WORKERS}, or enlarge /dev/shm (Docker: --shm-size; Kubernetes: an emptyDir with "
    "medium: Memory)."
)
KILLED_WORKER = (
    f"{FEWER_WORKERS}, look for a cache that grows in the dataset, or ask for more memory."
)
_SPAWN = 'pass multiprocessing_context="spawn" to the DataLoader'
OPENMP_AFTER_FORK = f"Keep the dataset's code on one thread, or {_SPAWN}."
OPENCV_AFTER_FORK = f"Call cv2.setNumThreads(0) before the workers start, or {_SPAWN}."
EVEN_BATCH_COUNTS = (
    "Give every rank as many batches, as DistributedSampler or an integer limit_train_batches does."
)
UNMATCHED_COLLECTIVE = (
    "Look for a collective that not every rank reaches: uneven batch counts, or "
    "save_checkpoint, all_gather or self.log(sync_dist=True) on some ranks only."
)
