import json
import re

import numpy as np
import pytest
from helpers import BASE_CLASSES, TEST_PER_CLASS, read_csv, read_summary, run

from p2p_recon.cli import main
from p2p_recon.results import recording


def plain_accuracy(source, own_rows, all_rows):
    """By the definition: the mean of base and field accuracy, over classes that anyone has seen."""
    embeddings, labels = (np.load(source)[name] for name in ("embeddings", "labels"))
    rows_of = {label: np.flatnonzero(labels == label) for label in sorted(set(labels))}
    base = list(rows_of)[:BASE_CLASSES]
    known = {label: rows_of[label][:-TEST_PER_CLASS] for label in base}
    for row in own_rows:
        known.setdefault(labels[row], []).append(row)
    means = np.array([embeddings[rows].mean(axis=0) for rows in known.values()])

    def accuracy(classes):
        tests = np.concatenate([rows_of[label][-TEST_PER_CLASS:] for label in classes])
        nearest = np.linalg.norm(embeddings[tests, None] - means, axis=2).argmin(axis=1)
        return (np.array(list(known))[nearest] == labels[tests]).mean()

    return (accuracy(base) + accuracy({labels[row] for row in all_rows})) / 2


def test_metrics_and_regret_follow_their_definitions(tmp_path, blobs):
    summary = run(tmp_path / "run", blobs, evaluation__points=8)
    observed, metrics = (
        read_csv(tmp_path / f"run/{name}.csv") for name in ("observations", "metrics")
    )
    metrics = [{key: float(value or "nan") for key, value in row.items()} for row in metrics]
    for row in metrics:
        so_far = [each for each in observed if float(each["time"]) <= row["time"]]
        pooled = {int(each["example"]) for each in so_far}
        own = [{int(e["example"]) for e in so_far if e["client"] == str(n)} for n in range(8)]
        isolated = np.mean([plain_accuracy(blobs, rows, pooled) for rows in own])
        assert row["accuracy_pooled"] == pytest.approx(plain_accuracy(blobs, pooled, pooled))
        assert row["accuracy_isolated"] == pytest.approx(isolated)

    first, last = float(observed[0]["time"]), float(observed[-1]["time"])
    during = [row for row in metrics if row["time"] <= last]
    middles = first + (np.arange(8) + 0.5) * (last - first) / 8
    assert [row["time"] for row in during] == pytest.approx(middles, abs=1e-5)
    gaps = [row["accuracy_pooled"] - row["accuracy_mean"] for row in during]
    assert summary["regret"] == pytest.approx(np.mean(gaps))
    assert 0 < summary["regret"] < summary["isolated_regret"]
    assert summary["accuracy"]["min"] == pytest.approx(metrics[-1]["accuracy_pooled"])
    assert metrics[-1]["bytes"] == summary["bytes"]["sent"] == 8 * summary["bytes_per_client"]
    for column in ("time", "bytes"):
        assert (np.diff([row[column] for row in metrics]) >= 0).all()


@pytest.mark.parametrize("topology", [{"generator": "random_geometric"}, {"file": "ladder"}])
def test_the_stored_scenario_repeats_the_run(tmp_path, blobs, topology):
    first = run(tmp_path / "first", blobs, topology=topology, clients={})
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert main(["run", str(moved / "scenario.yaml"), "--out", str(tmp_path / "again")]) == 0
    assert read_summary(tmp_path / "again")["fingerprint"] == first["fingerprint"]
    assert len(json.loads((moved / "graph.json").read_text())["nodes"]) == first["clients"]


def test_the_report_is_one_file_and_users_text_stays_text(tmp_path):
    source = tmp_path / "<script>$^$&.npz"
    labels = np.repeat(["=1+1", 'a,"b"\nc', "'x"], 8)
    np.savez(source, embeddings=np.random.default_rng(0).normal(size=(24, 3)), labels=labels)
    run(tmp_path / "run", source, data__base_classes=0)
    report = (tmp_path / "run/report.html").read_text()
    assert "<script" not in report
    assert "&lt;script&gt;$^$&amp;.npz" in report
    assert re.findall(r'(?:src|href)="([^,]*)', report) == ["data:image/svg+xml;base64"] * 3
    written = {row["class"] for row in read_csv(tmp_path / "run/observations.csv")}
    assert written == {"'=1+1", 'a,"b"\nc', "''x"}
    assert set(np.load(tmp_path / "run/prototypes.npz")["classes"]) == set(labels)


def test_a_large_run_stores_a_stated_sample_of_clients(tmp_path, blobs, monkeypatch):
    monkeypatch.setattr(recording, "MAX_STORED_NUMBERS", 4 * 8 * 8)
    run(tmp_path / "run", blobs)
    stored = np.load(tmp_path / "run/prototypes.npz")
    assert stored["clients"].tolist() == [0, 2, 4, 6]
    assert stored["means"].shape == (4, 8, 8)


def test_a_counter_that_stays_at_zero_is_reported(tmp_path, blobs):
    assert run(tmp_path / "run", blobs, missions__reshare=0)["counters"]["patches"] == 0
