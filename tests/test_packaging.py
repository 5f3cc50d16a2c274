"""Install into a new environment that borrows this one's libraries, so that nothing is fetched."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from bounds import lower_bounds
from helpers import CHECKOUT, read_summary
from packaging.utils import canonicalize_name
from packaging.version import Version

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def test_every_dependency_has_a_lower_bound_that_its_pinned_version_meets():
    lines = (CHECKOUT / "constraints.txt").read_text().splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    pinned = {canonicalize_name(name): Version(version) for name, version in pairs}
    for name, lowest in lower_bounds().items():
        assert lowest, name
        assert pinned[canonicalize_name(name)] >= Version(lowest), name


def built_wheel(tmp_path):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, CHECKOUT], check=True)
    return next(tmp_path.glob("*.whl"))


def git_url(tmp_path):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("needs a git checkout")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    repository = tmp_path / "repository"
    for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).splitlines():
        if (CHECKOUT / name).exists():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, repository / name)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "-c",
        "commit.gpgsign=false",
    ]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *step], cwd=repository, check=True)
    return f"git+{repository.as_uri()}"


@pytest.mark.ray
@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_copy_runs_its_bundled_files_outside_the_checkout(tmp_path, source):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = [venv / "bin/python", *PIP[1:], "install", *OFFLINE, "--ignore-installed"]
    subprocess.run([*install, source(tmp_path)], check=True, cwd=tmp_path)

    where = [venv / "bin/python", "-c", "import p2p_recon; print(p2p_recon.__file__)"]
    assert packages in Path(subprocess.check_output(where, cwd=tmp_path, text=True)).parents
    quick = [
        "--set=backbone.pretraining.episodes=0",
        "--set=missions.count=2",
        "--set=runtime.actors=1",
    ]
    subprocess.run(
        [venv / "bin/p2p-recon", "run", "two-teams", *quick, "--out", "run"],
        check=True,
        cwd=tmp_path,
    )
    summary = read_summary(tmp_path / "run")
    assert (summary["clients"], summary["settled"], summary["exact"]["means"]) == (6, True, True)
    misspelt = [venv / "bin/p2p-recon", "sweep", "quik"]
    said = subprocess.run(misspelt, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "For a bundled sweep, did you mean 'quick'?" in said
