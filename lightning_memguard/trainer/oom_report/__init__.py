"""The report on a fatal out-of-memory error: what is measured, and the advice that follows."""
