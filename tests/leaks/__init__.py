"""Tests of LeakDetector."""
