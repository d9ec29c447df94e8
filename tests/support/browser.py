"""Headless Chromium for tests of HTML pages. A test module imports both fixtures by name."""

import shutil

import pytest

DESKTOP = {"width": 1280, "height": 900}
PHONE = {"width": 375, "height": 740}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("needs Chromium on the PATH")
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=executable) as chromium,
    ):
        yield chromium


@pytest.fixture
def visit(browser):
    """Return a function that opens a URL or a path, with the keyword arguments of `Browser.new_page`.

    A script error or a dialog in any opened page fails the test.
    """
    pages = []
    errors = []

    def dismiss_dialog(dialog):
        errors.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    def open_page(location, **options):
        page = browser.new_page(**{"viewport": DESKTOP} | options)
        pages.append(page)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", dismiss_dialog)
        page.goto(location if isinstance(location, str) else location.resolve().as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not errors


def has_horizontal_overflow(page):
    """Return whether the document is wider than the viewport."""
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")
