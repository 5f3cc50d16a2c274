"""The replay in report.html, in a real browser."""

import csv
import subprocess

import numpy as np
import pytest
from browser import chromium, program
from helpers import CHECKOUT, small
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import p2p_recon
from p2p_recon.results.report import replay

NASTY = "z</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


class Page:
    def __init__(self, browser, folder):
        self.browser, self.folder = browser, folder
        browser.set_window_size(1100, 1200)
        browser.get((folder / "report.html").as_uri())

    def __getitem__(self, name):
        return self.browser.find_element("id", f"replay-{name}")

    def seek(self, time):
        script = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
        self.browser.execute_script(script, self["time"], time)

    @property
    def time(self):
        return float(self["time"].get_property("value"))

    def picture(self):
        return self.browser.execute_script("return arguments[0].toDataURL()", self["fleet"])

    def rows(self, name):
        with (self.folder / f"{name}.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def opened(browser, tmp_path):
    """Open the report of a scenario or a folder. No test may leave anything on the console."""

    def open_report(scenario):
        if isinstance(scenario, p2p_recon.Scenario):
            p2p_recon.run(scenario, out=(scenario := tmp_path / "run"))
        return Page(browser, scenario)

    yield open_report
    assert browser.get_log("browser") == []


@pytest.fixture(scope="module")
def eventful(blobs, tmp_path_factory):
    data = dict(np.load(blobs))
    data["labels"] = np.where(data["labels"] == 105, NASTY, data["labels"].astype(str))
    faults = [
        {"kind": "crash", "clients": [1], "at": "5s", "until": "9s"},
        {"kind": "partition", "at": "12s", "until": "16s"},
    ]
    names = [*range(5), NASTY]
    ring = [[name, names[at - 1]] for at, name in enumerate(names)]
    changes = {"evaluation.trace": True, "evaluation.points": 12, "network.loss": 0.2}
    scenario = small(data, faults=faults, topology=ring).replace(changes)
    p2p_recon.run(scenario, out=(folder := tmp_path_factory.mktemp("eventful")))
    return folder


def test_the_script_passes_its_linter():
    biome = program("biome", CHECKOUT / "node_modules/.bin")
    done = subprocess.run([biome, "ci", "--error-on-warnings"], cwd=CHECKOUT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_the_numbers_shown_are_those_of_the_csv_files(opened, eventful):
    page = opened(eventful)
    Select(page["client"]).select_by_value("2")
    metrics = {row["time"]: row for row in page.rows("metrics")}
    for row in [row for row in page.rows("clients") if row["client"] == "2"][::3]:
        page.seek(time := float(row["time"]) + 1e-7)
        sent, received = (f"{int(row[name]):,}" for name in ("bytes_sent", "bytes_received"))
        assert page["details"].text.endswith(
            f"accuracy {float(row['accuracy']):.1%}; {row['classes']} classes; "
            f"{sent} bytes sent; {received} received."
        )
        assert (
            f"mean accuracy {float(metrics[row['time']]['accuracy_mean']):.1%}"
            in page["status"].text
        )
        own = [
            [f"{float(at['sent']):.3f}", at["kind"], at["bytes"], at["fate"].replace("_", " ")]
            for at in page.rows("messages")
            if "2" in (at["sender"], at["receiver"]) and float(at["sent"]) <= time
        ]
        lines = page.browser.execute_script(
            "return [...arguments[0].tBodies[0].rows].map(r => [...r.cells].map(c => c.innerText))",
            page["messages"],
        )
        assert [[cells[0], *cells[2:]] for cells in lines] == own[::-1][:12]


def test_a_class_and_a_client_named_like_markup_stay_text(opened, eventful):
    page = opened(eventful)
    Select(page["colour"]).select_by_visible_text(f"Class {NASTY}")
    Select(page["client"]).select_by_visible_text(f"Client {NASTY}")
    changes = [row for row in page.rows("knowledge") if row["class"] == NASTY]
    for change in changes[::2]:
        page.seek(time := float(change["time"]) + 1e-7)
        count = sum(
            -1 if at["event"] == "forgot" else 1 for at in changes if float(at["time"]) < time
        )
        assert f"{count} of 6 know class {NASTY}" in page["status"].text
    assert page["details"].text.startswith(f"Client {NASTY}")
    assert not page.browser.find_elements("css selector", "img[src=x]")


def test_it_works_by_keyboard_and_by_mouse(opened, eventful):
    page = opened(eventful)
    page["fleet"].send_keys(Keys.DOWN * 3, Keys.END)
    assert page["details"].text.startswith("Client 1,")
    assert page.time == pytest.approx(float(page.rows("metrics")[-1]["time"]))
    page["fleet"].send_keys(Keys.HOME, Keys.SPACE)
    WebDriverWait(page.browser, 60, 0.05).until(lambda _: page.time > 0)
    page["play"].send_keys(Keys.ENTER)
    assert page["play"].text == "Play"
    page.seek(6)
    assert "now down or offline" in page["details"].text
    page.seek(13)
    assert "partition" in page["status"].text
    ActionChains(page.browser).click(page["curve"]).perform()
    assert 0.4 < page.time / float(page["time"].get_attribute("max")) < 0.5


def test_a_click_chooses_the_client_under_it(opened, blobs):
    page = opened(small(blobs, topology="grid", clients={"count": 9}))
    assert "With evaluation.trace: true" in page.browser.find_element("id", "replay").text
    ActionChains(page.browser).click(page["fleet"]).perform()
    assert page["details"].text.startswith("Client 4")


def test_it_fits_a_narrow_screen(opened, eventful):
    page = opened(eventful)
    phone = {"width": 340, "height": 700, "deviceScaleFactor": 2, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    page["fleet"].send_keys(Keys.DOWN, Keys.END)
    width = page.browser.execute_script("return document.documentElement.scrollWidth")
    page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert width <= 340


def test_idle_time_is_skipped(opened, blobs):
    contacts = [[0, 1, "100h", "101h"], [1, 2, "200h", "201h"]]
    changes = {"evaluation.trace": True, "evaluation.points": 1}
    page = opened(small(blobs, topology=contacts).replace(changes))
    Select(page["speed"]).select_by_value("1")
    page.seek(3600)
    page["play"].click()
    WebDriverWait(page.browser, 60, 0.05).until(lambda _: page.time > 40 * 3600)
    assert page.time > 40 * 3600


def test_clients_move(opened, blobs):
    topology = {"generator": "random_waypoint", "range": "1m", "duration": "60s"}
    page = opened(small(blobs, topology=topology, **{"runtime": {"until": "60s"}}))
    before = page.picture()
    page.seek(0.9 * float(page.rows("metrics")[0]["time"]))
    assert page.picture() != before


def test_a_large_run_is_sampled_and_says_so(opened, blobs, monkeypatch):
    for name in ("MAX_CLIENTS", "MAX_MESSAGES", "MAX_SCORES", "MAX_KNOWLEDGE", "MAX_SPANS"):
        monkeypatch.setattr(replay, name, 4 if name in ("MAX_CLIENTS", "MAX_SPANS") else 12)
    changes = {"gossip.protocol": "central", "evaluation.trace": True, "clients.count": 9}
    page = opened(small(blobs).replace(changes))
    page["fleet"].send_keys(Keys.UP, Keys.END)
    text = page.browser.find_element("id", "replay").text
    for said in ("Of 9 clients", "messages, one in", "one evaluation in", "can be followed"):
        assert said in text
    assert page["details"].text.startswith("The aggregator")


def test_a_run_of_the_release_has_a_report_without_it(opened, tmp_path):
    old = p2p_recon.open_run(CHECKOUT / "tests/stored/pretrained-0.1/finished")
    page = opened(old.save(tmp_path / "again"))
    assert old.clients == old.messages == {}
    assert not page.browser.find_elements("id", "replay")
    assert "Collective ascent" in page.browser.find_element("tag name", "body").text
