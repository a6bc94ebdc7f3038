"""Drives the explorer in a browser, as a visitor would."""

import os
from pathlib import Path

from playwright.sync_api import expect

from tests.support.harness import wait_until

LOOKS = {"light": ("light", 1280, 900), "dark": ("dark", 1280, 900), "phone": ("light", 375, 740)}
_BACKGROUNDS = {"light": "rgb(247, 248, 251)", "dark": "rgb(15, 17, 23)"}
# A card clips what is too wide for it, so each must be measured as well as the page.
_MEASURE = """() => ({
    background: getComputedStyle(document.body).backgroundColor,
    tooWide: [document.documentElement, ...document.querySelectorAll("section.card, .figures")]
        .filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.innerText.slice(0, 60)),
})"""
_CHARTS_FIT = """() => [...document.querySelectorAll("[data-chart]")]
    .every((chart) => Math.abs(chart.querySelector(".main-svg").clientWidth - chart.clientWidth) < 2)"""


class Visit:
    """Records as a problem any request to another host, dialog, script error or breach of the security policy."""

    def __init__(self, page, url, path=""):
        self.page, self.url, self.problems = page, str(url).rstrip("/"), []
        page.set_default_timeout(60_000)
        expect.set_options(timeout=30_000)
        self._listeners = {
            "request": lambda asked: asked.url.startswith((self.url, "data:")) or self.problems.append(asked.url),
            "dialog": lambda dialog: self.problems.append(dialog.message),
            "pageerror": lambda error: self.problems.append(error.message),
            "console": lambda message: "Content Security" in message.text and self.problems.append(message.text),
        }
        for name, listener in self._listeners.items():
            page.on(name, listener)
        self.open(path)

    def end(self):
        """Leaves the page ready for another visit."""
        self.page.goto("about:blank")
        for name, listener in self._listeners.items():
            self.page.remove_listener(name, listener)

    def open(self, path):
        self.page.goto(self.url + path)

    def search(self, text):
        self.page.get_by_role("searchbox").fill(text)
        with self.page.expect_navigation():
            self.page.keyboard.press("Enter")

    def click(self, name):
        with self.page.expect_navigation():
            self.page.get_by_role("link", name=name, exact=True).first.click()

    def apply(self, values):
        """Fills in the form above a list, by its fields' labels, and sends it."""
        for label, text in values.items():
            field = self.page.get_by_label(label, exact=True)
            (field.select_option if field.evaluate("(field) => !!field.options") else field.fill)(text)
        with self.page.expect_navigation():
            self.page.locator(".filters button").click()

    def texts(self, selector):
        return [" ".join(text.split()) for text in self.page.locator(selector).all_inner_texts()]

    def figures(self):
        return dict(zip(self.texts(".figures dt"), self.texts(".figures dt + dd"), strict=True))

    def look(self, name):
        scheme, width, height = LOOKS[name]
        self.page.emulate_media(color_scheme=scheme)
        self.page.set_viewport_size({"width": width, "height": height})

    def wait_for_charts(self):
        """Waits until every chart is drawn at the size of its box, which takes a moment after a change of look."""
        expect(self.page.locator("[data-chart]:not(:has(.main-svg))")).to_have_count(0)
        wait_until(lambda: self.page.evaluate(_CHARTS_FIT), 20)

    def says(self, *texts):
        for text in texts:
            expect(self.page.locator("main")).to_contain_text(text)
        assert "Internal error" not in self.page.locator("main").inner_text()
        assert not self.problems, self.problems

    def shows(self, name, *texts):
        """Checks the page's text, and that it fits and has its colours in each look.

        With LUMEN_TEST_SCREENSHOTS set to a folder, the page is saved there in each look.
        """
        self.says(*texts)
        for look in "dark", "phone", "light":
            self.look(look)
            assert self.page.evaluate(_MEASURE) == {"background": _BACKGROUNDS[LOOKS[look][0]], "tooWide": []}, (
                name,
                look,
            )
            if folder := os.environ.get("LUMEN_TEST_SCREENSHOTS"):
                self.wait_for_charts()
                self.page.screenshot(path=Path(folder) / f"{name}-{look}.png", full_page=True)
        self.wait_for_charts()
        assert not self.problems, self.problems
