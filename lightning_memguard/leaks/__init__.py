"""Finds lasting growth of memory and names what holds it: the logic of ``LeakDetector``."""
