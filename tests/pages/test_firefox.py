"""The site in Firefox, which Playwright cannot drive unless it is Playwright's own build."""

import shutil

import pytest
from test_pages import scene  # noqa: F401
from test_site import site  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(scope="module")
def phone():
    webdriver = pytest.importorskip("selenium.webdriver")
    firefox, driver = shutil.which("firefox-esr") or shutil.which("firefox"), shutil.which("geckodriver")
    if not (firefox and driver):
        pytest.skip("Firefox or geckodriver is not installed")
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = firefox, True
    options.add_argument("--headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        browser.browsing_context.set_viewport(browser.current_window_handle, {"width": 390, "height": 800})
        yield browser


def test_every_page_fits_a_phone_and_draws_its_plots(phone, site):
    drawn = 0
    for path in site.rglob("index.html"):
        phone.get(path.as_uri())
        phone.execute_script("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        inner, scrolled = phone.execute_script("return [innerWidth, document.documentElement.scrollWidth]")
        assert scrolled <= inner == 390, path
        heights = phone.execute_script("return [...document.querySelectorAll('svg')].map(svg => svg.clientHeight)")
        drawn += sum(height > 30 for height in heights)
    assert drawn > 10


def test_the_index_keeps_its_filter_and_order_in_the_address(phone, site):
    def listed():
        rows = phone.find_elements("css selector", "#entries tbody tr")
        return [row.get_attribute("data-name") for row in rows if row.is_displayed()]

    phone.get((site / "index.html").as_uri())
    everything = listed()
    phone.find_element("css selector", "button[value=verdict]").click()
    phone.find_element("name", "search").send_keys("entry")
    chosen = listed()
    assert 1 < len(chosen) < len(everything) and chosen != [name for name in everything if name in chosen]
    phone.get(phone.current_url)
    assert listed() == chosen
