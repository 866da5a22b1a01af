"""Stands in for the parts of `torch.cuda` that a CPU build of torch leaves out."""

from types import SimpleNamespace

import torch
import torch._dynamo


def install(memory):
    _freeze_dynamos_tables()
    _install_device(memory)
    _install_allocator(memory)
    _install_generator()
    torch.serialization.register_package(1, lambda storage: None, _load_on_device)


def _do_nothing(*args, **kwargs):
    pass


def _freeze_dynamos_tables():
    """They must list torch's own functions, not the stand-ins."""
    rules = torch._dynamo.trace_rules.get_torch_obj_rule_map
    rules.cache_clear = _do_nothing
    rules()


def _install_device(memory):
    def synchronize(device=None):
        memory.synchronizations += 1

    def properties(device=None):
        return SimpleNamespace(
            name="simulated",
            major=7,
            minor=5,
            total_memory=memory.total_bytes,
            uuid="0" * 8,
            multi_processor_count=1,
        )

    cuda = torch.cuda
    cuda._initialized = True
    cuda.is_available = lambda: True
    cuda.device_count = lambda: 1
    cuda.get_device_properties = properties
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda.is_current_stream_capturing = lambda: False
    cuda.synchronize = synchronize
    cuda._exchange_device = lambda index: 0
    cuda._maybe_exchange_device = lambda index: 0
    torch._C._cuda_getDevice = lambda: 0
    torch._C._cuda_setDevice = _do_nothing
    # Its C++ side needs a real caching allocator.
    torch.accelerator.is_available = lambda: False


def _install_allocator(memory):
    def statistics(device):
        # Nothing is cached, so what is reserved is what is allocated.
        held = {"all": {"current": memory.used_bytes, "peak": memory.peak_bytes}}
        return {
            "allocated_bytes": held,
            "reserved_bytes": held,
            "inactive_split_bytes": {"all": {"current": 0}},
            "num_alloc_retries": memory.failures,
        }

    def set_fraction(fraction, device):
        memory.limit_bytes = int(fraction * memory.total_bytes)

    def free_and_total(device=None):
        return memory.total_bytes - memory.used_bytes, memory.total_bytes

    torch.cuda.mem_get_info = free_and_total
    torch._C._cuda_memoryStats = statistics
    torch._C._cuda_resetPeakMemoryStats = lambda device: memory.reset_peak()
    torch._C._cuda_getMemoryFraction = lambda device: memory.limit_bytes / memory.total_bytes
    torch._C._cuda_setMemoryFraction = set_fraction
    torch._C._cuda_emptyCache = _do_nothing
    torch._C._cuda_clearCublasWorkspaces = _do_nothing


def _install_generator():
    """The kernels are the CPU's, and draw from the CPU's generator."""
    torch.cuda.get_rng_state = lambda device="cuda": torch.get_rng_state()
    torch.cuda.set_rng_state = lambda new_state, device="cuda": torch.set_rng_state(new_state)
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = _do_nothing


def _load_on_device(storage, location):
    if location.startswith("cuda"):
        return torch.empty(0, dtype=torch.uint8).set_(storage).cuda().untyped_storage()
    return None
