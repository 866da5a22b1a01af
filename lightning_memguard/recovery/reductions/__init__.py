"""What a step averages over, and how its micro-batches' values merge."""
