"""Models and tools that the tests share."""
