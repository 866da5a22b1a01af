"""Builds one batch's gradient from any number of attempts."""
