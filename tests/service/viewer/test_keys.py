"""The viewer on a service that wants keys, in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.service.browser import button, drop, pasted, tab, url_of
from tests.service.harness import adder, running

pytestmark = pytest.mark.slow

ADMIN, INFER = "admin-5ecret", "it's-$ecret"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with running(tmp_path_factory.mktemp("keys"), "--admin-key", ADMIN, "--infer-key", INFER) as it:
        it.http.headers["Authorization"] = f"Bearer {ADMIN}"
        it.serve("adder", adder(1))
        yield it


@pytest.fixture
def page(browser, guarded):
    with tab(browser, url_of(guarded), permissions=["clipboard-read"]) as (opened, complaints):
        yield opened
    assert complaints == []


def enter(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def test_copy_gives_the_line_that_is_shown_and_never_a_key(page, monkeypatch):
    def copied():
        button(page, "Copy").click()
        line = page.evaluate("() => navigator.clipboard.readText()")
        assert line == page.locator(".command").inner_text()
        assert ADMIN not in line
        assert "$FUSELINE_INFER_KEY" in line
        return line

    page.goto("/")
    enter(page, INFER)
    expect(page.get_by_role("link", name="adder")).to_be_visible()
    drop(page, {"uploaded.onnx": adder(2)})
    button(page, "Upload").click()
    expect(page.get_by_role("dialog", name="Enter the admin key")).to_be_visible()
    enter(page, ADMIN)
    monkeypatch.setenv("FUSELINE_INFER_KEY", INFER)
    assert pasted(copied())["outputs"]["y"]["data"][0] == 3

    button(page, "Forget key").click()
    enter(page, ADMIN)  # which is good for reading too
    copied()


def test_a_wrong_admin_key_leaves_the_key_for_reading(page, guarded):
    page.goto("/")
    enter(page, INFER)
    button(page, "Delete adder").click()
    button(page, "Delete").click()
    enter(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("does not allow this")
    page.keyboard.type("half")
    assert page.wait_for_event("response", lambda got: got.url.endswith("/models")).status == 200
    page.keyboard.type(" typed")
    expect(page.get_by_label("Key", exact=True)).to_have_value("half typed")
    button(page, "Cancel").click()
    refusal = page.get_by_role("dialog", name="Nothing was deleted")
    expect(refusal.locator(".problem")).to_have_text("This change needs the admin key.")
    page.reload()
    expect(page.get_by_role("link", name="adder")).to_be_visible()
    assert guarded.get("/models/adder")["state"] == "ready"


def test_one_key_dialog_serves_every_request_that_waits_for_it(page):
    page.goto("/")
    button(page.get_by_role("dialog"), "Cancel").click()
    button(page, "Enter a key").click()
    enter(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("does not allow this")
    with page.expect_event("requestfinished", lambda sent: "addre" in sent.url):
        page.goto("/#/models/addre")
    enter(page, INFER)
    expect(page.locator(".notice")).to_contain_text("did you mean 'adder'?")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_the_example_is_offered_while_there_is_no_model(page):
    page.route("**/models", lambda route: route.fulfill(json={"models": []}))
    page.goto("/")
    button(page, "Try a tiny example").click()
    expect(page.get_by_label("Name")).to_have_value("example")


def test_the_apis_page_sends_the_key_but_leaves_it_out_of_its_commands(page):
    page.goto("/docs")
    button(page, "Authorize").click()
    page.locator(".modal-ux input").fill(ADMIN)
    page.keyboard.press("Enter")
    page.locator(".modal-ux .btn-done").click()
    listing = page.locator(".opblock-get", has=page.locator("[data-path='/models']"))
    listing.locator(".opblock-summary-control").click()
    button(listing, "Execute").click()
    expect(listing.locator(".live-responses-table")).to_contain_text('"adder"')
    expect(listing.locator(".curl-command")).to_contain_text("Authorization: Bearer YOUR_KEY")
    assert ADMIN not in page.content()
