"""Records what a step may change, and puts it back after a failed attempt."""
