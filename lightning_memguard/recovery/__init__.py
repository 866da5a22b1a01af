"""Carries a step through an out-of-memory error."""
