"""Models that take tuples and dicts of tensors, as a Hugging Face model with LoRA does."""

import copy
import runpy

import networkx as nx
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import CHECKOUT
from interruptions import always_rolling_back, interrupted
from sgd_helpers import HOLDERS, INPUTS, LABELS, RATE, scenario, weights_of
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import StackDataset, Subset

from p2p_recon import InputError, Scenario, open_run, run

RING, ROUNDS = nx.cycle_graph(5), 3
PARTS = {
    "tokens": torch.tensor(INPUTS[:, :3] > 1).long() + 2 * torch.arange(3),
    "numbers": torch.tensor(INPUTS[:, 3:]),
    "flag": torch.tensor(INPUTS[:, 0] > 0),
}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.last = nn.Embedding(6, 2), nn.Linear(9, 3)

    def forward(self, tokens, numbers, flag):
        features = [self.words(tokens).flatten(1), numbers.where(flag[:, None], -numbers)]
        return {"logits": self.last(torch.cat(features, dim=1)), "features": features}


class Whole(Mixed):
    """It takes one dict, and `torch.vmap` can't take its branch."""

    def forward(self, batch):
        return super().forward(**batch) if batch["tokens"].min() >= 0 else None


def rows_of(parts, rows):
    return {name: part[rows] for name, part in parts.items()}


def gossiping(model, parts):
    """Each client has a `Dataset` of items whose inputs are tuples or dicts."""
    inputs = StackDataset(**parts) if isinstance(parts, dict) else StackDataset(*parts)
    whole = StackDataset(inputs, LABELS)
    *clients, test = (Subset(whole, np.flatnonzero(own == HOLDERS).tolist()) for own in (*RING, -1))
    return scenario(
        "dpsgd", model, RING, {"data.source": (clients, test), "learner.rounds": ROUNDS}
    )


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def plainly(model, batches):
    """Return each client's trained weights after D-PSGD on a ring."""
    model = copy.deepcopy(model)
    rows = nn.utils.parameters_to_vector(trained(model)).detach().repeat(len(batches), 1)
    for _ in range(ROUNDS):
        for row, (inputs, labels) in zip(rows, batches, strict=True):
            nn.utils.vector_to_parameters(row.clone(), trained(model))
            loss = cross_entropy(model(**inputs)["logits"], labels)
            row -= RATE * torch.cat(
                [*map(torch.flatten, torch.autograd.grad(loss, trained(model)))]
            )
        rows = (rows.roll(1, 0) + rows + rows.roll(-1, 0)) / 3
    return rows


@pytest.mark.parametrize(
    ("kind", "parts"), [(Mixed, PARTS), (Mixed, tuple(PARTS.values())), (Whole, PARTS)]
)
def test_parts_of_mixed_types_train_as_in_plain_torch(kind, parts):
    result = run(gossiping(kind(), parts))
    assert ("one at a time" in str(result.summary["notes"])) == (kind is Whole)
    own = [torch.tensor(client == HOLDERS) for client in RING]
    wanted = plainly(Mixed(), [(rows_of(PARTS, rows), torch.tensor(LABELS)[rows]) for rows in own])
    torch.testing.assert_close(weights_of(result), wanted, rtol=0, atol=1e-5)
    nn.utils.vector_to_parameters(wanted[2], (model := Mixed()).parameters())
    labels = model(**PARTS)["logits"].argmax(dim=1).tolist()
    assert [each.label for each in result.predict(parts, client=2)] == labels


@pytest.mark.usefixtures("without_report")
def test_parts_go_through_checkpoints_run_folders_and_exports(tmp_path):
    usual = gossiping(f"{__name__}:Mixed", PARTS)
    with always_rolling_back(10):
        result = run(usual, out=tmp_path / "run")
    assert result.summary["recoveries"]["rollbacks"] > 1
    assert torch.equal(
        weights_of(run(Scenario.load(tmp_path / "run/scenario.yaml"))), weights_of(result)
    )
    stored, some = open_run(tmp_path / "run"), rows_of(PARTS, slice(7))
    wanted = result.model().model(**some)["logits"]
    assert stored.predict(rows_of(PARTS, slice(1)))[0].label == wanted[0].argmax()
    torch.testing.assert_close(
        torch.export.load(stored.export(tmp_path / "m.pt2")).module()(some), wanted
    )
    session = onnxruntime.InferenceSession(stored.export(tmp_path / "m.onnx"))
    (scores,) = session.run(None, {name: part.numpy() for name, part in some.items()})
    np.testing.assert_allclose(scores, wanted, atol=1e-5)
    with pytest.raises(InputError, match=r"the parts \['tokens', 'numbers', 'flag'\]"):
        stored.predict({"tokens": some["tokens"]})
    with pytest.raises(InputError, match=r"'tokens' must be numbers of shape \[n, 3\]"):
        stored.predict(some | {"tokens": some["tokens"][:, :2]})


@pytest.mark.parametrize(
    ("model", "parts", "message"),
    [
        ("linear", PARTS, "only a learner.model of your own"),
        (nn.Linear(3, 3), PARTS, "learner.model: the input .*'flag': 'bool"),
        (Mixed(), PARTS | {"flag": PARTS["flag"][:4]}, "the same number of rows"),
        (Mixed(), PARTS | {"flag": ["yes"] * len(LABELS)}, "'flag' must be rows of numbers"),
        (Mixed(), PARTS | {"tokens": [[1], [1, 2]]}, r"'tokens', row 1 has the shape \[2\]"),
    ],
)
def test_unfit_parts_are_refused(model, parts, message):
    with pytest.raises(InputError, match=message):
        run(scenario("dpsgd", model, RING, {"data.source": (parts, LABELS)}))


@pytest.mark.usefixtures("without_report")
def test_lora_is_plain_torchs_and_only_what_is_trained_travels(tmp_path, monkeypatch):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = "[PAD] [UNK] [CLS] [SEP] [MASK] soup bread cheese rice rain snow wind fog we had the i"
    BertTokenizer({word: n for n, word in enumerate(words.split())}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(
        vocab_size=20_000, intermediate_size=8, initializer_range=0.5, **sizes, **dropouts
    )
    torch.manual_seed(0)
    BertModel(config).save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["lora.py", str(tmp_path)])
    example = runpy.run_path(str(CHECKOUT / "examples/lora.py"))

    model, tokens = example["model"], example["tokenize"](example["TEXTS"], return_tensors="pt")
    labels, holders = torch.arange(48) // 24, torch.arange(48) % 5
    split = np.where(holders == 4, "test", "train")
    source = {**tokens, "labels": labels, "client": holders % 4, "split": split}
    learner = {"optimiser": "sgd", "learning_rate": RATE, "rounds": ROUNDS}
    changes = {"data.source": source, "learner": learner, "gossip.codec": "float32"}
    with interrupted(20):
        run(usual := example["scenario"].replace(changes), out=tmp_path / "run")
    checkpoint = (tmp_path / "run/checkpoint.msgpack").stat().st_size
    result = run(usual, out=tmp_path / "run", resume=True)
    assert result.summary["recoveries"]["resumes"] == 1
    wanted = plainly(
        model, [(rows_of(tokens, holders == n), labels[holders == n]) for n in range(4)]
    )
    names = [name for name, each in model.named_parameters() if each.requires_grad]
    for client, row in enumerate(wanted):
        own = map(result.model(client).model.get_parameter, names)
        torch.testing.assert_close(nn.utils.parameters_to_vector(own), row, rtol=0, atol=1e-5)

    adapters, head, frozen = 2 * (2 * 4 * 8), 2 * 8 + 2, 4 * 20_000 * 8
    each_message = result.summary["bytes_per_client"] / (2 * ROUNDS)
    assert 0 < each_message - 4 * (adapters + head) < 50  # The rest is headers.
    assert checkpoint < frozen / 10
    assert frozen < (tmp_path / "run/classifiers.safetensors").stat().st_size < 1.2 * frozen
