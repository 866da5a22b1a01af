"""Notices a run that stands still and says what it waits for: the logic of ``StallWatchdog``."""
