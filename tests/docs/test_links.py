import pytest

from tests.docs.pages import PAGES, README, anchors, links
from tests.service.harness import ROOT


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    _, table = README.read_text().split("## Documentation")
    assert [page for page in PAGES if f"]({page.relative_to(ROOT)})" not in table] == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `precision: int8`\n## Twice\n## Twice\n```sh\n# comment\n```\n"
        "[a](#precision-int8) [b](page.md#twice-1) [c](#comment) ![d](gone.png) [e](https://e.test)"
    )
    assert [link for link in links(page) if not resolves(page, link)] == ["#comment", "gone.png"]
