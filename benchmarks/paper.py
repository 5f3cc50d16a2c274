"""The benchmark of Federated Reconnaissance at full size, from embeddings, with Eval 0, 1 and 2."""

import tempfile
from pathlib import Path

import numpy as np
from blobs import write_blobs
from stopwatch import stopwatch

from p2p_recon import Scenario, run


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = write_blobs(Path(folder, "blobs.npz"), classes=100, rows=600, dimension=1600)
        scenario = Scenario(
            data={"source": data, "base_classes": 50, "test_per_class": 100},
            clients={"count": 5},
            missions={"mode": "rounds", "classes": 5, "examples": 30, "every": "1min"},
            gossip={"protocol": "central"},
            runtime={"engine": "local"},
        )
        with stopwatch() as facts:
            result = run(scenario)
            rounds_s, times_s = np.unique(result.observations["time"]), result.metrics["time"]
            facts.update(rounds=len(rounds_s), evaluate_s=result.summary["seconds"]["evaluate"])
    at_rounds = np.flatnonzero(np.isin(times_s, rounds_s))
    merged = np.append(at_rounds[1:] - 1, -1)
    assert len(at_rounds) == len(rounds_s)
    assert not np.isnan(result.metrics["accuracy_known"][at_rounds]).any()
    server, pooled = (result.metrics[f"accuracy_{who}"] for who in ("aggregator", "pooled"))
    assert np.allclose(server[[0, *merged]], pooled[[0, *merged]], atol=1e-3)
    assert result.summary["examples"]["distinct"] == 50 * 500
    assert result.summary["exact"]["means"]


if __name__ == "__main__":
    main()
