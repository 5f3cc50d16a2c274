import hashlib
import http.server
import io
import threading
import zipfile
from functools import partial

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import Omniglot

from p2p_recon import InputError
from p2p_recon.data.glyphs import load_glyphs
from p2p_recon.data.omniglot import load_omniglot

PARTS = ("images_background", "images_evaluation")


def test_glyphs_are_distinct_rendered_letters_and_the_same_every_time():
    glyphs = load_glyphs()
    assert "rendered" in glyphs.title
    assert (glyphs.field_classes, glyphs.inputs.shape[1:]) == (100, (1, 28, 28))
    assert glyphs.base_classes > 150
    assert "A" in glyphs.class_names
    assert "\N{GREEK CAPITAL LETTER ALPHA}" not in glyphs.class_names
    assert len(set(glyphs.ids)) == len(glyphs.ids)
    assert glyphs.inputs.max(axis=(1, 2, 3)).min() > 100
    assert np.array_equal(load_glyphs().inputs, glyphs.inputs)


def test_real_omniglot_has_the_published_sizes(omniglot_zips):
    omniglot = load_omniglot()
    assert (omniglot.base_classes, omniglot.field_classes) == (964, 659)
    assert set(np.bincount(omniglot.labels)) == {20}
    assert (
        omniglot.names[omniglot.is_test][0] == "images_evaluation/Angelic/character01/0965_16.png"
    )


@pytest.fixture
def small_zips(tmp_path, monkeypatch):
    """Write two characters per part as Omniglot does, with macOS's files, where nothing looks."""
    monkeypatch.setenv("P2P_RECON_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("P2P_RECON_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(Omniglot, "download_url_prefix", "http://127.0.0.1:9")
    folder, rng = tmp_path / "zips", np.random.default_rng(0)
    folder.mkdir()
    for part in PARTS:
        with zipfile.ZipFile(folder / f"{part}.zip", "w") as archive:
            archive.writestr(f"__MACOSX/{part}/{part[7]}/character0/._00.png", b"litter")
            for number in rng.permutation(16):
                picture = io.BytesIO()
                Image.fromarray(rng.random((105, 105)) > 0.1).save(picture, "PNG")
                name = f"{part}/{part[7]}/character{number % 2}/{number:02}.png"
                archive.writestr(name, picture.getvalue())
    return folder


def test_omniglot_is_the_same_from_zips_and_from_folders(small_zips, tmp_path, monkeypatch):
    for part, nesting in zip(PARTS, ("", PARTS[1]), strict=True):
        with zipfile.ZipFile(small_zips / f"{part}.zip") as archive:
            archive.extractall(tmp_path / "data/omniglot" / nesting)
    from_folders = load_omniglot()
    monkeypatch.setenv("P2P_RECON_DATA", str(small_zips))
    from_zips = load_omniglot()
    assert from_zips.class_names.tolist() == [f"{a}/character{n}" for a in "eb" for n in "01"]
    for column in ("inputs", "ids", "names", "labels", "is_test"):
        assert np.array_equal(getattr(from_zips, column), getattr(from_folders, column))


def test_omniglot_is_downloaded_once_through_torchvision(small_zips, monkeypatch, capsys):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=small_zips)
    sums = {
        part: hashlib.md5((small_zips / f"{part}.zip").read_bytes()).hexdigest() for part in PARTS
    }
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(
            Omniglot, "download_url_prefix", f"http://127.0.0.1:{server.server_port}"
        )
        monkeypatch.setattr(Omniglot, "zips_md5", sums)
        try:
            assert len(load_omniglot().ids) == 32
        finally:
            server.shutdown()
    assert len(load_omniglot().ids) == 32
    assert not capsys.readouterr().out


def test_offline_the_error_says_what_to_put_where(small_zips, tmp_path):
    with pytest.raises(
        InputError, match=r"images_background\.zip and images_evaluation\.zip"
    ) as caught:
        load_omniglot()
    assert f"in {tmp_path}/data/omniglot" in str(caught.value)


def test_a_damaged_zip_is_named(small_zips, monkeypatch):
    monkeypatch.setenv("P2P_RECON_DATA", str(small_zips))
    (small_zips / "images_evaluation.zip").write_text("<html>")
    with pytest.raises(InputError, match=r"images_evaluation\.zip can't be read"):
        load_omniglot()
