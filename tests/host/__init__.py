"""HostGuard and StallWatchdog."""
