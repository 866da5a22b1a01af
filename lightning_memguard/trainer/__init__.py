"""The only recovery code that knows Lightning: its patches, steps, DDP and checkpoints."""
