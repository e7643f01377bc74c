"""Showing text that came from a model file."""


def printable(text: str) -> str:
    """Control characters as escapes, so that a node's name can't drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
