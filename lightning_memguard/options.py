"""Checks of constructor options. Each error names the valid values."""


def check_choice(name: str, value: object, *choices: object) -> None:
    """Require one of ``choices``. ``1`` does not pass for ``True``."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_count(name: str, value: object, *, least: int = 1) -> None:
    """Require an integer of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}")


def check_positive(name: str, value: object) -> None:
    """Require a number above 0."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} must be a number above 0; got {value!r}")
