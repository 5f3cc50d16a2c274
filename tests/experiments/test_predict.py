import json

import numpy as np
import pytest
from helpers import small
from pictures import COLOURS, colour_files, encoded, load, on_pictures, picture, write_files
from PIL import Image

from p2p_recon import InputError, Scenario, open_run, run
from p2p_recon.cli import main
from p2p_recon.data.glyphs import load_glyphs

pytestmark = pytest.mark.usefixtures("without_report")

RANDOM_CONV4 = {"module": None, "name": "conv4", "pretraining": {"episodes": 0}}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("colours"), colour_files(32))


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    """Classes that overlap, unevenly, so that each head makes mistakes of its own."""
    rng = np.random.default_rng(0)
    files = {
        f"{domain}/{label}/{number:02}.png": encoded(
            picture(np.clip(rng.normal(centre, (30, 8, 3 + 3 * label)), 0, 255).astype(int), number)
        )
        for domain in "ab"
        for label, centre in enumerate(rng.normal(128, 12, (6, 3)))
        for number in range(30)
    }
    return write_files(tmp_path_factory.mktemp("alike"), files)


@pytest.mark.parametrize(
    "changes",
    [{"head": at} for at in ("nearest-mean", "cosine", "shared-covariance", "scatter")]
    + [
        {"head": "class-variance"},
        {"gossip.projection": 2},
        {"evaluation.base": False},
        {"head": "cosine", "gossip.protocol": "isolated"},
    ],
    ids=lambda changes: " ".join(map(str, changes.values())),
)
def test_on_the_test_images_it_has_the_runs_own_accuracy(alike, changes):
    result = run(on_pictures(alike / "a", data={"test_per_class": 15}).replace(changes))
    paths = [path for path in sorted(alike.glob("a/[2-5]/*")) if int(path.stem) >= 15]
    hits = [
        found.label == path.parent.name
        for client in range(6)
        for path, found in zip(paths, result.predict(paths, client=client, unknown=0), strict=True)
    ]
    assert 0.1 < np.mean(hits) < 0.95
    assert np.mean(hits) == pytest.approx(result.summary["accuracy"]["field"])


@pytest.mark.parametrize("head", ["own-covariance", "nearest-mean"])
def test_so_it_has_with_a_prototype_a_domain(alike, head):
    data = {"domains": "all", "test_per_class": 15}
    result = run(
        on_pictures(alike, data=data, head=head, learner={"name": "domain-prototypes", "lambda": 1})
    )
    paths = [path for path in sorted(alike.glob("*/*/*")) if int(path.stem) >= 15]
    hits = [
        found.label == path.parent.name
        for client in range(6)
        for path, found in zip(paths, result.predict(paths, client=client, unknown=0), strict=True)
    ]
    assert np.mean(hits) == pytest.approx(result.summary["accuracy"]["mean"])


def test_the_threshold_rejects_its_share_of_base_images_and_a_strange_colour(colours, tmp_path):
    result = run(on_pictures(colours, data={"test_per_class": 20}))
    dataset = load(colours, base_classes=2, test_per_class=20)
    base = [colours / name for name in dataset.names[dataset.is_test & (dataset.labels >= 3)]]
    answers = result.predict(base, unknown="25%")
    assert sum(found.label is None for found in answers) in (9, 10)  # The tenth is the threshold.
    picture((220, 30, 220)).save(tmp_path / "purple.png")
    (strange,) = result.predict(tmp_path / "purple.png")
    assert (strange.label, strange.nearest in COLOURS) == (None, True)
    with pytest.warns(
        UserWarning, match="needs 99 test images of base classes, and the run had 40"
    ):
        assert result.predict(tmp_path / "purple.png", unknown=0.01)[0].label in COLOURS


def test_the_command_needs_only_the_run_folder(tmp_path, capsys):
    source, out = write_files(tmp_path / "data", colour_files(24)), str(tmp_path / "out")
    run(on_pictures(source, backbone=RANDOM_CONV4, data={"test_per_class": 12}), out=out)
    source.rename(tmp_path / "moved")
    picture(COLOURS["red"], 99, side=50).save(red := tmp_path / "new.jpg")
    Image.new("RGB", (9, 9), "white").save(white := tmp_path / "white.png")
    assert main(["predict", out, str(red), "--unknown", "0"]) == 0
    assert capsys.readouterr().out == f"{red}\tred\n"
    assert main(["predict", out, str(white), str(tmp_path / "moved/green"), "--json"]) == 0
    first, *greens = json.loads(capsys.readouterr().out)
    assert first["label"] is None
    assert first["distance"] > first["threshold"]
    assert [each["nearest"] for each in greens] == ["green"] * 24

    assert main(["predict", out, "nothing.png", str(red), "--unknown", "0"]) == 2
    assert capsys.readouterr().out == f"{red}\tred\n"
    for arguments, said in [
        ([out, "nothing.png"], "nothing.png is not a readable image: No such file"),
        ([out, str(red), "--client", "6"], "--client: no client is called '6'"),
        ([out, str(red), "--unknown", "5"], "--unknown: must be from 0 to 1"),
        ([str(tmp_path), str(red)], "not a finished run"),
    ]:
        assert main(["predict", *arguments]) == 2
        assert said in capsys.readouterr().err

    (tmp_path / "out/classifiers.safetensors").unlink()
    with pytest.warns(UserWarning, match="so the nearest mean answers"):
        assert open_run(out).predict(red)[0].label == "red"


def test_the_usual_client_is_a_sound_one(colours):
    result = run(on_pictures(colours, faults=[{"kind": "other_backbone", "clients": [0]}]))
    assert result.predict(colours / "red/00.png", unknown=0)[0].distance < 0.2
    with pytest.warns(UserWarning, match="that client was faulty"):
        assert result.predict(colours / "red/00.png", client=0, unknown=0)[0].distance > 0.5


def test_a_glyph_is_read_alike_in_ink_and_in_chalk(tmp_path):
    data = {"field_classes": 3, "test_examples": 1}
    result = run(Scenario(data=data, backbone=RANDOM_CONV4, runtime={"engine": "local"}))
    chalk = load_glyphs().inputs[0, 0]
    for name, pixels in (("chalk.png", chalk), ("ink.png", 255 - chalk)):
        Image.fromarray(pixels).save(tmp_path / name)
    one, other = result.predict([tmp_path / "chalk.png", tmp_path / "ink.png"])
    assert one.distance == pytest.approx(other.distance)


def test_a_run_on_embeddings_has_no_backbone_to_predict_with(blobs):
    with pytest.raises(InputError, match=r"blobs\.npz holds embeddings"):
        run(small(blobs)).predict("a.png")
