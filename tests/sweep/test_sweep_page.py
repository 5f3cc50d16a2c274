"""A sweep's report in a browser, against its CSV files, after its folder has moved."""

import base64
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from browser import chromium
from helpers import CHECKOUT, read_csv, save_scenario, small

from p2p_recon import open_sweep, run_sweep
from p2p_recon.cli import main
from p2p_recon.families.prototypes.isolated import IsolatedPeer
from p2p_recon.sweep.cell_pages import write_cell_pages

pytestmark = pytest.mark.draws

AWKWARD = """it's "a" $(touch made) <b>%41 #?"""
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        opened.set_window_size(1280, 900)
        yield opened


@pytest.fixture(scope="module")
def folder(tmp_path_factory, blobs):
    home = tmp_path_factory.mktemp("page")
    data = shutil.copy(blobs, home / f"{AWKWARD}.npz")
    save_scenario(
        home / "base.yaml", data, missions__count=3, missions__classes=1, evaluation__points=4
    )
    (home / "bad.py").write_text(
        "from p2p_recon.families.prototypes.isolated import IsolatedPeer\n"
        "class Bad(IsolatedPeer):\n"
        "    def on_mission(self, step, mission): raise ValueError('<i>no</i>')\n"
    )
    ways = {AWKWARD: "flood", "star": "central", "broken": "bad:Bad"}
    axes = {f"way {AWKWARD}": {name: {"gossip.protocol": way} for name, way in ways.items()}}
    sweep = {"base": "base.yaml", "axes": axes}
    (home / "a.yaml").write_text(yaml.safe_dump(sweep, sort_keys=False))
    assert main(["sweep", str(home / "a.yaml"), "--out", str(home / "first")]) == 1
    return (home / "first").rename(home / AWKWARD)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(row =>"
    return browser.execute_script(f"{script} [...row.cells].map(c => c.textContent))", selector)


def links(browser):
    found = browser.execute_script("return [...document.links].map(link => link.href)")
    return [Path(unquote(urlparse(link).path)) for link in found]


def fingerprint_after(browser, where):
    """Paste the page's command into a shell."""
    command = browser.find_element("id", "command").text
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-c", command], cwd=where, env=os.environ | {"PATH": path}, check=True)
    assert [each.name for each in where.iterdir()] == ["runs"]
    (summary,) = where.glob("runs/*/summary.json")
    return json.loads(summary.read_text())["fingerprint"]


def test_every_cell_is_listed_and_leads_to_its_details(browser, folder):
    rows = read_csv(folder / "results.csv")
    browser.get((folder / "report.html").as_uri())
    header, *listed = texts(browser, ".cells tr")
    assert header[1] == f"way {AWKWARD}"
    linked = links(browser)
    assert all(path.is_file() for path in linked)
    wanted = {*folder.glob("*.csv"), *folder.glob("table.*"), *folder.glob("figures/**/*.*")}
    assert wanted <= set(linked)
    for place, (row, shown) in enumerate(zip(rows, listed, strict=True)):
        assert shown[:4] == [row["cell"][:8], row[header[1]], row["seed"], row["status"]]
        browser.get((folder / "report.html").as_uri())
        browser.find_elements("css selector", ".cells a")[place].click()
        home = folder / "cells" / row["cell"]
        files = {path for path in home.rglob("*.*") if path.name != "cell.html"}
        assert set(links(browser)) == {*files, folder / "report.html", folder / "results.csv"}
        assert texts(browser, "#settings tr")[0] == [header[1], row[header[1]]]
        assert not browser.find_elements("css selector", "b, i")
        if row["status"] == "failed":
            assert "ValueError: <i>no</i>" in browser.find_element("id", "error").text
            continue
        assert shown[4] == f"{100 * float(row['accuracy']):.2f}"
        numbers = dict(texts(browser, "#numbers tr"))
        assert numbers["fingerprint"] == row["fingerprint"]
        for name in ("accuracy", "regret", "bytes_per_client", "pooled"):
            assert float(numbers[name]) == pytest.approx(float(row[name]))


def test_the_command_repeats_a_cell_from_anywhere(browser, folder, tmp_path):
    row = read_csv(folder / "results.csv")[0]
    browser.get((folder / "cells" / row["cell"] / "cell.html").as_uri())
    assert fingerprint_after(browser, tmp_path) == row["fingerprint"]


def test_the_command_repeats_a_cell_of_an_earlier_version(browser, tmp_path, monkeypatch):
    stored = open_sweep(shutil.copytree(CHECKOUT / "tests/stored/0.2/sweep", tmp_path / "old"))
    write_cell_pages(stored.folder, stored._record)
    browser.get((stored.folder / "cells" / stored.table["cell"][0] / "cell.html").as_uri())
    monkeypatch.setattr("p2p_recon.results.report.page.render_report", lambda _: "")
    _, *words = shlex.split(browser.find_element("id", "command").text)
    assert main([*words, "--out", str(tmp_path / "again")]) == 0
    summary = json.loads((tmp_path / "again/summary.json").read_text())
    assert summary["fingerprint"] == stored.table["fingerprint"][0]


def test_a_cell_with_a_python_object_says_how_to_give_it_again(
    browser, blobs, tmp_path, monkeypatch
):
    class Mine(IsolatedPeer):
        pass

    monkeypatch.setattr("p2p_recon.sweep.api.write_report", write_cell_pages)
    sweep = run_sweep(
        small(blobs, missions={"count": 2}), {"gossip.protocol": [Mine]}, out=tmp_path
    )
    browser.get((tmp_path / "cells" / sweep.table["cell"][0] / "cell.html").as_uri())
    assert not browser.find_elements("id", "command")
    monkeypatch.chdir(tmp_path)
    exec(browser.find_element("id", "python").text.replace("...", "Mine"), names := {"Mine": Mine})
    assert names["result"].summary["fingerprint"] == sweep.table["fingerprint"][0]


def test_against_bytes_the_references_are_those_of_the_same_moment(browser, folder):
    """Each line of the right panel must be its column of metrics.csv, on the panel's scales."""
    browser.get((folder / "report.html").as_uri())
    source = browser.find_element("css selector", "img[alt*='so far']").get_property("currentSrc")
    panel = ElementTree.fromstring(base64.b64decode(source.partition(",")[2])).find(
        f".//{SVG}g[@id='axes_2']"
    )
    paths = (group.find(f"{SVG}path") for group in panel if "line2d" in group.get("id"))
    lines = [np.array(re.findall(r"[\d.]+", path.get("d")), float).reshape(-1, 2) for path in paths]
    cells = [row["cell"] for row in read_csv(folder / "results.csv") if row["status"] == "done"]
    tables = [read_csv(folder / "cells" / cell / "metrics.csv") for cell in cells]
    wanted = [
        [(float(row["bytes_per_client"]), float(row[f"accuracy_{name}"])) for row in table]
        for name in ("pooled", "isolated", "mean")
        for table in tables
    ]
    wanted = [np.array([(np.log(x), y) for x, y in line if x]) for line in wanted]
    assert np.ptp(wanted[0][:, 1]) > 0.02  # Pooled moves, so a level line would be wrong.
    assert list(map(len, lines)) == list(map(len, wanted))
    for pixels, values in zip(np.vstack(lines).T, np.vstack(wanted).T, strict=True):
        assert np.polyval(np.polyfit(values, pixels, 1), values) == pytest.approx(pixels, abs=0.05)
