"""Headless Chromium, and what a person does in it."""

import base64
import json
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>"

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

    def is_fault(said):
        # The browser itself logs each refused request. Those of the API are the page's to explain.
        path = said.location["url"].removeprefix(url)
        return said.type == "error" and not path.startswith(("/models", "/v1/", "/v2/"))

    page.on("console", lambda said: note(said.text, is_fault(said)))
    page.on("pageerror", lambda error: note(str(error)))
    page.on("request", lambda sent: note(sent.url, not sent.url.startswith((url, "data:"))))
    try:
        yield page, complaints
    finally:
        context.close()


def drop(page, files):
    page.evaluate(_DROP, {name: base64.b64encode(data).decode() for name, data in files.items()})


def url_of(service):
    return str(service.http.base_url).rstrip("/")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def pasted(command):
    shell = subprocess.run(["sh"], input=command, capture_output=True, text=True, check=True)
    return json.loads(shell.stdout)
