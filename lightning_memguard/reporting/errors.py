"""Words an error in one line, and adds an explanation to the one that the user will see."""


def headline(error: BaseException) -> str:
    """An error's type and first line."""
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def attach(error: BaseException, text: str) -> bool:
    """Add to an error's message, and keep its type. False if it has no place for the text."""
    first = error.args[0] if error.args else ""
    # In the message rather than a note: Python 3.10 has none, and logs often drop them.
    if isinstance(first, str) and str(error) == first:
        error.args = (f"{first}\n\n[memguard] {text}".lstrip(),)
    elif hasattr(error, "add_note"):
        error.add_note(f"[memguard] {text}")
    else:
        return False
    return True
