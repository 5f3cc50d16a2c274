"""A run's report outside the replay: what it says of each family, on a phone and in the dark."""

import base64
import csv
import io
import re

import numpy as np
import pytest
import sgd_helpers
from browser import chromium
from helpers import in_domains, small
from PIL import Image

import p2p_recon
from p2p_recon import SgdPeer, run

pytestmark = pytest.mark.draws

PARTITION = [{"kind": "partition", "at": "2s", "until": "6s"}]
SIZES = """
const source = atob(arguments[0].currentSrc.split(",")[1]);
const svg = new DOMParser().parseFromString(source, "image/svg+xml");
const scale = arguments[0].width / svg.documentElement.viewBox.baseVal.width;
return [...svg.querySelectorAll("text, tspan")]
    .flatMap((text) => text.getAttribute("style")?.match(/[\\d.]+(?=px)/) ?? [])
    .map((size) => scale * size);
"""


def sgd(name="dpsgd", **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    return sgd_helpers.scenario(name, "linear", sgd_helpers.KITE, {"gossip.every": "1s"} | keys)


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def folders(blobs, shifted, tmp_path_factory):
    home = tmp_path_factory.mktemp("reports")
    run(small(blobs, faults=PARTITION), out=home / "prototypes")
    run(
        sgd(faults=PARTITION, learner__options__reference_epochs=1),
        out=home / "sgd",
    )
    run(in_domains(shifted, "fedavg", missions={"rounds": 1}), out=home / "domains")
    return home


def show(browser, folder, width=1100, scheme="light"):
    screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    theme = {"name": "prefers-color-scheme", "value": scheme}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [theme]})
    browser.get((folder / "report.html").as_uri())


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.innerText)"
    return browser.execute_script(script, selector)


def column(folder, name):
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        return np.array([float(row[name] or "nan") for row in csv.DictReader(file)])


@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("prototypes", {"How each class spread", "What each component could reach"}),
        ("sgd", {"Loss", "Consensus distance", "Staleness", "Who holds what"}),
        ("domains", {"Domains", "Loss"}),
    ],
)
def test_a_family_has_its_own_sections_under_the_final_numbers(browser, folders, family, own):
    show(browser, folder := folders / family)
    shared = {"Replay", "Summary", "Collective ascent", "Traffic", "Scenario"}
    shared.add("On each client's own test rows")
    assert set(texts(browser, "h2")) - shared == own
    assert texts(browser, "h2")[:2] == ["Replay", "Summary"]
    finals = [column(folder, f"accuracy_{key}")[-1] for key in ("mean", "pooled", "isolated")]
    (sentence,) = texts(browser, "#outcome")
    assert sorted(re.findall(r"[\d.]+%", sentence)) == sorted(f"{each:.1%}" for each in finals)
    assert ("prototype" in texts(browser, "body")[0]) == (family != "sgd")


@pytest.mark.parametrize(
    ("alt", "name"),
    [
        ("Consensus", "consensus_distance"),
        ("Staleness", "staleness_rounds"),
        ("losses", "loss_test"),
    ],
)
def test_the_curves_of_sgd_are_those_of_the_csv_file(browser, folders, alt, name):
    show(browser, folders / "sgd")
    source = browser.find_element("css selector", f"img[alt*={alt}]").get_property("currentSrc")
    svg = base64.b64decode(source.split(",")[1]).decode()
    dots = re.findall(r'<use [^>]* x="(.*?)" y="(.*?)" style="fill: #0072b2', svg)
    xs, ys = np.array(dots[:-1], float).T  # The last is in the legend.
    times, values = (column(folders / "sgd", each) for each in ("time", name))
    times, values = times[np.isfinite(values)], values[np.isfinite(values)]
    assert np.corrcoef(xs, times)[0, 1] > 0.99999
    with np.errstate(all="ignore"):
        assert any(np.corrcoef(ys, each)[0, 1] < -0.99999 for each in (values, np.log(values)))


@pytest.mark.parametrize("family", ["prototypes", "sgd", "domains"])
def test_a_phone_shows_readable_text_and_no_sideways_scrolling(browser, folders, family):
    show(browser, folders / family, 400)
    browser.execute_script("document.querySelectorAll('details').forEach((it) => it.open = true)")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 400
    pictures = browser.find_elements("css selector", "picture img")
    assert len(pictures) >= 3
    assert min(min(browser.execute_script(SIZES, each)) for each in pictures) >= 10


def test_the_dark_swaps_paper_and_ink_and_keeps_a_colour_scale(browser, folders):
    def pixels(scheme):
        show(browser, folders / "domains", 400, scheme)
        shot = browser.find_element("css selector", "img[alt*=domain]").screenshot_as_png
        return np.array(Image.open(io.BytesIO(shot)).convert("RGB"), int)

    light, dark = pixels("light"), pixels("dark")
    is_cell = np.ptp(light, axis=2) > 80
    assert is_cell.mean() > 0.1
    assert (light[is_cell] == dark[is_cell]).all(axis=1).mean() > 0.8
    title = np.s_[2:22]
    assert np.median(dark[title]) < 40 < 200 < dark[title].max()
    assert light[title].min() < 60 < 250 < np.median(light[title])
    script = "return getComputedStyle(document.querySelector('picture + p')).color"
    assert min(map(int, re.findall(r"\d+", browser.execute_script(script)))) > 160


class Chatter(SgdPeer):
    def on_link_up(self, step, neighbour):
        step.set_timer(1_000_000 * (1 + neighbour), neighbour)

    def on_timer(self, step, tag):
        if tag in step.links:
            step.send(tag, b"hello")


@pytest.mark.parametrize("name", [*sgd_helpers.METHODS, Chatter])
def test_staleness_is_what_the_trace_shows(name):
    keys = {"learner__name": "sgd", "gossip__protocol": name} if name is Chatter else {}
    method = "dpsgd" if keys else name
    result = run(sgd(method, evaluation__trace=True, network__loss=0.3, **keys))
    sent, wanted = result.messages, []
    for time in result.metrics["time"]:
        has_come = (
            (sent["fate"] == "delivered") & (sent["arrived"] <= time) & (sent["receiver"] < 5)
        )
        latest = {}
        for *pair, arrived in zip(
            *(sent[key][has_come] for key in ("sender", "receiver", "arrived")), strict=True
        ):
            latest[*pair] = max(arrived, latest.get((*pair,), 0))
        ages = [(time - each + 1e-9) // result.summary["every"] for each in latest.values()]
        wanted.append(np.mean(ages) if ages else np.nan)
    assert np.nanmax(wanted) > 0
    np.testing.assert_allclose(result.metrics["staleness_rounds"], wanted)


def test_no_line_runs_through_a_time_at_which_nobody_was_up(blobs):
    crash = {"kind": "crash", "clients": [0, 1], "at": "50s", "until": "51s"}
    result = run(small(blobs, clients={"count": 2}, faults=[crash]))
    assert np.isfinite(result.metrics["accuracy_mean"]).all()
    times = result.plot().axes[0].lines[0].get_xdata()
    (gap,) = np.flatnonzero(np.isnan(times))
    assert times[gap - 1] < 50 < times[gap + 1]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"learner__learning_rate": 10, "learner__weight_decay": 1},
            r"^Training diverged on \d clients?: after",
        ),
        ({"faults": [{"kind": "crash", "clients": [1], "at": "2s"}]}, "4 of 5 clients still run"),
        ({"faults": [{"kind": "crash", "clients": [*range(5)], "at": "2s"}]}, "no client was left"),
        ({"gossip__protocol": "isolated"}, r"nothing sent, the 5 clients had .*%\.$"),
        ({"runtime__until": "2.001s"}, "^Time ran out"),
    ],
)
def test_the_opening_sentence_tells_what_went_wrong(keys, words):
    assert re.search(words, re.search("<p>(.*?)</p>", run(sgd(**keys))._repr_html_())[1])


def test_a_limited_trace_is_said_to_be_limited_and_no_class_spreads_in_sgd(folders):
    assert "limited" in repr(run(sgd(evaluation__trace=True, evaluation__trace_clients=[0])))
    assert not p2p_recon.open_run(folders / "sgd").plot("spread").axes[0].has_data()
