"""Compares a split batch with the whole batch, before the optimizer sees its gradient."""
