"""Ways to need less memory."""
