import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.e2e.conftest import project, tools  # noqa: F401
from tests.e2e.project import PATIENCE

NAMES = ("chromium", "chromium-browser", "google-chrome")
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="session")
def browser():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    assert path, "these tests need Chromium: put it on PATH, or its path in $CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A script's error, or a breach of the content security policy, fails the test."""
    page = browser.new_page(viewport={"width": 1360, "height": 820})
    page.set_default_timeout(PATIENCE * 1000)
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda said: "Failed to load resource" in said.text or faults.append(said.text))
    yield page
    page.close()
    assert faults == []
