"""Real text of uneven length that comes with Python: its help topics."""

from pydoc_data.topics import topics


def paragraphs(shortest: int, longest: int) -> list[str]:
    """The distinct paragraphs of prose that have between so many characters."""
    found = (
        " ".join(text.split()) for name in sorted(topics) for text in topics[name].split("\n\n")
    )
    prose = (text for text in found if text[:1].isupper() and text.endswith("."))
    return [text for text in dict.fromkeys(prose) if shortest <= len(text) <= longest]
