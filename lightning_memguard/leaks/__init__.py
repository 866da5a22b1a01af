"""Finds lasting growth of memory and names what holds it: the logic of ``LeakDetector``.

``tracker`` reads each resource at an epoch's start, and about every 100 batches or every second.
``trend`` asks for a floor that rises in each quarter of a window, and hardly slows in the last.
``watch`` then compares two snapshots of the run's objects, after a third of ``patience`` and after
all of it. A snapshot runs none of the user's code, and keeps nothing alive.
"""
