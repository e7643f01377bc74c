"""Reads the manual: its pages, their links and anchors, and the blocks that a reader would run."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from markdown_it import MarkdownIt

from tests.service.harness import ROOT

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))
TASK_PAGES = sorted((ROOT / "docs").glob("*.md"))


@dataclass(frozen=True)
class Step:
    """A `sh` or `python` block, with the `text` or `json` block that comes straight after it."""

    place: str
    language: str
    code: str
    shown: str | None = None
    marks: tuple[str, ...] = ()  # the words after the language of that second block


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def steps(page):
    found, follows_step = [], False
    for token in _tokens(page):
        language, *marks = token.info.split() or [""]
        if language in ("sh", "python"):
            found.append(Step(f"{page.name}:{token.map[0] + 1}", language, token.content))
        elif language in ("text", "json") and follows_step:
            found[-1] = replace(found[-1], shown=token.content, marks=tuple(marks))
        follows_step = language in ("sh", "python")
    return found


def links(page):
    """The targets of its links and images, but for those that name a host."""
    inline = (child for token in _tokens(page) for child in token.children or ())
    targets = (child.attrGet("href") or child.attrGet("src") for child in inline)
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens, found = _tokens(page), []
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            title = "".join(child.content for child in heading.children)
            found.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    return {
        f"{anchor}-{earlier}" if (earlier := found[:n].count(anchor)) else anchor
        for n, anchor in enumerate(found)
    }
