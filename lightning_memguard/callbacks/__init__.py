"""The callbacks. Their hooks forward to the packages that decide."""

from lightning_memguard.callbacks.old_pickles import restore_names

restore_names()
