"""Makes what a user or a store supplied safe to show."""


def escape_unprintable(text: str) -> str:
    """Returns the text with escape codes, line breaks and direction marks spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
