"""Every private name of Lightning and torch that the package relies on."""
