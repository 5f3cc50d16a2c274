import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from p2p_recon import InputError
from p2p_recon.data.mini_imagenet import load_mini_imagenet
from p2p_recon.data.sources import load_dataset
from p2p_recon.scenario.data import Data

ORDER = ["n3", "n0", "n2", "n1"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Make four classes of 12 images, each in a colour of its own, under train/ and test/."""
    monkeypatch.setenv("P2P_RECON_DATA", str(tmp_path))
    folder = tmp_path / "mini-imagenet"
    for label in range(4):
        (place := folder / ("train", "test")[label % 2] / f"n{label}").mkdir(parents=True)
        for number in range(12):
            size = (84, 84) if number % 2 else (120, 90)
            Image.new("RGB", size, (60 * label, 9 * number, 0)).save(place / f"{number:02}.JPG")
        (place / "._00.JPG").write_text("litter")
    (folder / "classes.txt").write_text("\ufeff" + " \r\n".join(ORDER) + "\r\n\r\n", newline="")
    return folder


def test_folders_and_their_zip_give_the_listed_split(folder):
    loose = load_mini_imagenet()
    assert loose.class_names.tolist() == ["n2", "n1", "n3", "n0"]
    assert (loose.field_classes, loose.inputs.shape) == (2, (48, 3, 84, 84))
    assert loose.names[loose.is_test][:3].tolist() == ["n2/10.JPG", "n2/11.JPG", "n1/10.JPG"]
    assert np.abs(loose.inputs[12, :, 0, 0].astype(int) - [60, 0, 0]).max() < 4

    with zipfile.ZipFile(folder / "images.zip", "w") as archive:
        for path in folder.rglob("*.JPG"):
            archive.write(path, path.relative_to(folder))
    shutil.rmtree(folder / "train"), shutil.rmtree(folder / "test")
    zipped = load_mini_imagenet()
    assert zipped.ids.tolist() == loose.ids.tolist()
    assert np.array_equal(zipped.inputs, loose.inputs)


def test_without_a_list_the_title_says_that_the_order_is_sorted(folder):
    (folder / "classes.txt").unlink()
    dataset = load_mini_imagenet()
    assert dataset.class_names.tolist() == ["n2", "n3", "n0", "n1"]
    assert "no classes.txt" in dataset.title


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "not on this machine"),
        (lambda at: shutil.rmtree(at / "test"), "line 1: 'n3' has no images"),
        (lambda at: (at / "classes.txt").write_text("n1\nn1"), "line 2: 'n1' is listed twice"),
        (lambda at: (at / "classes.txt").write_text(""), "lists no class"),
        (lambda at: (at / "train/n0/03.JPG").write_text("?"), "n0/03.JPG is not a readable"),
        (lambda at: [path.unlink() for path in at.glob("train/n2/0*")], "n2 has 2 images"),
    ],
)
def test_a_damaged_copy_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=f"data.source: .*{message}"):
        load_mini_imagenet()


def flatten(folder, line="{file},{label}", header="filename,label", encoding="utf-8"):
    """Follow Ravi and Larochelle's lists: n0 and n2 train, n1 val, n3 test."""
    (folder / "images").mkdir()
    lists = {"train": [header], "val": [header], "test": [header]}
    for number, path in enumerate(sorted(folder.glob("*/n?/[0-9]*"))):
        label = path.parent.name
        path.rename(folder / "images" / (file := f"{label}{path.name}"))
        part = {"n1": "val", "n3": "test"}.get(label, "train")
        lists[part].append(line.format(file=file, label=label, number=number))
    shutil.rmtree(folder / "train"), shutil.rmtree(folder / "test")
    for part, lines in lists.items():
        (folder / f"{part}.csv").write_bytes(("\r\n".join(lines) + "\r\n\r\n").encode(encoding))


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"header": "", "encoding": "utf-16"},
        {"header": "Label; Filename", "line": '"{label}"; "{file}"', "encoding": "utf-8-sig"},
        {"header": "My list\n,filename,label", "line": "{number},images\\{file},{label}"},
    ],
)
def test_a_flat_folder_with_three_lists_gives_the_same_set_zipped_or_not(folder, style):
    expected = load_mini_imagenet()
    flatten(folder, **style)
    flat = load_mini_imagenet()
    shutil.make_archive(folder / "images", "zip", folder, "images")
    shutil.rmtree(folder / "images")
    for dataset in (flat, load_mini_imagenet()):
        for column in ("ids", "labels", "is_test", "inputs", "class_names"):
            assert np.array_equal(getattr(dataset, column), getattr(expected, column))
    assert load_mini_imagenet("standard").class_names.tolist() == ["n3", "n0", "n2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "lacks val.csv"),
        ("filename,label\n", "val.csv lists no image"),
        ("filename,label\nn100.JPG,n1\nother.jpg,n1", "line 3: 'other.jpg' is not among"),
        ("filename,label\nn000.JPG,n1", "line 2: 'n000.JPG' is listed twice"),
        ("n100.JPG,n1\nn101.JPG,n1,n2", "line 2: has more than 2 cells"),
        ("filename,label\nn100.JPG", "line 2: has no label"),
    ],
)
def test_a_damaged_list_is_named(folder, text, message):
    flatten(folder)
    (folder / "val.csv").unlink() if text is None else (folder / "val.csv").write_text(text)
    with pytest.raises(InputError, match=f"data.source: .*{message}"):
        load_mini_imagenet()


def test_lists_outrank_folders_that_are_no_classes(folder, tmp_path):
    expected = load_mini_imagenet().ids.tolist()
    flatten(folder)
    (folder / "classes.txt").unlink()
    (folder / "images").rename(tmp_path / "elsewhere")
    (folder / "images").symlink_to(tmp_path / "elsewhere")
    (folder / "images" / "loop").symlink_to(folder)
    (folder / "docs").mkdir()
    Image.new("RGB", (9, 9)).save(folder / "docs" / "preview.png")
    assert sorted(load_mini_imagenet().ids.tolist()) == sorted(expected)
    (folder / "docs" / "preview.png").rename(folder / "docs" / "n000.JPG")
    with pytest.raises(InputError, match=r"train\.csv, line 2: could mean .* which differ"):
        load_mini_imagenet()


def test_numbers_that_start_again_in_each_list_are_refused(folder):
    flatten(folder, line="{file},0")
    with pytest.raises(InputError, match=r"val\.csv, line 2: 0 is a label in train\.csv too"):
        load_mini_imagenet()


def test_the_standard_split_follows_the_folders_and_can_be_cut_down(folder):
    keys = {"split": "standard", "image_size": 16, "field_examples": 3, "test_examples": 1}
    dataset = load_dataset(Data(source="mini-imagenet", **keys))
    assert (dataset.class_names.tolist(), dataset.field_classes) == (["n3", "n1", "n0", "n2"], 2)
    assert dataset.inputs.shape[1:] == (3, 16, 16)
    assert dataset.names[:4].tolist() == ["n3/00.JPG", "n3/01.JPG", "n3/02.JPG", "n3/10.JPG"]
    assert np.bincount(dataset.labels[~dataset.is_test]).tolist() == [3, 3, 10, 10]
    (folder / "test").rename(folder / "other")
    with pytest.raises(InputError, match=r"data\.split: standard needs a test folder"):
        load_mini_imagenet("standard")


def test_the_real_set_has_fifty_base_and_fifty_field_classes():
    folder = Path(os.environ.get("P2P_RECON_DATA", "/nowhere"), "mini-imagenet")
    if not (folder / "classes.txt").exists():
        pytest.skip("needs mini-imagenet/ under $P2P_RECON_DATA")
    dataset, listed = load_mini_imagenet(), (folder / "classes.txt").read_text().split()
    assert dataset.class_names.tolist() == listed[50:] + listed[:50]
    assert 6 * dataset.is_test.sum() == len(dataset.labels)
