"""Photograph a page down to its list of sections: python tools/screenshot.py PAGE PNG"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1140, "height": 1200}, device_scale_factor=1.5)
        tab.goto(Path(sys.argv[1]).resolve().as_uri())
        height = tab.evaluate("document.querySelector('section').offsetTop")
        tab.screenshot(path=sys.argv[2], clip={"x": 0, "y": 0, "width": 1140, "height": height})
