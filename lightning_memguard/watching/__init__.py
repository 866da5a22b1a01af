"""What the callbacks keep for one call of the Trainer: these read it, and act on it."""
