"""A headless Chromium that opens local files, and has no use for a network."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE localhost",
)


def program(name, path=None):
    """Find a program. Without it the test is skipped, or fails if browser tests are required."""
    if not (found := shutil.which(name, path=path)):
        is_required = os.environ.get("P2P_RECON_TEST_BROWSER") == "required"
        (pytest.fail if is_required else pytest.skip)(f"needs {name}")
    return found


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in FLAGS + ("--no-sandbox",) * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With the driver's path given, selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as browser:
        yield browser
