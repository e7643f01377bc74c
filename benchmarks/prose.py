"""Paragraphs of English that people wrote, from the language reference that ships with Python."""

import re
from pydoc_data.topics import topics

_PROSE = re.compile(r"[A-Z][\w ,.;:()\u2019\u201c\u201d-]{200,600}\.")


def paragraphs(count: int) -> list[str]:
    """Spread evenly over the reference. Those with code or markup in them are left out."""
    blocks = (" ".join(block.split()) for text in topics.values() for block in text.split("\n\n"))
    found = sorted(set(filter(_PROSE.fullmatch, blocks)))
    return [found[i * len(found) // count] for i in range(count)]
