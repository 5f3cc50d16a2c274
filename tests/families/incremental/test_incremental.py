"""Scoring only the prototypes that changed gives what scoring them all gives."""

import numpy as np
import pytest
from helpers import save_blobs, small
from scipy.spatial.distance import cdist

from p2p_recon import run
from p2p_recon.families.prototypes.heads.nearest_mean import IncrementalNearest


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_tables_gets_the_plain_nearest_means(seed):
    """Small whole numbers make many ties, which go to the lowest class."""
    rng = np.random.default_rng(seed)

    def draw(rows):
        numbers = rng.integers(-2, 3, (rows, 4)) if seed % 2 else rng.normal(size=(rows, 30))
        return numbers.astype(np.float32)

    nearest = IncrementalNearest(queries := draw(300))
    tables = [(rng.random(60) < 0.7, draw(60)) for _ in range(3)]
    for _ in range(150):
        is_known, means = tables[rng.integers(3)]
        changed = rng.choice(60, rng.integers(4), replace=False)
        means[changed] = draw(len(changed))
        is_known[rng.choice(60, rng.integers(3))] ^= True
        classes = np.flatnonzero(is_known)
        found = nearest(classes, means[classes])
        assert found[0].tolist() == classes[cdist(queries, means[classes]).argmin(axis=1)].tolist()
        np.testing.assert_equal(found, IncrementalNearest(queries)(classes, means[classes]))


def test_a_run_in_rounds_scores_a_small_share_and_gives_the_same_metrics(tmp_path, monkeypatch):
    source = save_blobs(tmp_path / "many.npz", classes=200, rows=9, dimension=16)
    scenario = small(source, missions={"mode": "rounds", "reshare": 0}, runtime={"actors": 2})
    scored, whole, best, call = [], [], IncrementalNearest._best, IncrementalNearest.__call__

    def counting_best(queries, classes, means):
        scored.append(len(queries) * len(classes))
        return best(queries, classes, means)

    def counting_call(self, classes, means):
        whole.append(200 * 6 * len(classes))
        return call(self, classes, means)

    monkeypatch.setattr(IncrementalNearest, "_best", staticmethod(counting_best))
    monkeypatch.setattr(IncrementalNearest, "__call__", counting_call)
    quick = run(scenario)
    assert sum(scored) < sum(whole) / 10
    monkeypatch.setattr("p2p_recon.families.prototypes.heads.nearest_mean._MANY_CLASSES", 10**6)
    np.testing.assert_equal(quick.metrics, run(scenario).metrics)
