"""A model's versions in a real browser, while others change them."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.service.browser import button, tab, url_of
from tests.service.harness import adder, parse, running

pytestmark = pytest.mark.slow

RENAMED = parse("g (int64[n] ids) => (int64[n] y) { y = Neg(ids) }")


def test_an_operator_activates_switches_and_deletes_versions(page, served, name):
    first = served.serve(name, adder(1), activate=False)["version"]
    page.goto("/")
    row, dialog = page.get_by_role("row", name=name), page.get_by_role("dialog")
    expect(row.locator(".pill")).to_have_text("inactive")
    expect(row).to_contain_text("No version is the default")
    row.get_by_role("link", name=name).click()
    button(page, "Make default").click()
    button(dialog, "Make default").click()
    expect(page.locator(".title .pill")).to_have_text("ready")
    assert served.answer(name, {"x": [1]}) == [2]

    # A version comes while the dialog that would delete it is open.
    button(page, "Delete model").click()
    expect(dialog).to_contain_text("with its 1 version,")
    second = served.serve(name, RENAMED)["version"]
    button(dialog, "Delete").click()
    expect(dialog).to_contain_text("with its 2 versions,")
    expect(dialog.get_by_role("alert")).to_contain_text("changed while this was open")
    button(dialog, "Cancel").click()

    menu = page.get_by_label("Version", exact=True)
    expect(menu.locator("option:checked")).to_have_text(f"version {second} (default)")
    expect(page.locator(".command")).to_contain_text('"ids"')
    warnings = served.get(f"/models/{name}")["warnings"]
    assert warnings
    expect(page.locator("main .warning li")).to_have_text(warnings)
    page.get_by_role("link", name="Models").click()
    expect(row.locator(".caution")).to_have_text(f"{warnings[0]} ({len(warnings) - 1} more)")
    page.go_back()

    menu.focus()
    for key, port in (("ArrowUp", '"x"'), ("ArrowDown", '"ids"'), ("ArrowUp", '"x"')):
        page.keyboard.press(key)
        expect(page.locator(".command")).to_contain_text(port)
        expect(menu).to_be_focused()
    button(page, "Make default").click()
    expect(dialog).to_contain_text(f"version {first}, in place of version {second}")
    button(dialog, "Make default").click()
    expect(menu.locator("option:checked")).to_have_text(f"version {first} (default)")
    expect(page.locator("main .warning li").first).to_be_visible()
    assert served.answer(name, {"x": [1]}) == [2]

    button(page, "Delete version").click()
    expect(dialog).to_contain_text("This version, which is the default,")
    button(dialog, "Delete").click()
    expect(menu).to_be_hidden()
    assert served.get(f"/models/{name}")["versions"] == [second]
    served.http.post(f"/v2/repository/models/{name}/unload")
    expect(page.locator(".notice")).to_contain_text("This model is unloaded")
    served.http.delete(f"/models/{name}")
    expect(page.locator(".notice")).to_contain_text("No such model")


def test_a_poll_that_finds_nothing_new_leaves_the_page_alone(page):
    page.goto("/#/models/layers")
    page.locator(".box").last.click()
    for _ in range(2):
        page.wait_for_event("requestfinished")
    expect(page.locator(".box").last).to_be_focused()


def test_each_page_comes_back_by_itself_when_the_service_does(page):
    for address, content in (("/", ".models"), ("/#/models/layers", ".tiles")):
        page.goto(address)
        expect(page.locator(content)).to_be_visible()
        page.context.set_offline(True)
        expect(page.locator(".notice")).to_contain_text("No connection")
        page.context.set_offline(False)
        expect(page.locator(content)).to_be_visible()


def test_open_pages_outlast_a_restart_of_the_service(browser, tmp_path):
    with ExitStack() as tabs:
        with running(tmp_path) as before:
            before.serve("kept", adder(1))
            listing, _ = tabs.enter_context(tab(browser, url_of(before)))
            model = listing.context.new_page()
            listing.goto("/")
            model.goto("/#/models/kept")
            expect(listing.locator(".models")).to_be_visible()
            expect(model.locator(".command")).to_be_visible()
        for each in (listing, model):
            expect(each.locator(".notice")).to_contain_text("No connection")
        with running(tmp_path, "--port", str(before.http.base_url.port)):
            expect(listing.get_by_role("row", name="kept")).to_contain_text("ready")
            expect(model.locator(".command")).to_contain_text('"kept"')


def test_a_plan_that_keeps_failing_keeps_its_reason_on_the_page(page):
    refusal = {"error": "there is no memory", "code": "not_ready"}
    page.route("**/plan?*", lambda route: route.fulfill(status=503, json=refusal))
    page.goto("/#/models/layers")
    expect(page.locator(".notice")).to_contain_text("There is no memory")
    page.wait_for_event("requestfinished", lambda sent: "/plan" in sent.url)
    expect(page.locator(".notice")).to_contain_text("There is no memory")
    page.unroute("**/plan?*")
    expect(page.locator(".tiles")).to_be_visible()
