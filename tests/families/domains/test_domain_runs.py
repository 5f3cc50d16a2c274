"""Fleets that meet domains: how their models travel, and what a run reports."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from helpers import assert_balanced, in_domains, round_learners

from p2p_recon import InputError, Scenario, open_run, open_sweep, run, run_sweep
from p2p_recon.families.domains.fedavg import FedAvg
from p2p_recon.families.domains.pfeddil import PFedDil

MODEL_BYTES = 4 * (25 * 32 + 33 * 4)
BAD_LINKS = {"loss": 0.3, "repeat": 0.2, "reorder": 0.2}
MESH = {"protocol": "push-sum"}


def crash(who, at, memory="kept", down=2):
    spell = {"at": f"{at}s", "until": f"{at + down}s"}
    return {"kind": "crash", "clients": [who], "memory": memory, **spell}


@pytest.mark.parametrize("protocol", ["central", "push-sum"])
def test_pfeddil_keeps_the_domains_that_fedavg_forgets(shifted, protocol):
    ours, theirs = (
        run(in_domains(shifted, name, gossip={"protocol": protocol})).summary
        for name in ("pfeddil", "fedavg")
    )
    assert ours["accuracy"]["mean"] > 0.8 > 0.6 > theirs["accuracy"]["mean"]
    assert ours["domains"]["forgetting"] < 0.25 < 0.5 < theirs["domains"]["forgetting"]
    assert ours["bytes_by_content"]["vectors"] <= theirs["bytes_by_content"]["vectors"]
    assert ours["settled"]


@pytest.mark.parametrize("name", ["pfeddil", "domain-prototypes"])
@pytest.mark.parametrize("missions", [{}, {"order": "shuffled"}])
def test_a_lambda_of_0_keeps_one_model_and_1_one_a_domain(shifted, name, missions):
    keys = in_domains(shifted, name, missions=missions, data={"domains": ["a", "twin", "b"]})
    none, every = (run(keys.replace(learner={"lambda": at})).summary["domains"] for at in (0, 1))
    assert (none["pool_sizes"], every["pool_size"]) == ([1, 1, 1], 3)
    if not missions:
        assert every["pool_sizes"] == [1, 2, 3]
        assert run(keys).summary["domains"]["pool_sizes"] == [1, 1, 2]


def test_a_domain_that_comes_back_takes_nothing_from_the_others(shifted, monkeypatch):
    keys = in_domains(shifted, "pfeddil", data={"domains": ["a", "b", "a"]})
    monkeypatch.setattr(
        PFedDil, "match", lambda _, identity, work: float(identity == 1 and work.task.stage == 2)
    )
    found = run(keys).summary["domains"]
    assert found["pool_sizes"] == [1, 2, 2]
    assert found["matrix"][2][1] > found["matrix"][1][1] - 0.1


def test_the_aggregator_puts_no_old_average_in_place_of_a_selected_model(shifted, monkeypatch):
    starts, learn = defaultdict(list), FedAvg.learn

    def watched(self, work, seed, progress):
        starts[work.task.stage, progress].append((self.model.key, self.earlier.get(1)))
        return learn(self, work, seed, progress)

    monkeypatch.setattr(FedAvg, "learn", watched)
    run(in_domains(shifted, "pfeddil", data={"domains": ["a", "b", "a"]}, learner={"lambda": 0}))
    assert [key == of_b.key for key, of_b in starts[2, 0]] == [True] * 3


@pytest.mark.parametrize("gossip", [{}, MESH])
def test_a_training_time_within_the_round_changes_no_weight(shifted, gossip):
    keys = in_domains(shifted, "fedavg", gossip=gossip)
    quick, slow = (run(keys.replace(learner={"training_time": at})).summary for at in (0, "50s"))
    assert quick["cross_entropy"] == slow["cross_entropy"]
    assert quick["fingerprint"] != slow["fingerprint"]


def test_the_aggregator_averages_by_examples_and_only_active_clients_fetch(shifted, monkeypatch):
    trained, starts, learn = defaultdict(list), defaultdict(list), FedAvg.learn

    def watched(self, work, seed, progress):
        starts[work.task.stage, progress].append(self.model.head)
        trained[work.task.stage, progress].append(
            (len(work), model := learn(self, work, seed, progress))
        )
        return model

    monkeypatch.setattr(FedAvg, "learn", watched)
    summary = run(in_domains(shifted, "fedavg", missions={"alpha": 0.5})).summary
    for updates, after in zip(trained.values(), list(starts.values())[1:], strict=False):
        sizes, heads = zip(*((size, model.head) for size, model in updates), strict=True)
        assert len(set(sizes)) > 1
        assert np.allclose(after, np.average(heads, 0, sizes), atol=1e-6)
    # Three clients a round send a model and, but for the first, fetch one. All fetch at a close.
    assert summary["bytes_by_content"]["vectors"] == (27 + 24 + 12) * MODEL_BYTES
    assert summary["counters"] == {"averages": 9}


def test_with_enough_mixes_neighbours_reach_the_aggregators_average(shifted):
    keys = in_domains(shifted, "fedavg", missions={"alpha": 0.3}, data={"domains": ["a"]})
    star, many, few = (
        run(each).summary["cross_entropy"]["mean"]
        for each in (keys, *(keys.replace(gossip=MESH, learner={"mixes": n}) for n in (30, 1)))
    )
    assert many == pytest.approx(star, rel=1e-3)
    assert few != pytest.approx(star, rel=1e-2)


def test_in_different_orders_clients_on_one_domain_average_past_those_on_another(shifted):
    """On a ring, no neighbour of a client is on its domain. Each client has about one class."""
    missions = {"order": [["a", "b"], ["b", "a"]], "active": 1, "alpha": 0.3, "rounds": 5}
    keys = in_domains(shifted, "disjoint", missions=missions, data={"domains": ["a", "b"]})
    keys = keys.replace(clients={"count": 6}, learner={"mixes": 30})
    star, mesh, alone = (
        run(keys.replace(gossip={"protocol": name})).summary["domains"]
        for name in ("central", "push-sum", "isolated")
    )
    assert mesh["sequence"] is None
    assert np.array(mesh["matrix"][0]) == pytest.approx(np.array(star["matrix"][0]), abs=0.01)
    assert min(star["stage_accuracy"], mesh["stage_accuracy"]) > alone["stage_accuracy"] + 0.1


@pytest.mark.parametrize("name", [*round_learners(), "domain-prototypes", "prototypes"])
def test_empty_clients_and_missing_classes_are_fine(shifted, name):
    missions = {"alpha": 0.001, "rounds": 1}
    result = run(in_domains(shifted, name, missions=missions, clients={"count": 7}))
    seen = result.observations
    assert len(set(seen["client"][seen["time"] == 60])) <= 4
    assert result.summary["examples"] == {"observed": 576, "distinct": 576}
    assert result.summary["settled"]
    assert np.isfinite(result.summary["domains"]["matrix"]).all()


def test_bad_links_and_kept_memories_change_no_weight_in_the_star(shifted):
    clean = in_domains(shifted, "pfeddil", missions={"every": "5min"})
    faults = [crash(0, 300.01), crash("aggregator", 450), crash(1, 700), crash(2, 1190, down=20)]
    hostile = run(clean.replace(network=BAD_LINKS, faults=faults)).summary
    assert hostile["settled"]
    assert hostile["drops"]["lost"]
    assert_balanced(hostile)
    assert hostile["cross_entropy"] == run(clean).summary["cross_entropy"]


def test_a_crash_between_mixes_changes_no_weight(shifted):
    clean = in_domains(shifted, "pfeddil", gossip=MESH)
    crashed = run(clean.replace(faults=[crash(0, 63), crash(1, 255)])).summary
    assert crashed["cross_entropy"] == run(clean).summary["cross_entropy"]


@pytest.mark.parametrize(
    ("protocol", "who"), [("central", 1), ("central", "aggregator"), ("push-sum", 1)]
)
def test_after_a_lost_memory_the_last_domain_is_learnt_by_all(shifted, protocol, who):
    changes = {"gossip": {"protocol": protocol}, "faults": [crash(who, 400, "lost")]}
    summary = run(in_domains(shifted, "fedavg", network=BAD_LINKS, **changes)).summary
    assert summary["settled"]
    assert summary["domains"]["matrix"][-1][-1] > 0.9


@pytest.mark.parametrize("protocol", ["central", "push-sum"])
def test_a_budget_and_a_slow_link_end_the_run_all_the_same(shifted, protocol):
    keys = in_domains(shifted, "fedavg", gossip={"protocol": protocol})
    capped = run(keys.replace(gossip={"budget": "3kB", "codec": "int8"})).summary
    assert capped["settled"]
    assert MODEL_BYTES / 4 < capped["budget"]["most_sent"] <= 3000
    slow = run(keys.replace(network={"bandwidth": "400bit/s"})).summary
    assert slow["settled"]
    assert slow["bytes"]["sent"] < run(keys).summary["bytes"]["sent"]
    assert any("longer than" in note for note in slow["notes"])


@pytest.mark.parametrize("gossip", [{}, MESH])
def test_a_seed_gives_one_result_on_one_host_or_many(shifted, gossip):
    keys, before = in_domains(shifted, "fedcil", gossip=gossip), torch.get_rng_state()
    first, second = (run(each).summary for each in (keys, keys.replace(runtime={"actors": 3})))
    assert all(first[key] == second[key] for key in ("fingerprint", "cross_entropy", "domains"))
    assert torch.equal(torch.get_rng_state(), before)


def test_on_the_wall_clock_too(shifted):
    runtime = {"clock": "wall", "speed": 300, "actors": 2}
    summary = run(in_domains(shifted, "pfeddil", runtime=runtime, learner={"lambda": 1})).summary
    assert (summary["settled"], summary["domains"]["pool_size"]) == (True, 3)


@pytest.mark.ray
def test_pfeddil_trains_inside_a_ray_actor(shifted):
    local = in_domains(shifted, "pfeddil", gossip=MESH)
    summary = run(local.replace(runtime={"engine": "ray", "actors": 1})).summary
    assert summary["fingerprint"] == run(local).summary["fingerprint"]
    assert summary["accuracy"]["mean"] > 0.8
    assert summary["actors"][0]["device"] in ("cpu", "cuda")


@pytest.mark.draws
def test_the_measures_follow_from_the_matrix_and_the_folder_opens(shifted, tmp_path):
    result = run(in_domains(shifted, "fedavg", learner={"learning_rate": 0.01}), out=tmp_path)
    found, rows, metrics = result.summary["domains"], result.domains, result.metrics
    (a, _, _), (b, c, _), (d, e, f) = found["matrix"]
    assert result.summary["accuracy"]["mean"] == pytest.approx((d + e + f) / 3)
    assert found["average_accuracy"] == pytest.approx((a + (b + c) / 2 + (d + e + f) / 3) / 3)
    assert found["stage_accuracy"] == pytest.approx((a + c + f) / 3)
    assert found["forgetting"] == pytest.approx((max(a, b) - d + c - e) / 2)
    curves = rows["accuracy"].reshape(3, 3, 3)
    assert curves[:, -1].tolist() == found["matrix"]
    own = [curves[stage, :, stage] for stage in range(3)]
    assert found["rounds_to_converge"] == sum(1 + np.argmax(at >= at[-1] - 0.01) for at in own)
    first = np.argmax(metrics["accuracy_mean"] >= metrics["accuracy_mean"][-1] - 0.01)
    assert found["bytes_to_converge"] == metrics["bytes_per_client"][first]

    opened = open_run(tmp_path)
    assert repr(opened) == repr(result)
    assert all(np.array_equal(opened.domains[name], rows[name]) for name in rows)
    assert np.allclose(opened.plot("domains").axes[0].images[0].get_array() / 100, found["matrix"])
    assert "<h2>Domains</h2>" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert run(tmp_path / "scenario.yaml").summary["domains"] == found


@pytest.mark.parametrize(("until", "stages"), [("30s", 0), ("400s", 1)])
def test_a_stage_that_is_cut_short_is_left_out(shifted, tmp_path, until, stages):
    run(in_domains(shifted, "fedavg", runtime={"until": until}), out=tmp_path)
    summary = open_run(tmp_path).summary
    assert (summary["settled"], len(summary["domains"]["matrix"])) == (False, stages)


@pytest.mark.draws
def test_a_sweep_has_the_measures_and_puts_every_learner_on_one_plot(shifted, tmp_path):
    axes = {"learner.name": ["pfeddil", "domain-prototypes"], "learner.lambda": [0, 1]}
    run_sweep(in_domains(shifted, "pfeddil"), axes, out=tmp_path)
    result = open_sweep(tmp_path)
    assert result.table["pool_size"].tolist() == [1, 3, 1, 3]
    assert len(set(result.table["pooled"])) == 1
    assert result.means["forgetting"][0] > result.means["forgetting"][1] + 0.3
    assert len(result.plot("ascent").axes[1].lines) == 3 * 4  # Each has its pooled and isolated.
    assert len(result.plot("domains").axes) == 4
    assert [axes.get_ylabel() for axes in result.plot("trend").axes][1] == "Pool size"
    assert "Bytes to converge" in repr(result)
    assert (tmp_path / "figures/domains.pdf").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learner": {"name": "pfedil"}}, "learner.name: .*did you mean 'pfeddil'"),
        ({"learner": {"lambda": 1.5}}, "learner.lambda"),
        ({"learner": {"name": "icarl"}}, "missions.mode: icarl needs missions of new classes"),
        ({"gossip": {"protocol": "ledger"}}, "gossip.protocol: .*central or push-sum or isolated"),
        ({"missions": {"mode": "rounds"}}, "missions.mode: pfeddil needs one domain after another"),
        ({"learner": {"training_time": "1min"}}, "learner.training_time: must be less"),
        (
            {"gossip": {"projection": 4}},
            "gossip.projection: .*needs a learner that shares prototypes",
        ),
        ({"missions": {"alpha": 0}}, "missions.alpha"),
        ({"missions": {"active": 0}}, "missions.active"),
        ({"missions": {"order": ["a", "b"]}}, r"missions.order: .*\[\[a, b\], \[b, a\]\]"),
        ({"missions": {"order": [["a"], ["b", "c"]]}}, "missions.order: .*one length"),
        ({"missions": {"order": [["twin"]]}}, "missions.order: 'twin' is not among"),
        ({"data": {"domains": ["a", "twim"]}}, "data.domains: .*did you mean 'twin'"),
        ({"data": {"domains": "a"}}, "data.domains: must be a list"),
        ({"data": {"source": "omniglot"}}, "data.source: has no domains"),
        ({"data": {"image_size": 32}}, "data.image_size"),
        ({"backbone": {"name": "conv5"}}, "backbone.name: .*did you mean"),
        ({"learner": {"name": "prototypes"}, "head": "own-covariance"}, "head: own-covariance"),
    ],
)
def test_bad_keys_are_refused(shifted, changes, message):
    with pytest.raises(InputError, match=message):
        run(in_domains(shifted, "pfeddil", **changes))


def test_a_learner_alone_brings_domains_and_the_embedded_styles():
    keys = Scenario(learner={"name": "fedavg"}, missions={"rounds": 1, "active": 0.1})
    summary = run(keys.replace(runtime={"engine": "local"})).summary
    assert summary["domains"]["sequence"] == ["chalk", "ink", "outline", "pencil"]
    assert (summary["protocol"], summary["notes"]) == ("central", [])
