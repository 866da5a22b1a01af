"""Warns and acts before host memory runs out: the logic of ``HostGuard``."""
