import subprocess
import sys

import pytest
import torch
from helpers import read_summary, refusal, run, save_scenario

from p2p_recon.cli import main


def libraries_loaded_by(*arguments):
    program = (
        "import atexit, sys; from p2p_recon.cli import main;"
        "atexit.register(lambda: print(*sys.modules)); sys.exit(main())"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program, *map(str, arguments)], text=True
    )
    return {"numpy", "pydantic", "torch", "ray"} & set(output.splitlines()[-1].split())


def test_help_loads_no_library():
    assert libraries_loaded_by("run", "--help") == set()


def test_a_local_sweep_needs_neither_ray_nor_torch(tmp_path, blobs):
    save_scenario(tmp_path / "a.yaml", blobs, missions__count=1, clients__gpu_fraction=0.25)
    (tmp_path / "sweep.yaml").write_text("base: a.yaml")
    loaded = libraries_loaded_by("sweep", tmp_path / "sweep.yaml", "--out", tmp_path / "a")
    assert loaded == {"numpy", "pydantic"}


def test_the_local_engine_needs_no_ray_and_embeddings_need_no_torch(tmp_path, blobs, monkeypatch):
    monkeypatch.setenv("P2P_RECON_CACHE", str(tmp_path / "cache"))
    scenario = save_scenario(tmp_path / "a.yaml", blobs)
    assert libraries_loaded_by("run", scenario, "--out", tmp_path / "a") == {"numpy", "pydantic"}
    quick = ["runtime.engine=local", "backbone.pretraining.episodes=0", "missions.count=1"]
    on_images = "run", *(f"--set={each}" for each in quick), "--out"
    assert libraries_loaded_by(*on_images, tmp_path / "b") == {"numpy", "pydantic", "torch"}
    assert libraries_loaded_by(*on_images, tmp_path / "cached") == {"numpy", "pydantic"}


def test_results_go_to_standard_output_and_each_run_gets_a_folder(
    tmp_path, blobs, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    save_scenario(tmp_path / "mine.yaml", blobs)
    assert main(["run", "mine.yaml"]) == main(["run", "mine.yaml"]) == 0
    out, err = capsys.readouterr()
    folders = list(tmp_path.glob("runs/mine-*"))
    assert len(folders) == 2
    assert all(
        str(folder) in out and read_summary(folder)["fingerprint"] in out for folder in folders
    )
    assert "Simulating" in err
    assert "Simulating" not in out


def test_an_error_found_after_loading_names_file_line_and_key(tmp_path, blobs, capsys):
    scenario = tmp_path / "mine.yaml"
    scenario.write_text(f"data:\n  source: {blobs}\n  base_classes: 50\n")
    assert main(["run", str(scenario), "--out", str(tmp_path / "run")]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert err.startswith(f"p2p-recon: {scenario}, line 3: data.base_classes: 50 leaves no field")
    assert err.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_finished_run_is_never_overwritten(tmp_path, blobs, capsys):
    first = run(tmp_path / "run", blobs)
    assert (
        main(["run", str(tmp_path / "run.yaml"), "--set=seed=1", "--out", str(tmp_path / "run")])
        == 2
    )
    assert "already holds" in capsys.readouterr().err
    assert read_summary(tmp_path / "run") == first


def test_a_folder_that_cannot_be_made_is_refused_before_the_run(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["run", "--out", str(tmp_path / "file/run")]) == 2
    assert capsys.readouterr().err.startswith("p2p-recon: --out: can't write")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_local_engine_refuses_a_gpu_that_is_not_there(tmp_path, blobs, capsys):
    message = refusal(tmp_path / "run", blobs, capsys, clients__gpu_fraction=0.1)
    assert "clients.gpu_fraction: is 0.1, but this machine has no GPU" in message
