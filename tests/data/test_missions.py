from collections import Counter

import numpy as np
import pytest
from helpers import save_blobs

from p2p_recon.core.errors import InputError
from p2p_recon.core.workload import WorkloadSetup
from p2p_recon.data.sources import load_dataset
from p2p_recon.data.workloads import Staggered
from p2p_recon.scenario.data import Data


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = save_blobs(tmp_path_factory.mktemp("missions") / "a.npz", classes=30, rows=520)
    return load_dataset(Data(source=str(path), base_classes=10))


def plan_missions(options, dataset, clients, seed):
    rows, options = dataset.training_rows(field=True), Staggered.Options(**options)
    setup = WorkloadSetup(
        clients, seed, 10**7, rows, dataset.labels, options, dataset, [], None, 1, 1
    )
    return list(Staggered(setup).missions())


def rows_of(missions):
    return np.concatenate([mission.rows for mission in missions]).tolist()


def test_without_reshares_every_field_training_row_is_seen_once(dataset):
    missions = plan_missions({}, dataset, clients=4, seed=0)
    assert sorted(rows_of(missions)) == dataset.training_rows(field=True).tolist()
    assert sorted(Counter(dataset.labels[missions[0].rows]).values()) == [5] * 5


def test_reshare_is_the_share_of_draws_that_someone_had_seen(dataset):
    rows = rows_of(plan_missions({"reshare": 0.3}, dataset, clients=4, seed=0))
    assert len(set(rows)) == 20 * 500
    assert 1 - len(set(rows)) / len(rows) == pytest.approx(0.3, abs=0.015)


def test_the_share_holds_when_classes_are_small(tmp_path):
    path = save_blobs(tmp_path / "a.npz", classes=600, rows=15)
    small = load_dataset(Data(source=str(path), test_per_class=0))
    rows = rows_of(plan_missions({"reshare": 0.3}, small, clients=4, seed=0))
    assert 1 - len(set(rows)) / len(rows) == pytest.approx(0.3, abs=0.015)


def test_every_client_keeps_its_own_time(dataset):
    missions = plan_missions({"count": 80}, dataset, clients=4, seed=0)
    times = [mission.time_us / 1e6 for mission in missions]
    assert times == sorted(set(times))
    for client in range(4):
        gaps = np.diff([m.time_us / 1e6 for m in missions if m.client == client])
        assert len(gaps) == 79
        assert 5 <= gaps.min() < gaps.max() <= 15
        assert gaps.mean() == pytest.approx(10, abs=1)


def test_missions_that_would_never_end_are_refused(dataset):
    with pytest.raises(InputError, match=r"missions\.count"):
        plan_missions({"reshare": 1}, dataset, clients=4, seed=0)
    assert len(plan_missions({"reshare": 1, "count": 3}, dataset, clients=4, seed=0)) == 12
