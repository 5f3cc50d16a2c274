import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from p2p_recon.data.mini_imagenet import load_mini_imagenet
from p2p_recon.errors import InputError

ORDER = ["n3", "n0", "n2", "n1"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Four classes of 12 images, each class in a colour of its own, under train/ and test/."""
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
        (lambda at: shutil.rmtree(at / "test"), "line 1: 'n3' has no folder of images"),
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


def test_the_real_set_has_fifty_base_and_fifty_field_classes():
    folder = Path(os.environ.get("P2P_RECON_DATA", "/nowhere"), "mini-imagenet")
    if not (folder / "classes.txt").exists():
        pytest.skip("needs mini-imagenet/ under $P2P_RECON_DATA")
    dataset, listed = load_mini_imagenet(), (folder / "classes.txt").read_text().split()
    assert dataset.class_names.tolist() == listed[50:] + listed[:50]
    assert 6 * dataset.is_test.sum() == len(dataset.labels)
