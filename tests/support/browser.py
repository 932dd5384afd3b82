"""The machine's own Chromium, driven by Playwright."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@asynccontextmanager
async def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "this needs Chromium on the PATH; on Debian: apt-get install chromium"
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program, args=FLAGS) as browser,
    ):
        yield browser
