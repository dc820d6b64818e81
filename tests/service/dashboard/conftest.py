import contextlib
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

TIMEOUT_MS = 300_000  # the render worker has the lowest priority on the machine
# Divides the refresh intervals by ten, and leaves the request timeout unchanged.
FAST_REFRESH_SCRIPT = """
    const originalSetTimeout = setTimeout;
    window.setTimeout = (callback, ms) => originalSetTimeout(callback, ms > 3000 ? ms : ms / 10);
"""

expect.set_options(timeout=TIMEOUT_MS)


class Tab:
    """A browser page that records its requests and errors."""

    def __init__(self, page):
        self.page, self.requests, self.errors = page, [], []
        page.set_default_timeout(TIMEOUT_MS)
        page.add_init_script(FAST_REFRESH_SCRIPT)
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("dialog", lambda dialog: (self.errors.append("a dialog opened"), dialog.dismiss()))

    def sign_in(self, key):
        self.page.get_by_label("Admin key").fill(key)
        self.page.keyboard.press("Enter")

    def open_view(self, server, path="", section=""):
        self.page.goto(f"{server.url}/#{path.rpartition('/')[2]}{section and '/' + section}")
        self.sign_in(server.admin_key)
        expect(self.page.locator("#view h1")).to_be_visible()

    def click_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def open_section(self, name):
        self.page.get_by_role("link", name=name, exact=True).click()
        expect(self.page.locator("[aria-current]")).to_have_text(name)

    def submit_form(self, button_name, values_by_label, expected_text):
        """Fill in the fields, press the button, and wait for `expected_text` anywhere on the page."""
        for label, value in values_by_label.items():
            field = self.page.get_by_label(label, exact=True)
            if isinstance(value, dict):
                field.set_input_files(value | {"mimeType": "text/csv"})
            elif isinstance(value, bool):
                field.set_checked(value)
            elif field.evaluate("field => field.matches('select')"):
                field.select_option(value)
            else:
                field.fill(value)
        self.click_button(button_name)
        self.expect_text(expected_text)

    def download_file(self, button_name):
        with self.page.expect_download() as download:
            self.click_button(button_name)
        return Path(download.value.path()).read_text("utf-8")

    def expand_details(self):
        self.page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")

    def expect_text(self, text):
        expect(self.page.locator("body")).to_contain_text(text, use_inner_text=True)

    def assert_no_side_effects(self, server, *expected_statuses):
        """Assert no external requests, no cookies, and no errors but HTTP's, which Chromium logs too."""
        urls = [url.removeprefix("blob:") for url in self.requests]
        assert [url for url in urls if not url.startswith(server.url + "/")] == []
        assert {re.sub(r".*status of (\d+).*", r"\1", error) for error in self.errors} == set(
            expected_statuses
        )
        assert self.page.context.cookies() == []


@pytest.fixture
def tab(browser):
    with contextlib.closing(
        browser.new_context(viewport={"width": 375, "height": 700}, timezone_id="Asia/Tokyo")
    ) as context:
        yield Tab(context.new_page())
