import msgpack
import numpy as np
import pytest
from helpers import in_domains, sightings, small
from interruptions import interrupted
from scipy.stats import norm

from p2p_recon import InputError, Scenario, open_run, run, run_sweep
from p2p_recon.core.codec import Codec


@pytest.fixture(scope="module")
def one_hot(tmp_path_factory):
    """Each example has an axis of its own, so a vector shows which are behind it."""
    path = tmp_path_factory.mktemp("data") / "one-hot.npz"
    np.savez(path, embeddings=np.eye(96), labels=np.arange(96) % 4)
    return path


def sent_vectors(scenario, monkeypatch):
    """Every vector that any peer encodes, and the result."""
    vectors, encode = [], Codec.encode
    monkeypatch.setattr(
        Codec,
        "encode",
        lambda self, rows: vectors.extend(np.atleast_2d(rows)) or encode(self, rows),
    )
    result = run(scenario)
    return np.array(vectors), result


@pytest.mark.parametrize(
    "changes",
    [{"gossip.protocol": at} for at in ("ledger", "thrifty", "central", "flood", "push-sum")]
    + [{"learner.name": "stored", "gossip.protocol": "ledger"}]
    + [{"gossip.protocol": "thrifty", "gossip.options.exact_after": "1s"}],
    ids=lambda changes: " ".join(changes.values()),
)
def test_no_example_weighs_over_a_third_in_any_vector_that_leaves(one_hot, monkeypatch, changes):
    data, runtime = {"base_classes": 1, "test_per_class": 1}, {"until": "60s"}
    scenario = small(one_hot, data=data, runtime=runtime, network={"latency": "2s"}).replace(
        changes
    )
    assert sent_vectors(scenario, monkeypatch)[0].max() > 0.49
    vectors, result = sent_vectors(scenario.replace({"privacy.min_examples": 3}), monkeypatch)
    assert 0 < vectors.max() <= 1 / 3 + 1e-6
    assert not result.summary["counters"].get("patches")


def test_the_summary_has_what_was_kept_back_and_the_rest_is_exact(blobs):
    result = run(small(blobs, missions={"reshare": 0}, privacy={"min_examples": 5}))
    waiting, released = {}, {}
    for time, client, label, row in sightings(result):
        waiting.setdefault((client, label), {}).setdefault(time, []).append(row)
    for (_, label), missions in waiting.items():
        batch = []
        for rows in missions.values():
            if len(batch := batch + rows) >= 5:
                released[label], batch = released.get(label, []) + batch, []
    embeddings, stored = np.load(blobs)["embeddings"], result.prototypes
    for column, label in enumerate(stored["classes"].tolist()):
        assert set(stored["counts"][:, column]) == {len(released[label])}
        plain = embeddings[released[label]].mean(axis=0)
        np.testing.assert_allclose(stored["means"][0, column], plain, atol=1e-5)
    withheld = 240 - sum(map(len, released.values()))
    assert result.summary["privacy"]["withheld"] == withheld > 0
    assert not result.summary["exact"]["counts"]
    assert f"kept back {withheld} of 240" in repr(result)


def test_keeping_everything_back_changes_no_reference(blobs, tmp_path, without_report):
    free, strict = (
        run(small(blobs, privacy={"min_examples": k}), out=tmp_path / str(k)) for k in (1, 99)
    )
    assert open_run(tmp_path / "99").summary["examples"] == free.summary["examples"]
    for key in ("pooled", "isolated"):
        assert strict.summary["accuracy"][key] == free.summary["accuracy"][key]
    assert (strict.summary["accuracy"]["field"], strict.summary["bytes"]["sent"]) == (0, 0)


def alone(tmp_path, rows, **privacy):
    """One client sees a class's rows in one mission, and this is its prototype."""
    np.savez(tmp_path / "a.npz", embeddings=rows, labels=np.zeros(len(rows), int))
    data, missions = {"base_classes": 0, "test_per_class": 0}, {"examples": len(rows), "reshare": 0}
    scenario = small(tmp_path / "a.npz", data=data, missions=missions, privacy=privacy)
    return run(scenario.replace({"clients.count": 1})).prototypes["means"][0, 0]


def test_clipping_shortens_only_what_is_too_long(tmp_path):
    found = alone(tmp_path, np.array([[30.0, 40.0], [0.0, 1.0]]), clip=5)
    np.testing.assert_allclose(found, [1.5, 2.5], rtol=1e-6)


def test_the_noise_on_a_mean_is_noise_times_clip_over_its_count(tmp_path):
    found = alone(tmp_path, 1e-9 * np.eye(4, 5000), clip=3, noise=2, seed=0)
    assert (found.mean(), found.std()) == pytest.approx((0, 2 * 3 / 4), abs=0.06)


def test_epsilon_meets_the_gaussian_mechanisms_exact_condition(blobs):
    """Theorem 8 of Balle and Wang, for as many releases as clients saw one example."""
    result = run(small(blobs, privacy={"noise": 4, "delta": "1e-6"}))
    seen, found = {}, result.summary["privacy"]
    for _, client, _, row in sightings(result):
        seen.setdefault(row, set()).add(client)
    assert found["most_releases"] == max(map(len, seen.values())) > 1
    for key, releases in (("epsilon", found["most_releases"]), ("epsilon_once", 1)):
        shift, epsilon = 2 * releases**0.5 / 4, found[key]
        tails = norm.cdf(np.array([1, -1]) * shift / 2 - epsilon / shift)
        assert tails[0] - np.exp(epsilon) * tails[1] == pytest.approx(1e-6, rel=1e-3)
    assert 0.3 < found["clipped"] <= 1
    msgpack.packb(found)  # Nothing in it is numpy's.


def test_what_privacy_would_not_cover_is_refused(blobs, shifted):
    for scenario, said in [
        (
            in_domains(shifted, "fedavg", privacy={"min_examples": 2}),
            "privacy: it needs a learner that shares prototypes",
        ),
        (small(blobs, privacy={"min_examples": 2}, gossip={"variance": True}), "gossip.variance"),
        (small(blobs, privacy={"noise": 1e4, "clip": 99}, gossip={"codec": "float16"}), "carry"),
        (small(blobs, privacy={"noise": 1}, data={"base_classes": 0}), "privacy.clip: auto needs"),
    ]:
        with pytest.raises(InputError, match=said):
            run(scenario)


def noised(rows, out=None, **privacy):
    """Four clients share four classes, of which 20 rows each are for training."""
    scenario = Scenario(
        data={"source": (rows, np.repeat(np.arange(4), 25)), "test_per_class": 5, "ids": "content"},
        missions={"mode": "static"},
        clients={"count": 4},
        privacy={"noise": 8, "clip": 1, **privacy},
        runtime={"engine": "local"},
    )
    return run(scenario, out=out)


SECRET_ROWS, DUMMY_ROWS = np.random.default_rng(1).normal(size=(2, 100, 16)) * [[[0.1]], [[1e-9]]]


@pytest.mark.parametrize("privacy", [{}, {"seed": 7}], ids=["by default", "with a seed"])
def test_no_other_run_cancels_the_noise(privacy):
    def means(rows, **changes):
        return noised(rows, **privacy, **changes).prototypes["means"][0]

    secret, truth = means(SECRET_ROWS), SECRET_ROWS.reshape(4, 25, 16)[:, :20].mean(axis=1)
    assert np.abs(secret - means(DUMMY_ROWS) - truth).max() > 1
    assert np.abs(2 * secret - means(SECRET_ROWS, noise=16) - truth).max() > 1
    assert np.array_equal(secret, means(SECRET_ROWS)) == bool(privacy)


def test_ids_say_nothing_of_the_content_and_copies_still_count_once():
    secret, dummy = noised(SECRET_ROWS), noised(DUMMY_ROWS)
    assert secret.summary["fingerprint"] == dummy.summary["fingerprint"]
    with_copy = SECRET_ROWS.copy()
    with_copy[1] = with_copy[0]
    assert noised(with_copy).prototypes["counts"][0].tolist() == [19, 20, 20, 20]


@pytest.mark.draws
def test_no_folder_holds_the_secret_or_a_raw_row(tmp_path, without_report):
    secret = 0xC0FFEE_C0FFEE_C0FFEE
    result = noised(SECRET_ROWS, tmp_path / "run", seed=secret)
    with interrupted(5):
        run(result.scenario, out=tmp_path / "unfinished")
    sweep = run_sweep(result.scenario, seeds=1, out=tmp_path / "sweep")
    assert sweep.table["status"].tolist() == ["done"]
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert str(secret).encode() not in stored
    assert not any(row.astype(np.float32).tobytes() in stored for row in SECRET_ROWS)
    resumed = run(result.scenario, out=tmp_path / "unfinished", resume=True)
    np.testing.assert_array_equal(resumed.prototypes["means"], result.prototypes["means"])
