"""Runs a batch as micro-batches, if that is known to give the whole batch's result."""
