"""Browsers and a denoised run for the report tests. Each test module shares one process of each browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from report.browsers import ChromiumDriver, FirefoxDriver
from report.high_motion_run import denoise_high_motion_run

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
FIREFOX_PATH = shutil.which("firefox-esr") or shutil.which("firefox")


@pytest.fixture(scope="module")
def chromium():
    """Yield a headless Chromium, controlled by Playwright."""
    if not CHROMIUM_PATH:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH)
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    """Yield a Chromium page, and fail the test if it logs an error or makes a network request."""
    with chromium.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        local_schemes = ("file:", "data:", "blob:", "http://127.0.0.1:")
        page.on("request", lambda request: request.url.startswith(local_schemes) or errors.append(request.url))
        yield page
    assert not errors


@pytest.fixture(scope="module")
def download_directory(tmp_path_factory):
    """Return the directory in which Firefox saves downloads."""
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def firefox(tmp_path_factory, download_directory):
    """Yield a headless Firefox, controlled by Marionette because Playwright supports only its own build."""
    if not FIREFOX_PATH:
        pytest.skip("Firefox is not installed")
    marionette = pytest.importorskip("marionette_driver.marionette")
    log_path = tmp_path_factory.mktemp("firefox") / "firefox.log"
    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(download_directory),
        "browser.download.alwaysOpenPanel": False,
    }
    browser = marionette.Marionette(bin=FIREFOX_PATH, headless=True, port=0, gecko_log=str(log_path), prefs=preferences)
    browser.start_session()
    browser.timeout.implicit = 20
    yield browser
    browser.quit(in_app=False, clean=True)


@pytest.fixture(params=["chromium", "firefox"])
def driver(request, download_directory):
    """Return a driver for each browser, with a desktop-sized window."""
    if request.param == "chromium":
        driver = ChromiumDriver(request.getfixturevalue("page"))
    else:
        driver = FirefoxDriver(request.getfixturevalue("firefox"), download_directory)
    driver.set_window_width(1280)
    return driver


@pytest.fixture(scope="session")
def study_directory(small_simulation, tmp_path_factory):
    """Return the output directory of one denoised run with high motion and one all-zero volume."""
    return denoise_high_motion_run(small_simulation, tmp_path_factory.mktemp("batch"))


@pytest.fixture
def report_directory(study_directory, tmp_path):
    """Return a copy of `study_directory` at a new path, so that the browser has no stored state for its reports."""
    return shutil.copytree(study_directory, tmp_path / "out")
