"""Headless Chromium, and the page as a user sees it."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.server import wait_for

PROGRAMS = "chromium", "chromedriver"
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
)


def start_chromium(host="127.0.0.1"):
    """It can reach no other host. With both programs' paths given, Selenium fetches nothing."""
    browser, driver = paths = [shutil.which(program) for program in PROGRAMS]
    if not all(paths):
        raise FileNotFoundError(f"{' and '.join(PROGRAMS)} must be on PATH")
    os.environ |= {"SE_OFFLINE": "true", "SE_AVOID_STATS": "true"}
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in (*_FLAGS, f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}"):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # as root, Chromium does not start with its sandbox
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Page:
    def __init__(self, driver, timeout_s=60):
        self.driver, self._timeout_s = driver, timeout_s

    def emulate(self, width=1280, height=800, scheme="light", scale=1):
        screen = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def open(self, url, state="Ready"):
        self.driver.get(url)
        self.expect("#connection", state)
        return self

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def each(self, selector, expression):
        """The value of a JavaScript expression for each matching `node`, all at one moment."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
        return self.driver.execute_script(script, selector)

    def texts(self, selector):
        return self.each(selector, "node.textContent")

    def expect(self, selector, *texts):
        try:
            self.wait(lambda: self.texts(selector) == list(texts), f"{selector} to be {texts}")
        except AssertionError as error:
            error.add_note(f"It is {self.texts(selector)}")
            raise

    def wait(self, condition, what):
        return wait_for(condition, self._timeout_s, what)

    def type(self, selector, text):
        self.find(selector).clear()
        self.find(selector).send_keys(text)

    def press(self, *keys):
        """In whichever element has the focus."""
        self.driver.switch_to.active_element.send_keys(*keys)

    def begin(self, prompt, button="#send"):
        self.type("#prompt", prompt)
        self.find(button).click()

    def finish(self):
        self.wait(lambda: self.each("#stop", "node.ariaDisabled") == ["true"], "the turn's end")

    def send(self, prompt, button="#send"):
        self.begin(prompt, button)
        self.finish()
