"""Headless Chromium for the tests that look at a page."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any, NoReturn

import pytest


def _missing(what: str) -> NoReturn:
    reason = f"{what} is not installed"
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI must not skip the browser tests")
    pytest.skip(reason)


@contextlib.contextmanager
def chromium_page(width: int = 1280, height: int = 900, **options: Any) -> Iterator[Any]:
    """A Playwright page. `options` go to `Browser.new_page`."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        _missing("Chromium")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        _missing("Playwright")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        try:
            yield browser.new_page(viewport={"width": width, "height": height}, **options)
        finally:
            browser.close()
