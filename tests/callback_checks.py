"""What callbacks must get, on either engine."""

import time

import numpy as np
from helpers import small

from p2p_recon import Metric, run


def assert_are_the_rows(rows, metrics):
    assert all(type(value) in (int, float) for row in rows for value in row.values())
    assert all(list(row) == list(metrics) for row in rows)
    np.testing.assert_equal({name: [row[name] for row in rows] for name in metrics}, metrics)


def assert_rows_come_early(blobs, tmp_path, runtime):
    """Clients leave a mark when they are evaluated, so a callback can see how far they are."""
    mark, is_ray = tmp_path / "mark", "engine" in runtime

    class Marks(Metric):
        def measure(self, view):
            if view.time_us > 15e6:
                mark.touch()
            elif is_ray:
                time.sleep(0.02)  # The driver polls four times a second.
            return {}

    count, rows, early = 20 if is_ray else 4, [], []
    scenario = small(
        blobs,
        clients={"count": count},
        missions={"count": 5, "reshare": 0.9},
        faults=[{"kind": "crash", "clients": [0], "at": "1s"}],
        evaluation={"metrics": [Marks], "points": 8},
        network={"latency": "300ms"},
        runtime=runtime,
    )
    result = run(scenario, callbacks=[rows.append, lambda row: mark.exists() or early.append(row)])
    assert mark.exists()
    assert any(row["time"] > 2 for row in early)
    assert_are_the_rows(rows, result.metrics)
    if not is_ray and "clock" not in runtime:
        np.testing.assert_equal(result.metrics, run(scenario).metrics)
