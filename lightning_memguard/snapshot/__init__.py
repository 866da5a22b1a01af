"""Saves what a step may change, compares it afterwards, and puts it back."""
