"""Photograph a page down to its first section, or a phone's first screen of it."""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("png")
    parser.add_argument("--width", type=int, default=1140)
    parser.add_argument("--height", type=int, help="If left out, as far as the first section.")
    asked = parser.parse_args()
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": asked.width, "height": 800}, device_scale_factor=1.5)
        tab.goto(asked.page.resolve().as_uri())
        height = asked.height or tab.evaluate("document.querySelector('section').offsetTop")
        tab.screenshot(path=asked.png, full_page=True, clip={"x": 0, "y": 0, "width": asked.width, "height": height})
