"""The ``lightning-memguard`` command."""
