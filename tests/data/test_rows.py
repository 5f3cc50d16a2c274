"""What counts as an example and as a feature in a researcher's rows, and their units."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CHECKOUT, sightings
from PIL import Image
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, random_split

from p2p_recon import InputError, Scenario, open_run, run

pytestmark = pytest.mark.usefixtures("without_report")

RNG = np.random.default_rng(0)
LABELS = np.repeat(np.arange(3), 40)
X = (2 * np.eye(3, 4)[LABELS] + RNG.normal(size=(120, 4))).astype(np.float32)
MIXED = X * np.float32([1, 0.01, 1, 5000]) + np.float32([0, 0, -7, 90_000])
SPLIT = np.where(np.arange(120) % 4 == 1, "test", "train")
TRAIN = SPLIT == "train"
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(label=LABELS, split=SPLIT)


def static(source, **changes):
    keys = {"missions": {"mode": "static"}, "topology": "complete", "runtime": {"engine": "local"}}
    return Scenario(data={"source": source}, **keys).replace(**changes)


def class_means(inputs, rows=TRAIN):
    return np.array([inputs[rows & (label == LABELS)].mean(0, float) for label in range(3)])


def nearest(inputs, unit=1):
    return np.linalg.norm((inputs[:, None] - class_means(inputs)) / unit, axis=2).argmin(axis=1)


def assert_has_the_means(result, inputs, rows=TRAIN):
    assert result.prototypes["counts"][-1].tolist() == np.bincount(LABELS[rows]).tolist()
    found = result.prototypes["means"][-1]
    np.testing.assert_allclose(found, class_means(inputs, rows), rtol=1e-5, atol=1e-5)


def test_equal_rows_each_count_and_are_no_leak():
    answers = (X > 1).astype(int)
    result = run(static({"x": answers, "y": LABELS, "split": SPLIT}))
    assert_has_the_means(result, answers)
    assert not result.summary["in_train_and_test"]


def test_rows_of_one_id_count_once_and_stay_on_one_side_of_the_split(tmp_path):
    once = FRAME.drop(columns="split").assign(tag=[f"t{row}" for row in range(120)])
    twice = pd.concat([once.assign(client="a"), once.iloc[::2].assign(client="b")])
    keys = {"id_column": "tag", "test_per_class": 10}
    result = run(static(twice, data=keys), out=tmp_path / "out")
    assert_has_the_means(result, X, np.arange(120) % 40 < 30)
    assert not result.summary["in_train_and_test"]
    assert_has_the_means(run(tmp_path / "out/scenario.yaml"), X, np.arange(120) % 40 < 30)
    with pytest.raises(InputError, match=r"data\.id_column: .*did you mean 'tag'"):
        run(static(twice, data={"id_column": "tags"}))


def test_a_run_is_not_resumed_on_other_numbers(tmp_path):
    run(static((X, LABELS)), out=tmp_path / "out")
    with pytest.raises(InputError, match=r"data\.source: is not what the run"):
        run(static((X + 1, LABELS)), out=tmp_path / "out", resume=True)


def saved(frame, path, **options):
    getattr(frame, f"to_{path.suffix[1:]}")(path, **options)
    return path


SHUFFLED = RNG.permutation(120)
NUMBERED = {
    "saved twice": lambda folder: saved(
        FRAME.assign(**{"Unnamed: 0": np.arange(120)}), folder / "t.csv"
    ),
    "named index": lambda folder: saved(
        FRAME.set_index(pd.Index(SHUFFLED / 7, name="when")), folder / "t.parquet"
    ),
    "ids of text": lambda _: FRAME.assign(Id=[f"r{row}" for row in range(120)]),
    "ids with gaps": lambda _: FRAME.assign(PassengerId=9 * SHUFFLED),
    "any name": lambda _: FRAME.assign(specimen=1 + SHUFFLED),
    "running on": lambda _: tuple(
        FRAME.assign(specimen=SHUFFLED)[rows].drop(columns="split") for rows in (TRAIN, ~TRAIN)
    ),
    "pair": lambda _: (FRAME.drop(columns="label").assign(client=SHUFFLED % 2, id=1), LABELS),
    "client_id": lambda _: FRAME.assign(client_id=SHUFFLED % 2),
}


@pytest.mark.parametrize("kind", NUMBERED)
def test_what_numbers_rows_or_clients_is_no_feature(kind, tmp_path):
    result = run(static(NUMBERED[kind](tmp_path)))
    assert result.summary["features"] == list("abcd")
    assert_has_the_means(result, X)


def test_features_that_only_look_like_ids_stay():
    frame = FRAME.assign(heat_index=SHUFFLED % 9, paid=3 * SHUFFLED, id=SHUFFLED)
    assert run(static(frame)).summary["features"] == [*"abcd", "heat_index", "paid"]
    assert run(static(frame, data={"features": "all"})).summary["features"][-1] == "id"
    pair = frame.drop(columns="label"), frame[["label"]]
    result = run(static(pair, data={"ignore_columns": ["heat_index", "paid"]}))
    assert result.summary["features"] == list("abcd")


def test_a_table_with_no_header_asks_for_its_labels(tmp_path):
    (path := tmp_path / "t.csv").write_text("4.9,0.5,oak\n0.1,3,elm\n4.2,0.1,oak\n")
    with pytest.raises(InputError, match="has no header, so its columns are called 1 to 3"):
        run(static(path, data={"label_column": "oak"}))


WITH_VAL = np.where(np.arange(120) % 4 == 2, "val", SPLIT)


@pytest.mark.parametrize("columns", [{}, {"domain": np.where(SHUFFLED < 60, "dawn", "dusk")}])
def test_val_rows_are_not_trained_on(columns):
    source = {"source": FRAME.assign(split=WITH_VAL, **columns)}
    missions = {} if columns else {"mode": "static"}
    result = run(Scenario(data=source, missions=missions, runtime={"engine": "local"}))
    assert {row for *_, row in sightings(result)} == set(np.flatnonzero(WITH_VAL == "train"))


@pytest.mark.parametrize("layout", ["folders", "table", "domains"])
def test_val_images_are_not_trained_on(layout, tmp_path):
    tops = ["a/", "b/"] if layout == "domains" else [""]
    names = [
        f"{top}{split}/{label}/{number}.png"
        for top in tops
        for split in ("train", "val", "test")
        for label in ("fox", "owl")
        for number in range(2)
    ]
    for shade, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (10 * shade, 99, 0)).save(tmp_path / name)
    rows = ("{0}/{1}/{2},{1},{0}\n".format(*name.split("/")) for name in names)
    (tmp_path / "t.csv").write_text("path,label,split\n" + "".join(rows))
    data = {"source": tmp_path / "t.csv" if layout == "table" else tmp_path, "image_size": 16}
    keys = {"data.domains": "all"} if layout == "domains" else {"missions.mode": "static"}
    scenario = Scenario(data=data, backbone=torch.nn.AdaptiveAvgPool2d(1), clients={"count": 2})
    result = run(scenario.replace(keys, topology="complete", runtime={"engine": "local"}))
    assert set(result.observations["example"]) == {name for name in names if "train" in name}


def test_a_list_of_data_sets_is_one_for_each_client_and_each_gives_test_rows():
    whole = TensorDataset(torch.tensor(X), torch.tensor(LABELS))
    parts = random_split(whole, [40, 40, 40], torch.Generator().manual_seed(0))
    result = run(static(parts, data={"test_per_class": 10}))
    assert np.bincount(result.observations["client"]) == pytest.approx([30, 30, 30], abs=1)
    assert (result.observations["client"] == result.observations["example"] // 40).all()


def test_a_loader_gives_the_items_that_it_would_go_through():
    whole = TensorDataset(torch.tensor(X), torch.tensor(LABELS))
    train, test = (
        DataLoader(whole, 16, sampler=SubsetRandomSampler(np.flatnonzero(rows)))
        for rows in (TRAIN, ~TRAIN)
    )
    assert_has_the_means(run(static((train, test))), X)
    with pytest.raises(InputError, match="has its own collate_fn"):
        run(static(DataLoader(whole, collate_fn=list)))


@pytest.mark.parametrize("kind", ["array", "table"])
def test_mixed_units_are_standardised_and_the_user_keeps_their_own(kind, tmp_path):
    source = {"x": MIXED, "y": LABELS, "split": SPLIT}
    if kind == "table":
        source = saved(FRAME.assign(**dict(zip("abcd", MIXED.T, strict=True))), tmp_path / "t.csv")
    result = run(static(source), out=tmp_path / "out")
    plain = nearest(MIXED, MIXED[TRAIN].std(axis=0))
    assert (plain != nearest(MIXED)).any()
    assert result.summary["accuracy"]["min"] == pytest.approx((plain == LABELS)[~TRAIN].mean())
    assert_has_the_means(result, MIXED)
    for each in (result, open_run(tmp_path / "out")):
        assert [answer.nearest for answer in each.predict(MIXED)] == plain.tolist()
        assert each.model()(torch.tensor(MIXED)).argmax(dim=1).tolist() == plain.tolist()
    assert run(tmp_path / "out/scenario.yaml").summary["accuracy"] == result.summary["accuracy"]


@pytest.mark.parametrize(
    "keys",
    [
        {"gossip.codec": "int8"},
        {"gossip.projection": 3, "data.base_classes": 2},
        {"gossip.variance": True},
    ],
)
def test_a_table_gives_the_same_answers_in_any_units(keys):
    answers = []
    for inputs in (X, MIXED):
        frame = FRAME.assign(**dict(zip("abcd", inputs.T, strict=True)))
        result = run(static(frame).replace(keys))
        answers.append([answer.nearest for answer in result.predict(frame, unknown=0)])
    assert answers[0] == answers[1]
    if "gossip.variance" in keys:
        variances = [MIXED[TRAIN & (label == LABELS)].var(0, float) for label in range(3)]
        np.testing.assert_allclose(result.prototypes["variances"][-1], variances, rtol=1e-3)


def test_embeddings_are_left_as_they_are():
    result = run(static({"embeddings": MIXED, "y": LABELS, "split": SPLIT}))
    assert [answer.nearest for answer in result.predict(MIXED)] == nearest(MIXED).tolist()


def test_under_privacy_a_folder_has_no_rows_and_a_scaling_is_of_the_base_classes(tmp_path):
    keys = {"privacy.min_examples": 2, "data.base_classes": 1}
    frame = FRAME.assign(**dict(zip("abcd", MIXED.T, strict=True)))
    result = run(static(frame).replace(keys), out=tmp_path / "out")
    files = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not any(row.tobytes() in content for row in MIXED for content in files)
    assert "data.source" not in result.summary["digests"]
    public = MIXED[TRAIN & (LABELS == 0)]
    np.testing.assert_allclose(result.model().units.deviation, public.std(0, float), rtol=1e-5)
    assert not hasattr(run(static(frame, privacy={"min_examples": 2})).model(), "units")


def test_a_run_of_version_0_2_goes_on_reading_its_table_as_it_began(tmp_path):
    """The table has row numbers, mixed units and val rows."""
    stored = CHECKOUT / "tests/stored/0.2/table"
    shutil.copy(stored / "checkpoint.msgpack", tmp_path)
    summary = run(stored / "scenario.yaml", out=tmp_path, resume=True).summary
    assert summary["recoveries"]["resumes"] == 1
    assert summary["fingerprint"] == (stored / "fingerprint.txt").read_text().strip()
    assert "row" in summary["features"]


@pytest.mark.parametrize(
    "column",
    [
        {"outcome": LABELS},
        {"patient_id": 1000 + np.arange(120) // 3},
        {"index": np.arange(120) // 2},
    ],
    ids=lambda column: next(iter(column)),
)
def test_a_column_that_gives_the_label_away_is_no_feature(column):
    result = run(static((FRAME.drop(columns="label").assign(**column), LABELS)))
    assert result.summary["features"] == list("abcd")
    assert_has_the_means(result, X)
