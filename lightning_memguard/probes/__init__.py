"""Reads the outside systems, one a module."""
