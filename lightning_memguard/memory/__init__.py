"""Where a step's memory goes: by kind, by layer and by tensor. It knows torch, not Lightning."""
