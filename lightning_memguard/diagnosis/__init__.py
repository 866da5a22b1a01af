"""Finds causes from plain values. Nothing here knows a Trainer."""
