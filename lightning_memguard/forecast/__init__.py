"""``preflight``: whether a run will fit, found out by rehearsing a few steps before the launch."""
