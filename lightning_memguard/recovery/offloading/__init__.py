"""The module path under which ``offload_on_oom`` is documented."""
