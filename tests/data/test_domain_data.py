"""These tests load domains as people really keep them, and check who gets which rows."""

import os
import shutil
import sys
import unicodedata
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import in_domains
from PIL import Image

from p2p_recon import InputError, Scenario, open_run, run, run_sweep
from p2p_recon.core.streams import Stream
from p2p_recon.data.backbones.backbone import FrozenBackbone
from p2p_recon.data.backbones.preparation import pretrained_weights
from p2p_recon.data.sources import load_dataset
from p2p_recon.data.workloads import dirichlet
from p2p_recon.runner.pipeline import planned
from p2p_recon.scenario.data import Backbone

DOMAINNET = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]
TINY = "timm/test_resnet.r160_in1k"


def load(source, **keys):
    scenario = Scenario(data={"source": source, "domains": "all", "image_size": 16} | keys)
    return load_dataset(scenario._raw.with_files_found().data)


def save_folders(folder, domains=("=day", "2019"), classes=("café", "tea pot"), images=5):
    rng = np.random.default_rng(0)
    for domain in domains:
        for label, name in enumerate(classes):
            (place := folder / domain / name).mkdir(parents=True)
            for number in range(images):
                pixels = rng.integers(60, size=(20, 24, 3)) + 190 * np.eye(3)[label]
                Image.fromarray(pixels.astype(np.uint8)).save(place / f"{domain}_{number}.png")
    return folder


def zipped(folder):
    return Path(shutil.make_archive(folder, "zip", folder.parent, folder.name))


def a_zip_a_domain(folder):
    for domain in list(folder.iterdir()):
        zipped(domain)
        shutil.rmtree(domain)
    return folder


def as_office_31(folder):
    for domain in list(folder.iterdir()):
        domain.rename(folder / "images")
        domain.mkdir()
        (folder / "images").rename(domain / "images")
    return folder


def zipped_from_inside(folder):
    for domain in list(folder.iterdir()):
        shutil.make_archive(domain, "zip", domain)
        shutil.rmtree(domain)
    return folder


def zips_of_images(folder):
    return zipped_from_inside(as_office_31(folder))


def zips_of_one_name(folder):
    for images in list(as_office_31(folder).glob("*/images")):
        images.rename(images.with_name("export"))
    return zipped_from_inside(folder)


def half_unzipped(folder):
    zipped(folder).rename(folder / "all.zip")
    zipped(folder / "2019")
    shutil.rmtree(folder / "=day")
    return folder


def from_a_mac(folder):
    for place in list(folder.glob("*/*")):
        (place / ".DS_Store").write_text("")
        (place / "._a.png").write_text("")
        place.rename(place.with_name(unicodedata.normalize("NFD", place.name)))
    shutil.copytree(folder / "2019", folder / "__MACOSX/2019")
    shutil.copy(next(folder.glob("2019/*/2*.png")), folder / "teaser.png")
    return zipped(folder)


ZIPS = [zipped, a_zip_a_domain, zipped_from_inside, zips_of_images, zips_of_one_name, half_unzipped]


@pytest.mark.parametrize("repack", [*ZIPS, as_office_31, from_a_mac])
def test_any_wrapping_gives_the_same_data(tmp_path, repack):
    plain, other = (
        load(save_folders(tmp_path / "plain")),
        load(repack(save_folders(tmp_path / "x"))),
    )
    assert (plain.domain_names, plain.class_names.tolist()) == (
        ("2019", "=day"),
        ["café", "tea pot"],
    )
    assert plain.names[plain.is_test][0] == "2019/café/2019_4.png"
    assert plain.is_test.tolist() == [0, 0, 0, 0, 1] * 4
    for column in ("inputs", "ids", "names", "labels", "domains", "is_test", "class_names"):
        assert np.array_equal(getattr(plain, column), getattr(other, column))


@pytest.mark.parametrize("repack", [Path, zipped_from_inside])
@pytest.mark.parametrize("tested", ["Test", "val"])
def test_folders_for_training_and_testing_give_the_split(tmp_path, repack, tested):
    for image in list(save_folders(tmp_path).glob("*/*/*")):
        split = tested if image.stem[-1] in "01" else "train"
        (place := image.parents[1] / split / image.parent.name).mkdir(parents=True, exist_ok=True)
        image.rename(place / image.name)
    data = load(repack(tmp_path))
    assert (data.domain_names, len(data.class_names), len(data.ids)) == (("2019", "=day"), 2, 20)
    assert data.is_test.tolist() == [name[-5] in "01" for name in data.names]


def test_what_could_be_read_two_ways_is_refused(tmp_path):
    folder = save_folders(tmp_path / "cases")
    (folder / "2019/café").rename(folder / "2019/Café")
    with pytest.raises(InputError, match="2019/Café and =day/café differ only in case"):
        load(folder)
    shutil.copytree(folder / "2019/Café", folder / "2019/café")
    assert len(load(folder).class_names) == 3
    (tmp_path / "zips").mkdir()
    for name in "ab":
        (folder / "2019/café/2019_0.png").write_text(name)
        shutil.make_archive(tmp_path / "zips" / name, "zip", folder)
    with pytest.raises(InputError, match=r"b\.zip: two different images .* 2019/café/2019_0\.png"):
        load(tmp_path / "zips")


def test_every_kind_of_image_comes_out_upright_and_in_colour(tmp_path):
    place, grey = (
        save_folders(tmp_path) / "2019/odd",
        np.tile(np.uint8([0] * 8 + [255] * 8), (16, 1)),
    )
    place.mkdir()
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    image.convert("P").save(place / "palette.GIF")
    image.convert("CMYK").save(place / "print.tif")
    Image.fromarray(grey.astype(np.uint16) * 257).save(place / "deep.png")
    Image.fromarray(np.dstack([0 * grey, 255 - grey])).save(place / "clear.png")
    image.rotate(90).save(place / "turned.JPG", exif=turned, quality=100)
    data = load(tmp_path)
    found = data.inputs[data.labels == 1]
    assert len(found) == 5
    assert np.abs(found.astype(int) - grey).max() <= 2


def test_a_folder_that_is_wrong_is_refused_by_name(tmp_path):
    folder = save_folders(tmp_path / "photos")
    with pytest.raises(InputError, match="holds no DOMAIN/CLASS/IMAGE"):
        load(folder / "2019")
    with pytest.raises(InputError, match=r"or set data\.domains: all"):
        load(folder, domains=None, image_size=None)
    with pytest.raises(InputError, match="test_per_class: 5 leaves nothing"):
        load(folder, test_per_class=5)
    (folder / "2019/café/broken.jpg").write_bytes(b"no image")
    with pytest.raises(InputError, match=r"2019/café/broken\.jpg is not a readable image"):
        load(folder)
    assert len(load(folder, domains=["=day"]).ids) == 10
    (folder / "2019/café/broken.jpg").rename(folder / "2019/loose.jpg")
    with pytest.raises(InputError, match=r"2019/loose\.jpg is not at DOMAIN/CLASS/IMAGE"):
        load(folder)


def test_validation_leaves_out_every_test_example(tmp_path):
    data = load(save_folders(tmp_path), validation="25%")
    assert {name[-5] for name in data.names} == set("0123")
    assert {name[-5] for name in data.names[data.is_test]} == {"3"}


def test_a_users_folder_runs_and_its_names_stay_text(tmp_path):
    data = {
        "source": save_folders(tmp_path / "photos"),
        "domains": [2019, "=day"],
        "image_size": 16,
    }
    keys = Scenario(data=data, learner={"name": "fedcil"}, runtime={"engine": "local"})
    keys = keys.replace(missions={"rounds": 1})
    run(keys, out=tmp_path / "run")
    assert open_run(tmp_path / "run").domains["domain"].tolist() == ["2019", "=day"] * 2
    assert ",'=day," in (tmp_path / "run/domains.csv").read_text(encoding="utf-8")
    first = run_sweep(keys, {"learner.name": ["prototypes"]}).table["cell"]
    next(data["source"].glob("*/*/*")).unlink()
    assert run_sweep(keys, {"learner.name": ["prototypes"]}).table["cell"] != first


@pytest.fixture
def hub(monkeypatch):
    """Use timm's own network, with random weights in place of a download."""
    timm, made = pytest.importorskip("timm"), []
    create = timm.create_model

    def offline(name, pretrained, **options):
        made.extend([network := create(name, **options)] * pretrained)
        return network

    monkeypatch.setattr(timm, "create_model", offline)
    return made


def test_a_timm_backbone_gives_what_timm_does_and_is_fetched_once(hub, tmp_path):
    data, backbone = load(save_folders(tmp_path), image_size=33), Backbone(name=TINY)
    weights, _ = (pretrained_weights(data, backbone, "cpu", None) for _ in range(2))
    (network,) = hub
    mean, std = (
        torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
    )
    expected = network.eval()((torch.tensor(data.inputs) / 255 - mean) / std).detach().numpy()
    found = FrozenBackbone(backbone, weights, "cpu")(data.inputs)
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


def test_a_backbone_that_cant_be_had_is_refused(hub, tmp_path, monkeypatch):
    data = load(save_folders(tmp_path))
    with pytest.raises(InputError, match=r"backbone\.name: timm/nothing can't be loaded"):
        pretrained_weights(data, Backbone(name="timm/nothing"), "cpu", None)
    with pytest.raises(InputError, match=r"data\.image_size: .* 16 pixels"):
        pretrained_weights(data, Backbone(name="timm/deit_tiny_patch16_224"), "cpu", None)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"p2p-recon\[models\]"):
        pretrained_weights(data, Backbone(name=TINY), "cpu", None)


def test_the_domainnet_scenario_runs_on_a_small_folder_in_its_layout(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("P2P_RECON_DATA", str(tmp_path))
    keys = Scenario.load("domainnet").replace(runtime={"engine": "local"}, missions={"rounds": 2})
    with pytest.raises(InputError, match="DomainNet is not on this machine"):
        run(keys)
    folder = save_folders(tmp_path / "domainnet", DOMAINNET, ("axe", "The_Eiffel_Tower"))
    for at in DOMAINNET:
        lines = f"{at}/axe/{at}_0.png 0\r\n{at}/The_Eiffel_Tower/{at}_2.png 1\r\n"
        (folder / f"{at}_test.txt").write_text(lines, encoding="utf-8-sig", newline="")
    result = run(keys.replace(backbone={"name": TINY}, data={"image_size": 32}))
    assert result.summary["domains"]["sequence"] == DOMAINNET
    seen = set(result.observations["example"])
    assert len(seen) == 48
    assert {name[-5] for name in seen if name.startswith("real/axe/")} == set("1234")
    (folder / "real_test.txt").write_text("elsewhere/a.jpg 0")
    with pytest.raises(InputError, match=r"real_test\.txt lists no image"):
        run(keys)


def test_digits_come_through_torchvision_if_no_file_has_them(tmp_path, monkeypatch):
    from torchvision import datasets

    monkeypatch.setenv("P2P_RECON_DATA", str(tmp_path))
    upright = np.triu(np.full((2, 16, 16), 255, np.uint8))
    layouts = {"MNIST": torch.tensor(upright), "EMNIST": torch.tensor(upright).mT, "USPS": upright}
    for name, data in layouts.items():
        found = SimpleNamespace(data=data, targets=[3, 4])
        monkeypatch.setattr(datasets, name, lambda *_, found=found, **__: found)
    found = SimpleNamespace(data=upright[:, None].repeat(3, 1), labels=np.array([3, 4]))
    monkeypatch.setattr(datasets, "SVHN", lambda *_, **__: found)
    data = load("digits")
    assert data.domain_names == ("mnist", "emnist", "usps", "svhn")
    assert (data.inputs == upright[0]).all()
    assert (data.inputs.shape, data.is_test.tolist()) == ((16, 3, 16, 16), [0, 0, 1, 1] * 4)

    def refuse(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(datasets, "USPS", refuse)
    with pytest.raises(InputError, match=r"USPS is not on this .*no network.*usps\.npz"):
        load("digits")
    np.savez(tmp_path / "usps.npz", train_images=upright / 255)
    with pytest.raises(InputError, match=r"usps\.npz: 'train_images' must be uint8"):
        load("digits")


def test_the_real_office_31():
    if not Path(os.environ.get("P2P_RECON_DATA", "/nowhere"), "office31").is_dir():
        pytest.skip("needs office31/ under $P2P_RECON_DATA")
    data = load("office31", domains=["webcam", "dslr"])
    assert (np.bincount(data.domains).tolist(), data.field_classes) == ([795, 498], 31)
    assert len(set(data.cells[data.is_test])) == 62


def plan_of(source, **changes):
    keys = in_domains(source, "prototypes", gossip={"protocol": "central"}, **changes)
    return planned(keys._raw.load())


@pytest.mark.parametrize("order", ["same", "shuffled", [["a", "b", "a"], ["c", "c", "b"]]])
@pytest.mark.parametrize("alpha", [1e-6, 0.1, 1e6])
def test_each_training_row_goes_to_one_client_that_is_on_its_domain(shifted, order, alpha):
    missions = {"order": order, "alpha": alpha, "active": 0.3}
    plan, data = plan_of(shifted, missions=missions, clients={"count": 10})
    rows = np.concatenate([mission.rows for mission in plan.missions])
    assert sorted(rows) == np.flatnonzero(~data.is_test).tolist()
    for _, client, own, task in plan.missions:
        assert set(data.domains[own]) <= {task.domain} == {plan.schedule.orders[client][task.stage]}
    active = Counter((at.task.stage, each) for at in plan.missions for each in at.task.active)
    assert list(active.values()) == [3] * 9
    assert (len(set(map(tuple, plan.schedule.orders))) == 1) == (order == "same")
    shares = np.array([np.bincount(data.cells[at.rows], minlength=12) for at in plan.missions])
    if alpha == 1e-6:
        assert set(shares.ravel()) == {0, 48}
    elif alpha == 1e6 and isinstance(order, str):
        assert set(shares.ravel()) == {0, 4, 5}


@pytest.mark.parametrize("alpha", [0.05, 1, 20])
def test_shares_have_the_dirichlets_moments(alpha):
    rng = Stream(0)
    shares = np.array([dirichlet(alpha, 5, rng) for _ in range(2000)])
    assert shares.mean(axis=0) == pytest.approx(0.2, abs=0.025)
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.05)
