"""Gives an operator that runs out of memory slower memory, which it uses in place.

That *overflow memory* is pinned host memory on CUDA (``pinned``), and a mapped file on a CPU
(``spill_file``). ``offloader`` watches the operators. When one fails, idle storages move there
(``placement``) and it runs again, if that is known to be safe (``operators``). If it still fails,
its kernel allocates there (``in_kernel``).
"""
