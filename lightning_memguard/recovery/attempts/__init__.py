"""Runs a batch once under a plan: whole, or as micro-batches."""
