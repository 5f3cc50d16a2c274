"""What a sweep gives a paper: one style a method, whole intervals, tables, and lasting cells."""

import json
import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import read_csv, save_blobs, small

from p2p_recon import SweepResult, __version__, run_sweep
from p2p_recon.sweep import cells
from p2p_recon.sweep.columns import FACTS, MEASURES, VERSION
from p2p_recon.sweep.paper import paper_tables
from p2p_recon.sweep.store import Row, SweepRecord

THRIFTY = {"protocol": "thrifty"}
AXES = {"gossip.protocol": ["flood", "central"], "network.loss": [0, 0.3]}


def made_up(**regrets):
    """Each method has a regret for each seed. Isolated's is 10 points."""
    values = dict.fromkeys(MEASURES, 1.0) | dict.fromkeys(FACTS) | {"status": "done", VERSION: "9"}
    values |= {"isolated_regret": 0.1, "bytes_per_client": 500, "floor": 100, "floors": 5}
    rows = [
        Row({"way": name}, seed, name, "int8", None, values | {"regret": at, "accuracy": 0.8 - at})
        for name, own in regrets.items()
        for seed, at in enumerate(own)
    ]
    return SweepResult(SweepRecord("made up", {"way": True}, rows, []), None)


@pytest.fixture(scope="module")
def swept(blobs, tmp_path_factory):
    return run_sweep(small(blobs), AXES, 2, out=tmp_path_factory.mktemp("swept"))


def test_a_method_has_one_colour_and_marker_in_every_figure(swept):
    looks = {"flood": set(), "central": set()}
    for kind in ("regret", "accuracy", "ascent", "trend"):
        (legend,) = swept.plot(kind).legends
        for text, line in zip(legend.texts, legend.legend_handles, strict=True):
            for method in (method for method in looks if method in text.get_text()):
                looks[method].add((line.get_color(), line.get_marker()))
    assert [len(each) for each in looks.values()] == [1, 1]
    assert looks["flood"] != looks["central"]


def test_the_ascent_has_pooled_and_isolated_as_they_rise(swept):
    ends = [line.get_ydata()[[0, -1]] for line in swept.plot("ascent").axes[0].lines[-2:]]
    for name, (first, last) in zip(("pooled", "isolated"), ends, strict=True):
        assert last == pytest.approx(swept.means[name][-1], abs=1e-5)
        assert first != last


def test_column_figures_are_a_column_wide_with_legible_text(swept):
    for name in ("regret", "accuracy", "ascent", "trend"):
        svg = ElementTree.parse(swept.folder / f"figures/column/{name}.svg").getroot()
        assert svg.get("width") == f"{3.25 * 72:g}pt"
        text = ElementTree.tostring(svg, "unicode")
        assert set(re.findall(r"scale\(([\d.]+) -", text)) == {"0.07"}
        assert b"/MediaBox [ 0 0 234 " in (swept.folder / f"figures/column/{name}.pdf").read_bytes()


def test_a_wide_interval_is_drawn_whole():
    result = made_up(flood=[0.01, 0.09], central=[0.02, 0.021])
    low, high = result.plot().axes[0].get_ylim()
    margin = 12.7062 * 0.04  # From a table of t.
    assert low < 0.05 - margin
    assert high > 0.05 + margin


def test_if_none_reaches_the_first_gain_the_table_says_what_each_does():
    text = repr(made_up(flood=[0.04, 0.04], central=[0.02, 0.02]))
    assert "not reached" not in text
    assert re.search(r"flood +60.0% +500 B \(5.0×\) +4.00 ± 0.00", text)


def test_the_tables_pair_differences_by_seed_and_keep_text_as_text():
    result = made_up(**{"first": [0.01, 0.05, 0.09], r"a_b|\c & 5%": [0.02, 0.07, 0.12, 0.5]})
    tables = paper_tables(result._record, result._panels)
    margin = f"{4.302653 / math.sqrt(3):.2f}"  # The differences are 1, 2 and 3 points.
    assert tables["table.md"].splitlines()[3].startswith(r"| a\_b\|\\c \& 5% | 4 |")
    assert tables["table.md"].splitlines()[3].endswith(f"| +2.00 ± {margin} |")
    assert r"a\_b\textbar{}\textbackslash{}c \& 5\% & 4 &" in tables["table.tex"]
    assert rf"& $-$2.00 $\pm$ {margin} &" in tables["table.tex"]


@pytest.fixture
def data(tmp_path):
    return save_blobs(tmp_path / "blobs.npz")


@pytest.fixture
def older(data, tmp_path, monkeypatch):
    """A sweep as another version left it, which had a key and an option less."""
    with monkeypatch.context() as patched:
        patched.setattr(cells, "own_digest", lambda: "other source")
        patched.setattr("p2p_recon.sweep.api.write_report", lambda *_: None)
        first = run_sweep(small(data, gossip=THRIFTY), {"network.loss": [0, 0.3]}, 1, out=tmp_path)
    for home in tmp_path.glob("cells/*"):
        summary = json.loads((home / "summary.json").read_text())
        del summary["cell"]["code"], summary["cell"]["ascent"]["pooled"]
        (home / "summary.json").write_text(json.dumps(summary | {"version": "0.0.7"}))
        text = (home / "scenario.yaml").read_text()
        text, count = re.subn(" +(trace: false|hold: auto)\n", "", text)
        assert count == 2
        (home / "scenario.yaml").write_text(text)
    return first


def test_an_upgrade_keeps_finished_cells_until_it_is_asked_not_to(data, older):
    axes = {"network.loss": [0, 0.3, 0.5]}
    kept = run_sweep(small(data, gossip=THRIFTY), axes, 1, out=older.folder)
    assert kept.table[VERSION].tolist() == ["0.0.7", "0.0.7", __version__]
    assert np.array_equal(kept.table["seconds"][:2], older.table["seconds"])
    assert f"by p2p-recon 0.0.7 and {__version__}" in repr(kept)
    assert "| 0.0.7 |" in (older.folder / "table.md").read_text(encoding="utf-8")
    run_sweep(small(data, gossip=THRIFTY), axes, 1, out=older.folder, rerun_older=True)
    assert {row[VERSION] for row in read_csv(older.folder / "results.csv")} == {__version__}


def test_an_upgrade_keeps_no_cell_whose_data_has_changed(older, data):
    save_blobs(data, dimension=3)
    again = run_sweep(small(data, gossip=THRIFTY), {"network.loss": [0, 0.3]}, 1, out=older.folder)
    assert again.table[VERSION].tolist() == [__version__] * 2
    assert not set(again.table["cell"]) & set(older.table["cell"])
