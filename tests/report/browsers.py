"""A common interface to Chromium (Playwright) and Firefox (Marionette), and font size extraction from PDFs."""

import base64
import re
import zlib
from pathlib import Path

import numpy as np
from helpers import wait_until

READY_SELECTOR = "body.ready"
WEBDRIVER_KEY_CODES = {"ArrowRight": "\ue014"}


class BrowserDriver:
    """Operations built on `navigate_to`, `wait_for_element` and `evaluate_script`, which the subclasses provide."""

    def open_page(self, path):
        """Open the HTML file at `path`, and wait until its script has finished."""
        self.navigate_to(Path(path).absolute().as_uri())
        self.wait_for_element(READY_SELECTOR)

    def map_elements(self, selector, expression):
        """Evaluate the JavaScript `expression` for each `element` that matches `selector`."""
        return self.evaluate_script(f"[...document.querySelectorAll(`{selector}`)].map((element) => {expression})")

    def get_texts(self, selector):
        """Return the text of each element that matches `selector`."""
        return self.map_elements(selector, "element.textContent")

    def get_text(self, selector):
        """Return the texts of the elements that match `selector`, joined by spaces."""
        return " ".join(self.get_texts(selector))


class ChromiumDriver(BrowserDriver):
    """A driver for a Playwright `page`."""

    def __init__(self, page):
        self.page = page
        self.navigate_to = page.goto
        self.navigate_back = page.go_back
        self.reload_page = page.reload
        self.evaluate_script = page.evaluate
        self.wait_for_element = page.wait_for_selector
        self.click_element = page.click
        self.press_key = page.keyboard.press
        self.fill_input = page.fill

    def select_option(self, selector, option):
        self.page.focus(selector)
        self.page.select_option(selector, option)

    def set_window_width(self, width):
        self.page.set_viewport_size({"width": width, "height": 800})

    def click_and_confirm(self, selector):
        self.page.once("dialog", lambda dialog: dialog.accept())
        self.click_element(selector)

    def download_text(self, selector, filename):
        """Click `selector`, and return the contents of the download, which must be named `filename`."""
        with self.page.expect_download() as download:
            self.click_element(selector)
        assert download.value.suggested_filename == filename
        return download.value.path().read_text()

    def print_pdf(self):
        return self.page.pdf(prefer_css_page_size=True)


class FirefoxDriver(BrowserDriver):
    """A driver for a Marionette session that saves its downloads in `download_directory`."""

    def __init__(self, marionette, download_directory):
        self.marionette = marionette
        self.download_directory = download_directory
        self.navigate_to = marionette.navigate
        self.navigate_back = marionette.go_back
        self.reload_page = marionette.refresh

    def wait_for_element(self, selector):
        return self.marionette.find_element("css selector", selector)

    def evaluate_script(self, expression):
        return self.marionette.execute_script(f"return {expression}")

    def click_element(self, selector):
        self.evaluate_script(f"document.querySelector(`{selector}`).scrollIntoView({{ block: 'nearest' }})")
        self.wait_for_element(selector).click()

    def press_key(self, key):
        key_code = WEBDRIVER_KEY_CODES.get(key, key)
        self.marionette.actions.sequence("key", "keyboard").key_down(key_code).key_up(key_code).perform()

    def fill_input(self, selector, text):
        input_element = self.wait_for_element(selector)
        input_element.clear()
        input_element.send_keys(text)

    def select_option(self, selector, option):
        """Select the option whose value or text is `option`, as Playwright does."""
        xpath = f"option[@value = '{option}' or . = '{option}']"
        self.wait_for_element(selector).find_element("xpath", xpath).click()
        self.evaluate_script(f"document.querySelector(`{selector}`).focus()")

    def set_window_width(self, width):
        self.marionette.set_window_rect(width=width, height=900)

    def click_and_confirm(self, selector):
        self.click_element(selector)
        self.marionette.switch_to_alert().accept()

    def download_text(self, selector, filename):
        """Click `selector`, and return the contents of the download, which must be named `filename`."""
        path = self.download_directory / filename
        path.unlink(missing_ok=True)
        self.click_element(selector)
        return wait_until(lambda: path.exists() and path.read_text())

    def print_pdf(self):
        a4_options = {"page": {"width": 21, "height": 29.7}}
        return base64.b64decode(self.marionette._send_message("WebDriver:Print", a4_options, key="value"))


def extract_font_sizes(pdf):
    """Return the font size in points, after all transformations, of each text string in the bytes `pdf`."""
    font_sizes = []
    for stream in re.findall(rb"stream\r?\n(x.*?)endstream", pdf, re.DOTALL):
        content = zlib.decompressobj().decompress(stream)
        if content.isascii() or b" Tf" in content:
            content_without_strings = re.sub(rb"\((?:\\.|[^\\)])*\)", b"", content, flags=re.DOTALL)
            font_sizes += parse_font_sizes(content_without_strings)
    return font_sizes


def parse_font_sizes(content):
    """Yield the effective font size at each text-showing operator of the PDF content stream `content`."""
    tokens = re.findall(rb"[\w.+-]+", content)
    scale_stack = [1]
    font_size = 0
    text_scale = 1

    def get_matrix_scale(operator_index):
        """Return the scale factor of the affine matrix in the six operands before `operator_index`."""
        linear_part = np.array(tokens[operator_index - 6 : operator_index - 2], float).reshape(2, 2)
        return abs(np.linalg.det(linear_part)) ** 0.5

    for index, token in enumerate(tokens):
        match token:
            case b"q":
                scale_stack.append(scale_stack[-1])
            case b"Q":
                scale_stack.pop()
            case b"cm":
                scale_stack[-1] *= get_matrix_scale(index)
            case b"Tm":
                text_scale = get_matrix_scale(index)
            case b"Tf":
                font_size = float(tokens[index - 1])
            case b"Tj" | b"TJ":
                yield font_size * text_scale * scale_stack[-1]
