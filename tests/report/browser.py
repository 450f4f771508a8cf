"""Debian's Chromium, without a screen and without a network."""

import shutil

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait


def start_browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for argument in ("headless=new", "no-sandbox", "disable-dev-shm-usage", "window-size=1500,1000"):
        options.add_argument(f"--{argument}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def load(browser, path):
    """Returns the seconds until the page had drawn everything."""
    browser.get(path.absolute().as_uri())
    ready = WebDriverWait(browser, 60).until(
        lambda _: browser.execute_script("return document.body.dataset.readyAfter")
    )
    return int(ready) / 1000
