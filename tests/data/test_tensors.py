"""A researcher's tensors reach their own model as they are, and nothing else is cropped unasked."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from p2p_recon import InputError, Scenario, open_run, run

pytestmark = pytest.mark.usefixtures("without_report")

RNG = np.random.default_rng(0)
LABELS = np.arange(48) % 2
TRAIN = np.arange(48) < 40
INPUTS = {
    "windows": RNG.random((48, 3, 48), np.float32),
    "normalised images": RNG.normal(size=(48, 1, 16, 16)).astype(np.float32),
    "tokens": RNG.integers(300, size=(48, 5)),
    "bytes": RNG.integers(256, size=(48, 16, 20, 3), dtype=np.uint8),
    "videos": RNG.random((48, 2, 3, 4, 4), np.float32),
}


def static(source, **changes):
    keys = {"missions": {"mode": "static"}, "topology": "complete", "runtime": {"engine": "local"}}
    data = {"source": source, "test_per_class": 4}
    return Scenario(data=data, clients={"count": 2}, **keys).replace(**changes)


def sgd(model, rounds=2):
    return {"name": "dpsgd", "model": model, "rounds": rounds, "options": {"reference_epochs": 0}}


class Strict(nn.Module):
    """This takes only one shape and type. A frozen layer makes its answers known beforehand."""

    def __init__(self, like):
        super().__init__()
        self.shape, self.kind = like.shape[1:], torch.tensor(like).dtype
        torch.manual_seed(0)
        self.frozen = nn.Linear(like[0].size, 2).requires_grad_(False)
        self.unused = nn.Parameter(torch.zeros(2))

    def forward(self, inputs):
        assert (inputs.shape[1:], inputs.dtype) == (self.shape, self.kind)
        return self.frozen(inputs.flatten(1).float()) + 0 * self.unused


@pytest.mark.parametrize("kind", INPUTS)
def test_an_own_model_gets_the_tensors_as_they_are(kind, tmp_path):
    inputs = INPUTS[kind]
    plain = (model := Strict(inputs))(torch.tensor(inputs)).detach()
    answers = plain.argmax(dim=1).numpy()
    result = run(static((inputs, LABELS), learner=sgd(model)), out=tmp_path / "out")
    assert result.summary["accuracy"]["mean"] == (answers == LABELS)[~TRAIN].mean()
    assert [answer.nearest for answer in result.predict(inputs)] == answers.tolist()
    assert [answer.nearest for answer in result.predict(inputs[0])] == [answers[0]]
    torch.testing.assert_close(result.model()(torch.tensor(inputs)), plain)
    again = run(open_run(tmp_path / "out").scenario.replace({"learner.model": model}))
    torch.testing.assert_close(again.model()(torch.tensor(inputs)), plain)
    if kind == "tokens":
        exported = torch.export.load(result.export(tmp_path / "m.pt2")).module()
        torch.testing.assert_close(exported(torch.tensor(inputs)), plain)
        with pytest.raises(InputError, match="int64 can't hold in row 0"):
            result.predict(inputs + 0.5)


@pytest.mark.parametrize("kind", INPUTS)
def test_an_own_backbone_gets_the_tensors_as_they_are(kind):
    inputs = INPUTS[kind]
    plain = (backbone := Strict(inputs))(torch.tensor(inputs)).detach().numpy()
    means = np.array([plain[TRAIN & (label == LABELS)].mean(axis=0) for label in range(2)])
    result = run(static((inputs, LABELS), backbone=backbone))
    np.testing.assert_allclose(result.prototypes["means"][0], means, rtol=1e-4, atol=1e-5)
    nearest = np.linalg.norm(plain[:, None] - means, axis=2).argmin(axis=1).tolist()
    assert [answer.nearest for answer in result.predict(inputs)] == nearest
    assert result.model()(torch.tensor(inputs)).argmax(dim=1).tolist() == nearest


@pytest.mark.parametrize("kind", ["windows", "normalised images", "videos"])
def test_what_is_no_photograph_keeps_all_its_numbers(kind, tmp_path):
    inputs = INPUTS[kind]
    flat = inputs.reshape(48, -1)
    result = run(static((inputs, LABELS)))
    np.testing.assert_allclose(result.prototypes["means"][0, 1], flat[1:40:2].mean(0), atol=1e-5)
    assert len(result.predict(inputs)) == 48
    run(static((inputs, LABELS), learner=sgd("linear")), out=tmp_path / "out")
    reopened = open_run(tmp_path / "out")
    assert reopened.summary["input_shape"] == list(inputs.shape[1:])
    assert len(reopened.predict(inputs)) == 48


def test_a_pixel_just_beyond_white_leaves_the_others_alone():
    images = RNG.random((48, 3, 16, 16))
    images[0, 0, 0, :2] = 1.001, -0.001
    result = run(static((images, LABELS), backbone=nn.Flatten(), data={"inputs": "images"}))
    plain = images[:40:2].mean(axis=0).ravel()
    np.testing.assert_allclose(result.prototypes["means"][0, 0], plain, atol=1 / 255)


def test_a_result_predicts_after_a_run_on_a_file_of_images(tmp_path):
    np.savez(path := tmp_path / "t.npz", images=INPUTS["bytes"][:, :, :16, 0], labels=LABELS)
    result = run(static(path, learner=sgd("linear")))
    assert len(result.predict(INPUTS["bytes"][:2, :, :16, 0])) == 2


class Noisy(Dataset):
    """One draw of these 40 rows in 64 dimensions is too few to tell the classes apart."""

    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 40

    def __getitem__(self, row):
        inputs = np.float32(self.draw())
        inputs[0] = 0.3 * (2 * LABELS[row] - 1)
        return inputs, LABELS[row]


DRAWS = {
    "torch": lambda: torch.randn(64).numpy(),
    "numpy": lambda: np.random.randn(64),
    "python": lambda: [random.gauss() for _ in range(64)],
}


@pytest.mark.parametrize("kind", DRAWS)
def test_a_random_transform_is_drawn_for_each_batch_and_follows_the_seed(kind):
    test = RNG.normal(size=(200, 64)).astype(np.float32), np.arange(200) % 2
    test[0][:, 0] = 0.3 * (2 * test[1] - 1)
    torch.manual_seed(0)
    learner = sgd(nn.Linear(64, 2), rounds=80) | {"learning_rate": 0.3}
    before = torch.get_rng_state()
    first, second = (run(static((Noisy(DRAWS[kind]), test), learner=learner)) for _ in range(2))
    assert first.summary["accuracy"]["min"] > 0.85
    assert torch.equal(first.model().model.weight, second.model().model.weight)
    assert torch.equal(before, torch.get_rng_state())
