"""Headless Chromium, and what a person does in it."""

import base64
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

_PATIENCE_MS = 120_000  # a build on busy cores is slow
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
_DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, text] of Object.entries(files)) {
        dataTransfer.items.add(new File([Uint8Array.from(atob(text), c => c.charCodeAt(0))], name));
    }
    for (const type of ["dragover", "drop"]) {
        const event = new DragEvent(type, {dataTransfer, bubbles: true, cancelable: true});
        document.querySelector("main").dispatchEvent(event);
    }
}"""


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need Chromium on PATH: apt-get install chromium"
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-sync", "--no-first-run", *_OFFLINE]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@contextmanager
def tab(browser, url, **settings):
    """A page, and its complaints: errors in the console, and requests to anything but `url`."""
    context = browser.new_context(base_url=url, **settings)
    context.set_default_timeout(_PATIENCE_MS)
    page, complaints = context.new_page(), []

    def note(text, wrong=True):
        if wrong:
            complaints.append(text)

    page.on("console", lambda said: note(said.text, said.type == "error"))
    page.on("pageerror", lambda error: note(str(error)))
    page.on("request", lambda sent: note(sent.url, not sent.url.startswith((url, "data:"))))
    try:
        yield page, complaints
    finally:
        context.close()


def drop(page, files):
    page.evaluate(_DROP, {name: base64.b64encode(data).decode() for name, data in files.items()})
