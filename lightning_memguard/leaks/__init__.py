"""Finds lasting growth of memory and names what holds it: the logic of ``LeakDetector``.

1. ``tracker`` reads each resource at the start of an epoch, and about every 100 batches or every
   second, whichever is sooner. What moves is read more often. Host memory means resident and pinned
   memory, without mapped files and the freed blocks that ``malloc`` keeps; fragmentation is what is
   resident beyond the most that was ever in use. Each loader's first worker stands for all.
2. ``trend`` asks for a floor that rises in each quarter of a window, and hardly slows in the last.
   Windows reach from 8 batches to the whole run.
3. ``watch`` has two snapshots of the run's objects compared, after a third of ``patience`` and
   after all of it. The second comes sooner once the growth has used half its headroom, and at the
   end of training half of ``patience`` is enough.
4. A snapshot runs none of the user's code, and keeps nothing alive. It estimates large containers
   and graphs from a sample. Garbage is collected only when no holder is found.
"""
