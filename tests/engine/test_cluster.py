"""Jobs on a cluster, and the main scenario on real Omniglot."""

import io
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from cluster import head_node, second_node, submit
from helpers import (
    CHECKOUT,
    assert_balanced,
    assert_exact,
    command,
    distance_from_plain_means,
    guide_protocol,
    read_csv,
    read_summary,
    row_embedder,
    run_command,
    save_scenario,
)
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

import p2p_recon

pytestmark = pytest.mark.ray

BRIEFLY = "--set=backbone.pretraining.episodes=20"
"""Exactness needs no good backbone, and the scenario's own takes minutes."""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with head_node() as (environment, address):
        # The head's run folders and copies of jobs; the tests' data and cache; named data sets.
        hidden = [Path(environment["HOME"]), tmp_path_factory.getbasetemp()]
        hidden.append(Path(os.environ["P2P_RECON_CACHE"]))
        hidden += Path(os.environ.get("P2P_RECON_DATA", "/nowhere")).glob("omniglot")
        with second_node(address, hidden) as second_home:
            yield environment, second_home


@pytest.fixture
def cluster(nodes):
    return nodes[0]


@pytest.fixture
def second_home(nodes):
    return nodes[1]


def assert_spread_with_no_shared_folder(summary, second_home):
    cut_off = {int(file.name) for file in (second_home / "pids").iterdir()}
    places = {(actor["node"], actor["pid"] in cut_off) for actor in summary["actors"]}
    assert len({node for node, _ in places}) == 2
    assert sorted(is_cut_off for _, is_cut_off in places) == [False, True]
    assert not [*(second_home / "cache").iterdir(), *(second_home / "work").iterdir()]
    assert not (second_home / "p2p-recon-runs").exists()


def test_a_job_on_two_nodes_is_the_local_run(cluster, second_home, tmp_path, blobs):
    # The data is outside the working directory, which Ray copies to every node.
    scenario = save_scenario(tmp_path / "two.yaml", blobs, clients__count=20, runtime={"actors": 2})
    folder = submit(cluster, tmp_path, "run", scenario.name)
    summary = read_summary(folder)
    assert len(summary["actors"]) == 2
    assert_spread_with_no_shared_folder(summary, second_home)
    local = p2p_recon.run(p2p_recon.Scenario.load(scenario).replace(runtime={"engine": "local"}))
    assert summary["fingerprint"] == local.summary["fingerprint"]
    assert_exact(folder, row_embedder(blobs))


def test_both_nodes_listen_on_loopback_only(cluster):
    listening = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            listening |= {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_a_jobs_results_and_inputs_outlive_its_working_directory(cluster, tmp_path, blobs):
    shutil.copy(blobs, tmp_path / "mine.npz")
    save_scenario(tmp_path / "mine.yaml", "mine.npz", runtime={"actors": 2})
    folder = submit(cluster, tmp_path, "run", "mine.yaml", "--out", "first")
    assert str(folder) == f"{cluster['HOME']}/p2p-recon-runs/first"
    assert_exact(folder, row_embedder(blobs))
    assert "runtime_resources" not in (folder / "scenario.yaml").read_text()

    again = command("run", folder / "scenario.yaml", "--out", tmp_path / "again")
    done = subprocess.run(again, env=cluster, capture_output=True, text=True, check=True)
    assert "Using the Ray cluster at" in done.stderr
    assert read_summary(tmp_path / "again")["fingerprint"] == read_summary(folder)["fingerprint"]


def test_a_sweep_as_a_job_resumes_from_a_new_copy_of_its_folder(cluster, tmp_path, blobs):
    shutil.copy(blobs, tmp_path / "mine.npz")
    (tmp_path / "line.edges").write_text("a b\nb c\n")
    (tmp_path / "swap.py").write_text(guide_protocol())
    changes = {"runtime": {}, "clients": {}, "topology": {"file": "line.edges"}}
    save_scenario(tmp_path / "base.yaml", "mine.npz", missions__count=2, **changes)
    sweep = "base: base.yaml\naxes: {gossip.protocol: [ledger, swap:Swap]}\n"
    (tmp_path / "study.yaml").write_text(sweep)
    folder = submit(cluster, tmp_path, "sweep", "study.yaml")
    assert str(folder) == f"{cluster['HOME']}/p2p-recon-runs/study"
    first = {path: path.stat().st_mtime_ns for path in folder.glob("cells/*/summary.json")}
    assert len(first) == 2

    (tmp_path / "study.yaml").write_text(sweep + "seeds: 2\n")  # So Ray makes another copy.
    assert submit(cluster, tmp_path, "sweep", "study.yaml") == folder
    assert {path: path.stat().st_mtime_ns for path in first} == first
    rows = read_csv(folder / "results.csv")
    assert [row["status"] for row in rows] == ["done"] * 4
    scenario = folder / "cells" / rows[-1]["cell"] / "scenario.yaml"
    assert "runtime_resources" not in scenario.read_text()
    assert p2p_recon.run(scenario).summary["fingerprint"] == rows[-1]["fingerprint"]


def test_joining_a_cluster_again_leaks_no_thread(cluster, tmp_path, blobs):
    scenario = save_scenario(tmp_path / "a.yaml", blobs, runtime={"actors": 1}, missions__count=1)
    program = """import sys, psutil, p2p_recon
for _ in range(3):
    p2p_recon.run(sys.argv[1])
    print("threads", psutil.Process().num_threads())"""
    output = subprocess.check_output([sys.executable, "-c", program, scenario], env=cluster)
    first, _, last = (line for line in output.splitlines() if line.startswith(b"threads"))
    assert last == first


def omniglot_embedder(zips, folder):
    """conv4 as the paper states it, in double precision, on the files that the run names."""
    weights = {
        name: each.double() for name, each in load_file(folder / "backbone.safetensors").items()
    }
    with zipfile.ZipFile(zips / "images_evaluation.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}

    def embed(names):
        drawings = [Image.open(io.BytesIO(files[name])).convert("L") for name in names]
        small = np.stack([each.resize((28, 28), Image.Resampling.BOX) for each in drawings])
        x = 1 - torch.tensor(small)[:, None].double() / 255
        for block in (0, 4, 8, 12):
            x = functional.conv2d(
                x, weights[f"{block}.weight"], weights[f"{block}.bias"], padding=1
            )
            norm = [
                weights[f"{block + 1}.{n}"]
                for n in ("running_mean", "running_var", "weight", "bias")
            ]
            x = functional.max_pool2d(functional.batch_norm(x, *norm).relu(), 2)
        return x.flatten(1).numpy()

    known = cache(embed)
    return lambda names: known(tuple(names))


@pytest.fixture(scope="module")
def omniglot_run(omniglot_zips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("omniglot") / "run"
    run_command("run", "scenarios/omniglot.yaml", BRIEFLY, "--out", folder, cwd=CHECKOUT)
    return folder


@pytest.fixture(scope="module")
def embed(omniglot_zips, omniglot_run):
    """Runs share their backbone, so this serves them all."""
    return omniglot_embedder(omniglot_zips, omniglot_run)


def test_eight_actors_reach_the_plain_means_of_omniglot(omniglot_run, embed):
    summary = read_summary(omniglot_run)
    assert len({actor["pid"] for actor in summary["actors"]}) == 8
    assert summary["settled"]
    assert summary["examples"]["observed"] > summary["examples"]["distinct"] == 659 * 15
    assert summary["counters"]["patches"] > 0
    assert summary["messages"]["dropped"] / summary["messages"]["sent"] == pytest.approx(
        0.1, abs=0.02
    )
    assert_balanced(summary)
    assert_exact(omniglot_run, embed)
    accuracy = summary["accuracy"]
    assert accuracy["min"] == pytest.approx(accuracy["pooled"], abs=1e-3)
    assert accuracy["min"] > 1.2 * accuracy["isolated"]  # About 1.3, however long it pretrains.


def test_omniglot_as_a_job_is_the_same_run(cluster, second_home, omniglot_run):
    folder = submit(
        cluster, CHECKOUT, "run", "scenarios/omniglot.yaml", BRIEFLY, "--set=runtime.actors=2"
    )
    assert_spread_with_no_shared_folder(read_summary(folder), second_home)
    assert read_summary(folder)["fingerprint"] == read_summary(omniglot_run)["fingerprint"]
    job, direct = (np.load(each / "prototypes.npz")["means"] for each in (folder, omniglot_run))
    np.testing.assert_allclose(job, direct, atol=1e-5)


@pytest.mark.parametrize("protocol", ["central", "naive"])
def test_on_omniglot_central_is_exact_and_naive_is_not(embed, tmp_path, protocol):
    changes = [BRIEFLY, f"--set=gossip.protocol={protocol}", "--set=runtime.engine=local"]
    run_command("run", "omniglot", *changes, "--out", tmp_path)
    counts_agree, error = distance_from_plain_means(tmp_path, embed)
    assert counts_agree == (protocol == "central")
    assert error <= 1e-5 if protocol == "central" else error > 0.1
