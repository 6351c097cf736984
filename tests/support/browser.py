"""Headless Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.harness.programs import MissingProgramError


@contextmanager
def launch_browser():
    executable_path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if executable_path is None:
        raise MissingProgramError("no Chromium on PATH; on Debian, apt-get install chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)
