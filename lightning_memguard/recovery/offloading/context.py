"""``offload_on_oom``, which lives in ``lightning_memguard.offloading``."""

from lightning_memguard.offloading.context import offload_on_oom

__all__ = ["offload_on_oom"]
