"""The six interfaces as a researcher uses them, through public names and the examples."""

import ast
import csv
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from typing import Literal

import msgpack
import numpy as np
import pytest
import yaml
from helpers import BASE_CLASSES, CHECKOUT, TEST_PER_CLASS, read_summary, sightings, small
from interruptions import always_rolling_back, interrupted, lasting

import p2p_recon
from p2p_recon import (
    Codec,
    Head,
    InputError,
    Learner,
    Logits,
    Metric,
    ModelLearner,
    RunError,
    Scenario,
    Traits,
    Workload,
    run,
    run_sweep,
)
from p2p_recon.cli import main

pytestmark = pytest.mark.usefixtures("without_report")

EXAMPLES = CHECKOUT / "examples"
FIVE = {
    "gossip.protocol": "own_protocol:Rumor",
    "gossip.options.p": 0.7,
    "gossip.codec": "own_codec:TopK",
    "gossip.codec_options.k": 5,
    "head": "own_head:Minkowski",
    "head_options.p": 3,
    "missions.mode": "own_workload:Scouts",
    "missions.options.scouts": 3,
    "evaluation.metrics": ["own_metric:Mastered", "worst-class"],
    "evaluation.metric_options.Mastered.level": 0.5,
}
LEARNER = {"learner.name": "own_learner:Softmax", "learner.options.rate": 0.05}
STUDIES = pytest.mark.parametrize("keys", [FIVE, LEARNER], ids=["five", "learner"])


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "study"))
    return tmp_path / "study"


def example(name):
    module, _, kind = name.partition(":")
    return runpy.run_path(str(EXAMPLES / f"{module}.py"))[kind]


def scenario_file(folder, blobs, text):
    data = f"data: {{source: {blobs}, base_classes: 3, test_per_class: 6}}"
    (folder / "mine.yaml").write_text(f"{data}\nruntime: {{engine: local}}\n{text}")
    return str(folder / "mine.yaml")


def held_out(blobs):
    """The test examples and the base classes' means, worked out from the file alone."""
    arrays = np.load(blobs)
    rows = {
        label: np.flatnonzero(arrays["labels"] == label) for label in np.unique(arrays["labels"])
    }
    base = {
        at: arrays["embeddings"][rows[at][:-TEST_PER_CLASS]].mean(0)
        for at in list(rows)[:BASE_CLASSES]
    }
    return {at: arrays["embeddings"][own[-TEST_PER_CLASS:]] for at, own in rows.items()}, base


def test_there_is_a_short_example_of_each_with_public_names_only():
    bases = set()
    for path in EXAMPLES.glob("*.py"):
        is_plugin = path.name.startswith("own_")
        assert len(path.read_text().splitlines()) <= (40 if is_plugin else 50)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("p2p_recon"):
                assert node.module == "p2p_recon"
                assert {each.name for each in node.names} <= set(p2p_recon.__all__)
            bases |= {each.id for each in getattr(node, "bases", ())}
    assert bases == {"Peer", "ModelLearner", "Head", "Codec", "Workload", "Metric"}


@pytest.mark.parametrize("name", ["prototypes.yaml", "softmax.yaml"])
def test_the_examples_scenarios_run_and_repeat_from_their_folders(name, blobs, study, tmp_path):
    data = [
        f"--set=data.source={blobs}",
        "--set=data.base_classes=3",
        "--set=data.test_per_class=6",
    ]
    assert main(["run", name, *data, "--out", str(first := tmp_path / "first")]) == 0
    for path in study.glob("*.py"):
        path.unlink()
    assert p2p_recon.open_run(first).summary["options"]
    assert lasting(run(first / "scenario.yaml").summary) == lasting(read_summary(first))
    assert read_summary(first)["accuracy"]["mean"] > read_summary(first)["accuracy"]["isolated"]


def test_a_head_and_a_metric_give_what_plain_numpy_does(blobs):
    keys = {key: FIVE[key] for key in FIVE if key.startswith(("head", "evaluation"))}
    result = run(small(blobs).replace(keys))
    tests, base = held_out(blobs)
    means = base | dict(
        zip(result.prototypes["classes"], result.prototypes["means"][0], strict=True)
    )
    names, table = np.array(list(means)), np.array(list(means.values()))
    accuracy = {
        label: np.mean(names[(abs(rows[:, None] - table) ** 3).sum(2).argmin(1)] == label)
        for label, rows in tests.items()
    }
    field = [accuracy[label] for label in result.prototypes["classes"]]
    assert result.summary["accuracy"]["field"] == pytest.approx(np.mean(field))
    expected = {"mastered": np.mean(np.array(field) >= 0.5), "worst_class": min(accuracy.values())}
    assert result.summary["metrics"] == pytest.approx(expected)
    assert result.metrics["mastered"][-1] == pytest.approx(expected["mastered"])
    assert result.metrics["mastered"][0] < expected["mastered"]


def test_a_codec_decides_the_bytes_and_the_numbers(blobs):
    plain = run(small(blobs, missions={"reshare": 0}))
    keys = {"gossip.codec": example("own_codec:TopK"), "gossip.codec_options.k": 2}
    sparse = run(plain.scenario.replace(keys, gossip={"protocol": "central"}))
    sent = sparse.summary["bytes_by_content"]["vectors"]
    assert sent % (2 * 6) == 0 < sent
    assert np.count_nonzero(sparse.prototypes["means"], axis=2).max() == 2
    assert np.array_equal(sparse.prototypes["counts"], plain.prototypes["counts"])


def test_a_workload_decides_who_sees_what_and_what_is_tested(blobs):
    class Two(Workload):
        def missions(self):
            yield 9_000_000, 4, self.setup.rows[5:7].tolist()
            yield 1_000_000, 2, self.setup.rows[:3]

        def test_rows(self):
            rows = super().test_rows()
            return rows[self.setup.labels[rows] < self.setup.dataset.field_classes]

    result = run(small(blobs, missions={"mode": Two}))
    assert [row[:2] for row in sightings(result)] == [(1, 2)] * 3 + [(9, 4)] * 2
    assert result.summary["accuracy"]["base"] is None
    assert any("missions.reshare makes no difference" in at for at in result.summary["notes"])


@pytest.mark.parametrize(
    "protocol", ["ledger", "thrifty", "central", "flood", "own_protocol:Rumor"]
)
def test_one_learner_of_means_works_with_every_protocol(blobs, protocol):
    class Doubles(Learner):
        def observe(self, mission, known):
            return type(mission)(mission.classes, mission.ids, 2 * mission.embeddings)

    plain = run(small(blobs, gossip={"protocol": protocol}))
    doubled = run(plain.scenario.replace(learner={"name": Doubles}))
    np.testing.assert_allclose(
        doubled.prototypes["means"], 2 * plain.prototypes["means"], atol=1e-5
    )


def test_a_learner_of_weights_gains_from_the_star_and_its_counters_keep_their_fractions(blobs):
    star = run(small(blobs).replace(LEARNER))
    alone = run(star.scenario.replace({"gossip.protocol": "isolated"}))
    assert (star.summary["protocol"], alone.summary["bytes"]["sent"]) == ("central", 0)
    assert star.summary["regret"] < alone.summary["regret"]
    total, column = star.summary["counters"]["training_error"], star.metrics["training_error"]
    assert total % 1
    assert column[0] < column[-1] == total
    with pytest.raises(
        InputError, match=r"gossip.protocol: ledger needs .*try central or isolated"
    ):
        run(star.scenario.replace({"gossip.protocol": "ledger"}))


@STUDIES
def test_checkpoints_change_nothing(blobs, keys, tmp_path):
    scenario = small(blobs, network={"loss": 0.1}).replace(keys)
    plain = run(scenario)
    with always_rolling_back(100):
        rolled = run(scenario, out=tmp_path / "rolled")
    assert rolled.summary["recoveries"]["rollbacks"] >= 2
    assert lasting(rolled.summary) == lasting(plain.summary)
    np.testing.assert_equal(rolled.metrics, plain.metrics)
    with interrupted(100):
        run(scenario, out=tmp_path / "cut")
    option = next(key for key in keys if "options" in key)
    with pytest.raises(InputError, match=f"{option}: is 0.25, but the run"):
        run(scenario.replace({option: 0.25}), out=tmp_path / "cut", resume=True)
    assert main(["run", str(tmp_path / "cut"), "--resume"]) == 0
    assert lasting(run(scenario, out=tmp_path / "cut", resume=True).summary) == lasting(
        plain.summary
    )
    with pytest.raises(InputError, match=f"{option}: is 0.25, but the run"):
        run(scenario.replace({option: 0.25}), out=tmp_path / "cut", resume=True)


def test_a_learner_with_an_undeclared_attribute_gets_no_checkpoint(blobs, tmp_path, capsys):
    class Forgetful(Learner):
        def observe(self, mission, known):
            self.latest = mission
            return mission

    with always_rolling_back(100):
        run(small(blobs, learner={"name": Forgetful}), out=tmp_path / "out", progress=True)
    assert "Forgetful.latest isn't declared" in capsys.readouterr().err


@pytest.mark.ray
def test_they_run_on_actors_by_name_and_as_a_notebooks_classes(blobs, study):
    sources = "\n".join(path.read_text() for path in sorted(study.glob("own_*.py")))
    program = f"""{sources}
import json, os, p2p_recon, ray
from p2p_recon.engine.ray.session import ray_session
base = p2p_recon.Scenario(**{small(blobs).to_dict()!r} | {{"gossip": {{}}}})
def as_class(value):
    if isinstance(value, list):
        return list(map(as_class, value))
    return globals()[value.partition(":")[2]] if ":" in str(value) else value
class Fails(Minkowski):
    def classify(self, field):
        return 1 / (os.getpid() == DRIVER) and super().classify(field)
DRIVER = os.getpid()
on_ray = {{"runtime.engine": "ray", "runtime.actors": 2, "runtime.checkpoint_every": "200ms"}}
with ray_session():
    for keys, change in ({FIVE!r}, as_class), ({LEARNER!r}, as_class), ({FIVE!r}, lambda at: at):
        given = base.replace({{key: change(value) for key, value in keys.items()}})
        local, remote = (p2p_recon.run(given.replace(at)).summary for at in ({{}}, on_ray))
        for key in ("fingerprint", "metrics", "counters", "accuracy"):
            assert local[key] == remote[key], key
    axes = {{"gossip.options.p": [0.2, 1]}}
    assert set(p2p_recon.run_sweep(given.replace(on_ray), axes).table["status"]) == {{"done"}}
    try:
        p2p_recon.run(base.replace(on_ray, head=Fails))
    except p2p_recon.RunError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Fails.classify raised ZeroDivisionError" in done.stdout


def test_options_are_axes_and_metrics_are_columns(blobs, study, tmp_path):
    scenario_file(study, blobs, "")
    base = yaml.safe_load((study / "prototypes.yaml").read_text())
    (study / "prototypes.yaml").write_text(
        yaml.safe_dump(base | yaml.safe_load((study / "mine.yaml").read_text()))
    )
    sweep = run_sweep("sweep.yaml", seeds=1, out=tmp_path / "out")
    alone = run(
        Scenario.load("prototypes.yaml").replace(
            {"gossip.options.p": 0.3, "gossip.codec_options.k": 8}
        )
    )
    assert sweep.table["gossip.options.p"].tolist() == [0.3, 0.3, 0.6, 0.6, 1, 1]
    assert sweep.table["mastered"][0] == alone.summary["metrics"]["mastered"]
    assert sweep.table["bytes_per_client"][0] == alone.summary["bytes_per_client"]
    assert sweep.table["bytes_per_client"][0] < sweep.table["bytes_per_client"][2]
    with (tmp_path / "out/cells" / sweep.table["cell"][0] / "metrics.csv").open() as file:
        assert "mastered" in next(csv.reader(file))
    assert (
        run_sweep("sweep.yaml", seeds=1, out=tmp_path / "out").table["seconds"].tolist()
        == sweep.table["seconds"].tolist()
    )
    with (study / "own_metric.py").open("a") as file:
        file.write("Mastered.combine = lambda self, values: -1\n")
    assert set(run_sweep("sweep.yaml", seeds=1, out=tmp_path / "out").table["mastered"]) == {-1}


def test_a_key_is_another_spelling_of_an_option(blobs):
    base = small(blobs, gossip={"protocol": "flood"})
    by_key, by_option = (
        run(base.replace({key: 1})) for key in ("gossip.fanout", "gossip.options.fanout")
    )
    assert by_key.summary["fingerprint"] == by_option.summary["fingerprint"]
    assert by_key.summary["fingerprint"] != run(base).summary["fingerprint"]
    assert by_option.scenario.to_dict() == by_key.scenario.to_dict()
    with pytest.raises(
        InputError, match=r"gossip.options.fanout: must be greater than or equal to 1"
    ):
        base.replace({"gossip.options.fanout": 0})
    with pytest.raises(InputError, match=r"another spelling of gossip.fanout"):
        base.replace({"gossip.options.fanout": 2, "gossip.fanout": 3})


def test_the_options_of_a_replaced_plug_in_go_with_it(blobs):
    mine = small(blobs, gossip={"protocol": "own_protocol:Rumor", "options": {"p": 1}})
    assert run(mine.replace({"gossip.protocol": "ledger"})).summary["options"] == {}
    with pytest.raises(InputError, match=r"gossip.options.p: not an option of ledger"):
        mine.replace({"gossip.protocol": "ledger", "gossip.options.p": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("pp: 1", "gossip.options.pp: not an option of own_protocol:Rumor; did you mean 'p'?"),
        ("p: often", "gossip.options.p: must be a valid number (got 'often'), for Rumor.Options"),
    ],
)
def test_a_bad_option_is_told_with_its_file_line_and_key(blobs, study, capsys, options, message):
    text = f"gossip:\n  protocol: own_protocol:Rumor\n  options:\n    {options}\n"
    path = scenario_file(study, blobs, text)
    assert main(["run", path]) == 2
    assert capsys.readouterr().err == f"p2p-recon: {path}, line 6: {message}\n"


def test_options_keep_their_types_through_a_run_folder(blobs, tmp_path):
    class Typed(Metric):
        @dataclass
        class Options:
            on: bool = False
            sizes: tuple[int, ...] = (1,)
            mode: Literal["a", "b"] = "a"
            most: float | None = None

        def measure(self, client):
            seen.add(repr(self.setup.options).partition("(")[2])
            return {"time": 1}

    seen, given = set(), {"on": "true", "sizes": ["2", 3], "most": "1e-3"}
    scenario = small(blobs, evaluation={"metrics": Typed, "metric_options": {"Typed": given}})
    result = run(scenario, out=tmp_path / "out")
    stored = Scenario.load(tmp_path / "out/scenario.yaml").to_dict()["evaluation"]["metric_options"]
    run(scenario.replace({"evaluation.metric_options": stored}))
    assert seen == {"on=True, sizes=(2, 3), mode='a', most=0.001)"}
    assert set(result.metrics["metric_time"]) == {1}


def test_an_installed_package_offers_its_own_by_name(blobs, tmp_path, monkeypatch):
    (info := tmp_path / "site-packages/lab-1.dist-info").mkdir(parents=True)
    shutil.copy(EXAMPLES / "own_head.py", info.parent / "lab_heads.py")
    (info / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[p2p_recon.heads]\nminkowski = lab_heads:Minkowski\n")
    monkeypatch.syspath_prepend(info.parent)
    found = run(small(blobs, head="minkowski", head_options={"p": 2}), out=tmp_path / "out")
    assert found.summary["accuracy"] == run(small(blobs)).summary["accuracy"]
    with pytest.raises(InputError, match="did you mean 'minkowski'"):
        Scenario(head="minkovski")
    shutil.rmtree(info.parent)
    assert p2p_recon.open_run(tmp_path / "out").summary["head"] == "minkowski"


def mine(base, **methods):
    return type("Mine", (base,), methods)


def float_codec(**methods):
    usual = {
        "pack": lambda self, rows: rows.astype("<f4").tobytes(),
        "unpack": lambda self, packed: np.frombuffer(packed, "<f4").reshape(-1, self.dimension),
    }
    return mine(Codec, **usual | methods)


@pytest.mark.parametrize(
    ("key", "kind", "message"),
    [
        ("head", mine(Head), "head: Mine lacks the method classify"),
        ("head", mine(Metric), "is not a subclass of p2p_recon.Head"),
        ("head", mine(Head, classify=lambda *_: np.zeros(3, int)), r"Mine.classify .* \(3,\)"),
        (
            "head",
            mine(Head, classify=lambda *_: Logits(np.arange(2), np.zeros((2, 66)))),
            "Mine.classify",
        ),
        ("head", mine(Head, classify=None, traits=Traits(needs=("luck",))), "gives 'luck'"),
        ("gossip.codec", mine(Codec), "Mine lacks the method pack, unpack"),
        ("gossip.codec", float_codec(pack=lambda _, rows: rows), "Mine.pack must give bytes"),
        (
            "gossip.codec",
            float_codec(unpack=lambda _, at: np.frombuffer(at, "<f4")),
            "Mine.unpack .* shape",
        ),
        (
            "gossip.codec",
            float_codec(pack=lambda _, rows: rows[:1].astype("<f4").tobytes()),
            "Mine.pack",
        ),
        (
            "missions.mode",
            mine(Workload, missions=lambda _: [(0.5, 0, [])]),
            "Mine.missions .* integers",
        ),
        ("missions.mode", mine(Workload, missions=lambda _: [(0, 6, [])]), "client from 0 to 5"),
        ("missions.mode", mine(Workload, missions=lambda _: []), "at least one mission"),
        (
            "missions.mode",
            mine(Workload, missions=lambda self: [(0, 0, self.test_rows())]),
            "setup.rows",
        ),
        ("evaluation.metrics", mine(Metric, measure=lambda *_: 1), "Mine.measure must give a dict"),
        (
            "evaluation.metrics",
            mine(Metric, measure=lambda *_: {"a": [1, 2]}),
            "Mine.measure .* 'a'",
        ),
        ("learner.name", mine(ModelLearner), "Mine lacks the method train"),
        ("learner.name", mine(ModelLearner, train=lambda *_: None), "Mine.train must give a Model"),
        ("learner.name", mine(Learner, predict=lambda *_: None), "Mine.predict must give"),
        ("learner.name", mine(Learner, observe=lambda *_: 1), "Mine.observe must give a Mission"),
    ],
)
def test_a_bad_plug_in_is_named_with_its_method(blobs, key, kind, message):
    protocol = "central" if key == "learner.name" else "average"
    with pytest.raises((InputError, RunError), match=message):
        run(small(blobs, gossip={"protocol": protocol}).replace({key: kind}))


@pytest.mark.parametrize(
    ("key", "method"),
    [
        ("gossip.protocol", "on_message"),
        ("gossip.codec", "pack"),
        ("head", "classify"),
        ("missions.mode", "missions"),
        ("evaluation.metrics", "measure"),
        ("learner.name", "train"),
    ],
)
def test_an_exception_is_one_message_with_the_users_own_traceback(
    blobs, study, capsys, key, method
):
    module, _, kind = np.ravel((FIVE | LEARNER)[key])[0].partition(":")
    (study / "broken.py").write_text(
        f"from {module} import {kind}\ndef helper():\n    return {{}}['absent']\n"
        f"class Broken({kind}):\n    def {method}(self, *_):\n        return helper()\n"
    )
    path = scenario_file(study, blobs, "")
    assert main(["run", path, f"--set={key}=broken:Broken"]) == 1
    message = capsys.readouterr().err.partition("p2p-recon: ")[2]
    assert message.startswith(f"Broken.{method} raised KeyError: 'absent'")
    frames = [line.split(", ", 1) for line in message.splitlines() if line.startswith("  File")]
    assert [at for _, at in frames] == [f"line 6, in {method}", "line 3, in helper"]
    with pytest.raises(KeyError, match=f"in Broken.{method}"):
        run(Scenario.load(path).replace({key: "broken:Broken"}))


def test_a_protocol_may_keep_names_that_the_interface_has_since_taken(blobs):
    rumor = example("own_protocol:Rumor")
    own = mine(rumor, traits=lambda self: None, Options=rumor.Options, options={}, needs=None)
    assert run(small(blobs, gossip={"protocol": own})).summary["settled"]


def test_the_fault_check_takes_options():
    assert (
        p2p_recon.check_protocol("own_protocol:Rumor", 3, exact=False, options={"p": 0})["seeds"]
        == 3
    )
    assert main(["check", "own_protocol:Rumor", "--option", "q=1"]) == 2


def test_a_learner_in_rounds_works_with_a_server_and_without(shifted):
    class NearestMean(p2p_recon.RoundLearner):
        def learn(self, work, seed, progress):
            table, head = (
                p2p_recon.Prototypes.of_examples(work.labels, work.inputs),
                self.model.head.copy(),
            )
            head[table.classes] = np.column_stack([table.means, -(table.means**2).sum(axis=1) / 2])
            return replace(self.model, head=head)

    for protocol in ("central", "push-sum"):
        keys = {"data": {"source": shifted, "domains": ["a"]}, "runtime": {"engine": "local"}}
        summary = run(
            Scenario(**keys, learner={"name": NearestMean}, gossip={"protocol": protocol})
        ).summary
        assert summary["accuracy"]["min"] > 0.95


def test_a_users_protocol_carries_a_model_as_the_manual_says(blobs):
    class Shares(p2p_recon.Peer):
        traits = Traits(needs=("weights",))

        def on_mission(self, step, mission):
            for neighbour in step.links:
                step.send(
                    neighbour, msgpack.packb(self.setup.learner.model.pack(self.setup.codecs))
                )

        def on_message(self, step, sender, payload):
            learner = self.setup.learner
            theirs = learner.model.unpack(msgpack.unpackb(payload), self.setup.codecs)
            learner.model = learner.merge([learner.model, theirs], 0)

        def prototypes(self):
            return p2p_recon.Prototypes.of_rows({}, self.setup.dimension)

    scenario = small(blobs, missions={"count": 5}).replace(LEARNER)
    shared, alone = (
        run(scenario.replace({"gossip.protocol": at})).summary for at in (Shares, "isolated")
    )
    assert shared["regret"] < alone["regret"]
