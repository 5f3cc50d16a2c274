"""What `export` writes answers as `predict` does, which answers as the client did in the run."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import TEST_PER_CLASS, in_domains, needs_model, small
from pictures import on_pictures, overlapping, write_files

from p2p_recon import InputError, Metric, ModelLearner, open_run, run
from p2p_recon.cli import main

pytestmark = pytest.mark.usefixtures("without_report")

CLIENT = 1
STRANGER = """
import json, sys
import numpy as np, onnxruntime, torch
from PIL import Image, ImageOps

def prepared(path, steps):
    image = Image.open(path)
    for step in steps:
        if step["step"] == "convert":
            image = image.convert(step["mode"])
        elif step["step"] == "fit":
            image = ImageOps.fit(image, step["size"])
        else:
            import timm
            return timm.data.create_transform(**step["config"], normalize=False)(image).numpy()
    return np.asarray(image).transpose(2, 0, 1)

for line in sys.stdin:
    path, given = json.loads(line)
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        texts = session.get_modelmeta().custom_metadata_map
        scores_of = lambda batch: session.run(["scores"], {"input": batch})[0]
    else:
        texts = dict.fromkeys(["format", "classes", "input", "preprocessing"], "")
        module = torch.export.load(path, extra_files=texts).module()
        scores_of = lambda batch: module(torch.from_numpy(batch)).numpy()
    about = {name: json.loads(text) for name, text in texts.items()}
    if steps := about["preprocessing"]:
        given = [prepared(each, steps) for each in given]
    inputs = np.array(given, about["input"]["dtype"])
    assert (about["format"], list(inputs.shape[1:])) == (1, about["input"]["shape"])
    scores = np.concatenate([scores_of(inputs[:1]), scores_of(inputs[1:])])
    assert scores.shape == (len(inputs), len(about["classes"]))
    assert about["classes"] == sorted(about["classes"]) and "p2p_recon" not in sys.modules
    print(json.dumps([about["classes"][at] for at in scores.argmax(axis=1)]), flush=True)
"""


@pytest.fixture(scope="module")
def stranger():
    """One process without p2p-recon, which answers with any exported file."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-I", "-c", STRANGER], **pipes) as process:

        def ask(path, inputs):
            given = inputs.tolist() if isinstance(inputs, np.ndarray) else inputs
            print(json.dumps([path, given], default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("alike"), overlapping(each=10))


class Hits(Metric):
    """Counts the test examples that one client gets right."""

    def measure(self, client):
        hits = (client.predictions == self.setup.labels).sum()
        return {"hits": hits if client.address == CLIENT else np.nan}


@pytest.fixture
def assert_usable(stranger, tmp_path):
    def check(scenario, tests, suffixes=(".onnx", ".pt2")):
        """`tests` has the inputs and their labels, by the domain that the client is told."""
        result = run(scenario.replace({"evaluation.metrics": [Hits]}), out=tmp_path / "run")
        result = (
            result
            if "python" in str(scenario.to_dict()["backbone"])
            else open_run(tmp_path / "run")
        )
        hits = 0
        for domain, (inputs, labels) in tests.items():
            found = result.predict(inputs, client=CLIENT, unknown=0, domain=domain)
            answers = [each.label for each in found]
            hits += (np.array(answers) == labels).sum()
        assert hits == result.summary["metrics"]["hits"] > 0
        for suffix in suffixes:
            path = result.export(tmp_path / f"model{suffix}", CLIENT, domain=domain)
            assert stranger(path, inputs) == answers
        return result

    return check


def last_rows(source, count, domains=None):
    stored = np.load(source)
    labels = stored["labels"]
    groups = [stored["domains"] == at for at in domains] if domains else [True]
    rows = np.concatenate(
        [np.flatnonzero((labels == at) & group)[-count:] for at in set(labels) for group in groups]
    )
    return stored["embeddings"][rows], labels[rows]


def last_images(folder, pattern):
    paths = sorted(folder.glob(f"{pattern}/0[5-9].png"))
    return paths, [path.parent.name for path in paths]


class Perceptron(ModelLearner):
    def train(self, model, mission, seed):
        head = model.head.copy()
        for label, vector in zip(mission.classes, mission.embeddings, strict=True):
            head[model.classes == label] += np.append(vector, -4) / 4
        return replace(model, head=head, weights={"spare": np.zeros(1, np.float32)})

    @classmethod
    def prepare(cls, deployment):
        usual = super().prepare(deployment)
        return replace(
            usual, model=replace(usual.model, weights={"spare": np.zeros(1, np.float32)})
        )


@pytest.mark.parametrize(
    "changes",
    [{"head": at} for at in ("cosine", "shared-covariance", "scatter", "lda", "ridge")]
    + [
        {"head": "class-variance", "gossip.projection": 5},
        {"gossip.protocol": "isolated", "gossip.variance": True},
        {"learner.name": Perceptron},
    ],
    ids=lambda changes: " ".join(getattr(at, "__name__", str(at)) for at in changes.values()),
)
def test_on_vectors(blobs, assert_usable, changes):
    assert_usable(small(blobs).replace(changes), {None: last_rows(blobs, TEST_PER_CLASS)})


@pytest.fixture(scope="module")
def noisy(shifted, tmp_path_factory):
    """So noisy that the answers depend on every part of a classifier."""
    stored = dict(np.load(shifted))
    stored["embeddings"] += np.random.default_rng(0).normal(0, 2, stored["embeddings"].shape)
    np.savez(path := tmp_path_factory.mktemp("noisy") / "noisy.npz", **stored)
    return path


@pytest.mark.parametrize(
    ("name", "suffixes"),
    [
        ("domain-prototypes", [".onnx", ".pt2"]),
        ("pfeddil", [".onnx", ".pt2"]),
        ("pfeddil-no-correlation", [".pt2"]),
        ("pfeddil-no-shared-layers", []),
        ("fedcil", [".onnx"]),
        ("sharing", [".pt2"]),
        ("disjoint", []),
    ],
)
def test_with_domains(noisy, assert_usable, name, suffixes):
    tests = {None: last_rows(noisy, 12, "abc")}
    if name in ("sharing", "disjoint"):
        tests = {domain: last_rows(noisy, 12, domain) for domain in "abc"}
    assert_usable(in_domains(noisy, name, learner={"lambda": 1}), tests, suffixes)


def on_conv4(folder, **changes):
    backbone = {"module": None, "name": "conv4", "pretraining": {"episodes": 2, "max_shots": 2}}
    keys = {"data": {"test_per_class": 5}, "backbone": backbone, "clients": {"count": 2}}
    return on_pictures(folder, **keys).replace(**changes)


@pytest.mark.parametrize(
    ("name", "suffixes"),
    [("prototypes", [".pt2"]), ("icarl", [".onnx"]), ("upper", []), ("oml", [])],
)
def test_on_conv4(alike, assert_usable, name, suffixes):
    learner = {"name": name} | ({"epochs": 2, "server_steps": 2} if name == "icarl" else {})
    scenario = on_conv4(alike / "a", learner=learner, network={"bandwidth": "100Mbit/s"})
    tests = last_images(alike, "a/[2-5]" if name == "oml" else "a/*")
    assert_usable(scenario, {None: tests}, suffixes)


def test_a_mixture_of_trained_backbones(alike, assert_usable, tmp_path):
    scenario = in_domains(alike, "pfeddil", learner={"lambda": 1}, missions={"rounds": 1}).replace(
        data={"domains": "all", "test_per_class": 5, "image_size": 32}, clients={"count": 2}
    )
    result = assert_usable(scenario, {None: last_images(alike, "*/*")}, [".onnx"])
    with pytest.raises(InputError, match="mixes several backbones"):
        result.export(tmp_path / "backbone.safetensors")


def test_on_timm_whose_weights_come_back_under_its_own_keys(alike, assert_usable, tmp_path):
    needs_model(name := "timm/resnet18.a1_in1k")
    import timm

    scenario = on_conv4(alike / "a", backbone={"name": name}, data={"image_size": 32})
    result = assert_usable(scenario, {None: last_images(alike, "a/*")})
    fresh = timm.create_model("resnet18", num_classes=0)
    fresh.load_state_dict(result.model().backbone.state_dict())
    fresh.load_state_dict(safetensors.torch.load_file(result.export(tmp_path / "net.safetensors")))


def test_a_users_module_under_a_trained_layer(alike, assert_usable, tmp_path):
    def mine():
        layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.AdaptiveAvgPool2d(1)
        return torch.nn.Sequential(*layers)

    torch.manual_seed(0)
    data = {"domains": "all", "test_per_class": 5, "image_size": 16}
    scenario = in_domains(alike, "fedavg", data=data, backbone=(given := mine()))
    model = assert_usable(scenario, {None: last_images(alike, "*/*")}, [".pt2"]).model()
    assert not model.training
    assert model.classes == list("012345")
    mine().load_state_dict(model.backbone.state_dict())
    path = open_run(tmp_path / "run").export(tmp_path / "mine.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(path), given.state_dict())


def test_a_class_that_the_client_doesnt_know_has_the_lowest_score(blobs):
    result = run(small(blobs, gossip={"protocol": "isolated"}, missions={"count": 1}))
    model, lowest = result.model(0), torch.finfo(torch.float32).min
    assert model.classes == list(range(5, 115, 10))
    known = np.array(model.classes)[model(torch.zeros(1, 8))[0] > lowest]
    own = result.prototypes["classes"][result.prototypes["counts"][0] > 0]
    assert known.tolist() == [5, 15, 25, *own]


def test_the_command_and_what_it_refuses(blobs, tmp_path, capsys, monkeypatch):
    run(small(blobs), out=(out := tmp_path / "run"))
    (tmp_path / "folder.pt2").mkdir()
    assert main(["export", str(out), "--out", str(tmp_path / "new/a.pt2"), "--client", "2"]) == 0
    assert "Wrote client 2 to" in capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    for name, said in [
        ("a.pt", "a.pt must end in one of: .onnx, .pt2"),
        ("a.onnx", "a.onnx needs onnxscript: pip install 'p2p-recon[export]'"),
        ("folder.pt2", "folder.pt2 is a folder"),
        ("new/a.pt2/b.pt2", "b.pt2 can't be written: part of its path is a file"),
        ("a.safetensors", "a run on vectors has no backbone"),
        ("run/classifiers.safetensors", "is one of a run's own files"),
    ]:
        assert main(["export", str(out), "--out", str(tmp_path / name)]) == 2
        assert said in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.pt2", "new", "run"]
