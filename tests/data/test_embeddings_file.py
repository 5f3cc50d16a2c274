import numpy as np
import pytest

from p2p_recon import InputError
from p2p_recon.data.sources import load_dataset
from p2p_recon.scenario.data import Data

EMBEDDINGS = np.arange(18, dtype=np.float32).reshape(9, 2)
LABELS = np.array([10, 2, 7] * 3)


@pytest.fixture
def load(tmp_path):
    def load(settings=(), **arrays):
        arrays = {"embeddings": EMBEDDINGS, "labels": LABELS} | arrays
        np.savez_compressed(
            tmp_path / "a.npz", **{k: v for k, v in arrays.items() if v is not None}
        )
        settings = {"base_classes": 1, "test_per_class": 1, **dict(settings)}
        return load_dataset(Data(source=str(tmp_path / "a.npz"), **settings))

    return load


@pytest.mark.parametrize(
    "arrays",
    [
        {},
        {"embeddings": np.asfortranarray(EMBEDDINGS.astype(">f8"))},
        {"embeddings": EMBEDDINGS.astype(np.uint8), "labels": LABELS.astype(np.uint8)},
        {"embeddings": np.where(EMBEDDINGS == 0, -0.0, EMBEDDINGS)},
        {"labels": LABELS.astype(float)[:, None], "extra": np.zeros(1)},
    ],
)
def test_base_is_first_in_sorted_order_and_test_is_last_whatever_the_types(load, arrays):
    dataset = load(**arrays)
    assert dataset.class_names[dataset.labels].tolist() == LABELS.tolist()
    assert dataset.training_rows(field=False).tolist() == [1, 4]
    assert dataset.training_rows(field=True).tolist() == [0, 2, 3, 5]
    assert dataset.ids.tolist() == load().ids.tolist()


@pytest.mark.parametrize("labels", [["é", "a", "b"] * 3, ["é".encode(), b"a", b"b"] * 3])
def test_labels_may_be_text(load, labels):
    assert load(labels=np.array(labels)).class_names.tolist() == ["b", "é", "a"]


def test_with_content_ids_equal_rows_of_one_class_are_one_example(load):
    dataset = load({"ids": "content"}, embeddings=np.ones((9, 2)))
    assert dataset.distinct(np.arange(9)).tolist() == [0, 1, 2]


def test_field_classes_keeps_the_first_and_all_base_classes(load):
    dataset = load({"field_classes": 1})
    assert (
        dataset.class_names[dataset.labels].tolist() == LABELS[dataset.names].tolist() == [2, 7] * 3
    )
    assert dataset.names[dataset.training_rows(field=True)].tolist() == [2, 5]


@pytest.mark.parametrize(
    ("settings", "arrays", "message"),
    [
        ({}, {"labels": None}, "data.source: .* has no array 'labels'"),
        ({}, {"labels": LABELS.astype(object)}, "never unpickled"),
        ({}, {"labels": LABELS[:5]}, r"shape \[5\], but there are 9 rows"),
        ({}, {"labels": LABELS + 0.5}, "whole numbers or text"),
        ({}, {"embeddings": np.zeros(9)}, r"shape \[n, d\]"),
        ({}, {"embeddings": np.where(EMBEDDINGS == 7, np.nan, EMBEDDINGS)}, "row 3 .* NaN"),
        ({}, {"embeddings": np.full((9, 2), 1e300)}, "row 0 .* beyond"),
        ({"base_classes": 3}, {}, "data.base_classes: 3 leaves no field class"),
        ({"test_per_class": 3}, {}, "data.test_per_class: 3 leaves nothing to learn class 7 from"),
        ({"field_classes": 3}, {}, "data.field_classes: is 3, but a.npz has 2"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(load, settings, arrays, message):
    with pytest.raises(InputError, match=message):
        load(settings, **arrays)


def test_a_cut_off_file_is_refused(tmp_path, blobs):
    (tmp_path / "a.npz").write_bytes(blobs.read_bytes()[:500])
    with pytest.raises(InputError, match=r"not a readable \.npz"):
        load_dataset(Data(source=str(tmp_path / "a.npz")))


def test_tuning_sees_no_field_class_and_no_test_row(blobs):
    keys = {"source": str(blobs), "base_classes": 6, "test_per_class": 6}
    usual, tuning = load_dataset(Data(**keys)), load_dataset(Data(**keys, hold_out=2))
    assert sorted(tuning.names) == sorted(usual.names[usual.training_rows(field=False)])
    assert tuning.class_names.tolist() == [45, 55, 5, 15, 25, 35]
    assert (tuning.class_names[tuning.labels] == np.load(blobs)["labels"][tuning.names]).all()
    assert (tuning.field_classes, tuning.is_test.sum()) == (2, 6 * 5)
    with pytest.raises(InputError, match="hold_out: is 5, but must leave 2 of the 6"):
        load_dataset(Data(**keys, hold_out=5))
