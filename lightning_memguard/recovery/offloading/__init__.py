"""Retries an operator that ran out of memory, after moving saved activations out of the way."""
