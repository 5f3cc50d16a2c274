import struct
import unicodedata
import zipfile
import zlib

import numpy as np
import pytest
from pictures import COLOURS, SIDE, colour_files, encoded, load, on_pictures, picture, write_files
from PIL import Image

from p2p_recon import InputError, run

FILES = colour_files()


def zipped(path, files, **options):
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def assert_same_examples(found, clean):
    for column in ("inputs", "ids", "labels", "is_test", "class_names"):
        np.testing.assert_array_equal(getattr(found, column), getattr(clean, column))


def test_base_classes_are_the_first_and_test_images_the_last(tmp_path):
    dataset = load(write_files(tmp_path, FILES), base_classes=2)
    assert dataset.class_names.tolist() == ["green", "red", "yellow", "blue", "cyan"]
    assert dataset.field_classes == 3
    tested = [f"{name}/{number:02}.png" for name in COLOURS for number in (6, 7)]
    assert dataset.names[dataset.is_test].tolist() == tested
    np.testing.assert_array_equal(dataset.inputs[0].transpose(1, 2, 0), picture(COLOURS["blue"]))


def test_wrapping_litter_and_capitals_change_nothing(tmp_path):
    clean = load(write_files(tmp_path / "clean", FILES))
    messy = {f"My photos/{name.replace('.png', '.PNG')}": at for name, at in FILES.items()}
    litter = ".DS_Store", "__MACOSX/My photos/red/._00.PNG", "My photos/red/Thumbs.db"
    messy |= dict.fromkeys([*litter, "My photos/red/.hidden.png", "My photos/notes.txt"], b"x")
    windows = {name.replace("/", "\\"): content for name, content in messy.items()}
    assert_same_examples(load(write_files(tmp_path / "messy", messy)), clean)
    assert_same_examples(load(zipped(tmp_path / "a.ZIP", messy)), clean)
    assert_same_examples(load(zipped(tmp_path / "b.zip", windows)), clean)


def test_accents_survive_a_mac_and_its_zip(tmp_path):
    apart = unicodedata.normalize("NFD", "rosé")
    files = {name.replace("red", apart): content for name, content in FILES.items()}
    assert "rosé" in load(write_files(tmp_path / "folder", files)).class_names
    # Its zip has UTF-8 names, but doesn't set the flag that says so.
    stand_in = "#" * len(apart.encode())
    path = zipped(tmp_path / "a.zip", {at.replace(apart, stand_in): files[at] for at in files})
    path.write_bytes(path.read_bytes().replace(stand_in.encode(), apart.encode()))
    assert "rosé" in load(path).class_names


def stored_forms():
    """Return a file, and the RGB picture that it stands for."""
    plain = picture(COLOURS["red"])
    grey, palette = plain.convert("L"), plain.quantize(16)
    exif = Image.Exif()
    exif[0x0112] = 6
    holed, on_white = plain.convert("RGBA"), plain.copy()
    holed.paste((0, 0, 0, 0), (0, 0, 8, 8))
    on_white.paste((255, 255, 255), (0, 0, 8, 8))
    wide = Image.new("RGB", (3 * SIDE, SIDE))
    wide.paste(plain, (SIDE, 0))
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    return {
        "grey.png": (encoded(grey), grey),
        "palette.gif": (encoded(palette, "GIF"), palette),
        "transparent.png": (encoded(holed), on_white),
        "16 bits.png": (encoded(deep), grey),
        "16 bits.tif": (encoded(deep, "TIFF"), grey),
        "16 bits.pgm": (encoded(deep, "PPM"), grey),
        "floats.tif": (encoded(Image.fromarray(np.float32(grey) / 255), "TIFF"), grey),
        "turned.jpg": (
            encoded(plain.rotate(90), "JPEG", exif=exif, quality=100, subsampling=0),
            plain,
        ),
        "cmyk.jpg": (encoded(plain.convert("CMYK"), "JPEG", quality=100), plain),
        "wide.bmp": (encoded(wide, "BMP"), plain),
        "large.webp": (encoded(plain.resize((64, 64)), "WEBP", lossless=True), plain),
        "misnamed.jpg": (encoded(plain), plain),
    }


@pytest.mark.parametrize("name", stored_forms())
def test_each_way_to_store_a_picture_gives_that_picture(tmp_path, name):
    content, expected = stored_forms()[name]
    dataset = load(write_files(tmp_path, {f"a/{name}": content, "b/1.png": FILES["red/00.png"]}))
    found = dataset.inputs[0].transpose(1, 2, 0)
    np.testing.assert_allclose(found, np.asarray(expected.convert("RGB"), float), atol=4)


def flat(level, kind):
    return encoded(Image.fromarray(np.full((SIDE, SIDE), level, kind)), "TIFF")


def test_all_deep_images_are_on_one_scale(tmp_path):
    levels = 255, 256, 4095, 65535
    files = {
        f"{'ab'[number % 2]}/{level:05}.png": encoded(Image.new("I;16", (SIDE, SIDE), level))
        for number, level in enumerate(levels)
    }
    assert sorted(load(write_files(tmp_path, files)).inputs[:, 0, 0, 0]) == [0, 1, 15, 255]


@pytest.mark.parametrize("kind", [np.int32, np.float32, np.uint16])
def test_the_white_of_other_ranges_has_to_be_given(tmp_path, kind):
    write_files(tmp_path, {"a/1.tif": flat(1000, kind), "b/1.tif": flat(200, kind)})
    if kind is np.uint16:
        assert "set data.white_level" in str(run(on_pictures(tmp_path, data={"base_classes": 0})))
    else:
        with pytest.raises(InputError, match=r"reach 1000 in 32 bits.*set data\.white_level"):
            load(tmp_path)
    assert load(tmp_path, white_level=1000).inputs[:, 0, 0, 0].tolist() == [255, 51]
    with pytest.raises(InputError, match=r"over data\.white_level"):
        load(tmp_path, white_level=255)


def test_a_split_with_no_labels_is_left_out_with_a_note(tmp_path):
    trained = {f"train/{name.replace('/', '/images/')}": each for name, each in FILES.items()}
    loose = {f"{split}/images/0.png": FILES["red/00.png"] for split in ("val", "test")}
    dataset = load(write_files(tmp_path / "a", trained | loose))
    assert sorted(dataset.class_names) == sorted({name.split("/")[0] for name in FILES})
    assert (len(dataset.labels), dataset.is_test.sum()) == (len(FILES), 2 * 5)
    assert sorted(note.partition(",")[0] for note in dataset.notes) == [
        "left out test",
        "left out val",
    ]

    one_class = load(
        write_files(tmp_path / "b", trained | {"test/red/images/0.png": FILES["red/00.png"]})
    )
    assert one_class.class_names[one_class.labels[one_class.is_test]].tolist() == ["red"]
    other_backbones = {f"test/{name}/0.png": FILES["red/00.png"] for name in ("x", "y")}
    with pytest.raises(InputError, match="all 2 of the classes in test have no image to train on"):
        load(write_files(tmp_path / "c", trained | other_backbones))


def with_size(png, side):
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


UNREADABLE = {
    "empty.png": (b"", "it is empty"),
    "cut.png": (FILES["red/00.png"][:100], "it is damaged"),
    "page.jpg": (b"<html>404</html>", "not in a known format"),
    "phone.HEIC": (b"\0\0\0\x18ftypheic" + bytes(30), "export it as JPEG"),
    "bomb.png": (with_size(FILES["red/00.png"], 50_000), "limit of 178,000,000 pixels"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_image_is_named_and_refused_or_skipped(tmp_path, name):
    content, cause = UNREADABLE[name]
    clean = load(write_files(tmp_path, FILES))
    write_files(tmp_path, {f"red/{name}": content})
    with pytest.raises(InputError, match=f"red/{name} is not a readable image: .*{cause}"):
        load(tmp_path)
    assert_same_examples(found := load(tmp_path, unreadable="skip"), clean)
    assert list(found.skipped) == [f"red/{name}"]


def test_a_zip_that_swells_or_has_a_password_is_refused(tmp_path):
    files = FILES | {"red/zeros.png": bytes(101_000_000)}
    bomb = zipped(tmp_path / "a.zip", files, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(InputError, match="limit of 100 times its size"):
        load(bomb)
    content = zipped(tmp_path / "b.zip", FILES).read_bytes()
    flags = content.index(b"PK\x01\x02") + 8
    (tmp_path / "b.zip").write_bytes(content[:flags] + b"\x01" + content[flags + 1 :])
    with pytest.raises(InputError, match="needs a password"):
        load(tmp_path / "b.zip")


def test_train_and_test_folders_give_the_split_and_a_class_may_have_folders(tmp_path):
    files = {
        f"{'Test' if '00' in name else 'train'}/{name.replace('red/', 'red/in May/')}": content
        for name, content in FILES.items()
    }
    dataset = load(write_files(tmp_path, files | {"cover.png": FILES["red/00.png"]}))
    assert dataset.class_names.tolist() == list(COLOURS)
    assert dataset.is_test.tolist() == ["00" in name for name in dataset.names]
    assert "cover.png" in dataset.notes[0]


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (["a.png", "b.png"], "a folder of images for each class"),
        (["day/cat/1.png", "day/dog/1.png", "night/cat/1.png", "night/dog/1.png"], "either level"),
    ],
)
def test_a_layout_that_tells_no_classes_is_refused(tmp_path, names, said):
    with pytest.raises(InputError, match=said):
        load(write_files(tmp_path, dict.fromkeys(names, FILES["red/00.png"])))


def test_tiny_classes_keep_something_to_learn_from_and_can_be_pretrained_on(tmp_path):
    sizes = dict(zip(COLOURS, (1, 8, 2, 1, 8), strict=True))
    write_files(tmp_path, {at: FILES[at] for at in FILES if int(at[-6:-4]) < sizes[at[:-7]]})
    dataset = load(tmp_path, test_per_class=3)
    assert np.bincount(dataset.labels, dataset.is_test).tolist() == [0, 3, 1, 0, 3]
    conv4 = {"module": None, "name": "conv4", "pretraining": {"episodes": 2}}
    summary = run(on_pictures(tmp_path, backbone=conv4)).summary
    assert summary["exact"]["means"]
    assert summary["examples"]["distinct"] == 1 + 1 + 6


def test_a_copy_is_one_example_and_a_leak_and_a_bad_file_are_reported(tmp_path):
    copies = {"red/00 copy.png": FILES["red/00.png"], "red/99.png": FILES["green/01.png"]}
    write_files(tmp_path, FILES | copies | {"red/bad.png": b""})
    result = run(on_pictures(tmp_path, data={"unreadable": "skip"}))
    assert result.summary["examples"] == {"observed": 20, "distinct": 19}
    assert result.summary["in_train_and_test"] == [["red/99.png", "green/01.png"]]
    assert result.summary["skipped"] == {"red/bad.png": "it is empty"}
    assert all(name in " ".join(result.summary["notes"]) for name in ("red/bad.png", "red/99.png"))
    reds = [np.mean(picture(COLOURS["red"], number), axis=(0, 1)) / 255 for number in range(7)]
    np.testing.assert_allclose(result.prototypes["means"][0, 1], np.mean(reds, axis=0), atol=1e-5)


def test_a_perceptual_id_joins_a_recompressed_copy_to_its_original_alone(tmp_path):
    originals = {f"{at}/{n}.png": picture(COLOURS[at], n, 96) for at in COLOURS for n in range(6)}
    files = {name: encoded(image) for name, image in originals.items()}
    files["red/2 small.jpg"] = encoded(originals["red/2.png"].resize((60, 60)), "JPEG", quality=80)
    assert len(set(load(write_files(tmp_path, files)).ids)) == 31
    dataset = load(tmp_path, ids="perceptual")
    id_of = dict(zip(dataset.names, dataset.ids, strict=True))
    assert len(set(dataset.ids)) == 30
    assert id_of["red/2 small.jpg"] == id_of["red/2.png"]


def test_too_many_or_too_few_base_classes_get_advice(tmp_path):
    write_files(tmp_path, FILES)
    with pytest.raises(InputError, match=r"data\.base_classes: 20 leaves no field class"):
        load(tmp_path, base_classes=20)
    conv4 = {"module": None, "name": "conv4"}
    with pytest.raises(InputError, match="or use a pretrained backbone"):
        run(on_pictures(tmp_path, backbone=conv4, data={"base_classes": 0}))
