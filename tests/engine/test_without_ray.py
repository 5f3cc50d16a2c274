"""What can be checked of a run's shares and imports without starting Ray."""

import importlib.util
import shutil
import sys

import pytest
from helpers import save_scenario

import p2p_recon
from p2p_recon.core.user_code import SentModules, importing_afresh, sources_reached
from p2p_recon.engine.ray.resources import cpu_share, equal_share


def test_automatic_shares_fit_however_the_free_gpus_are_split():
    def room(share, pieces):
        return sum(round(piece * 10_000) // round(share * 10_000) for piece in pieces)

    for actors in range(1, 200):
        assert 0 < cpu_share(actors, cpus=2) * actors <= 1 + 1e-9
        for pieces in ([1], [1, 1, 1], [0, 1, 0.0001], [0.3]):
            share = equal_share(actors, sum(pieces), len(pieces))
            assert room(share, pieces) >= actors > room(share + 0.0001, pieces)
        for pieces in ([1, 0.5], [0.75, 0.75], [0.4, 0.4, 0.4], [0.9, 0.2, 0.1]):
            assert room(equal_share(actors, sum(pieces), len(pieces)), pieces) >= actors


@pytest.mark.usefixtures("without_report")
def test_a_run_folder_keeps_the_modules_that_a_method_imports(tmp_path, blobs):
    used = {
        "mine.py": """import importlib, p2p_recon
class Late(p2p_recon.Metric):
    def measure(self, client):
        from tools import first
        return {"late": first.value() + importlib.import_module("by_name").VALUE}
    def never_called(self):
        import absent, explodes
""",
        "tools/first.py": "def value():\n    from .second import VALUE\n    return VALUE",
        "tools/second.py": "VALUE = 40",
        "by_name.py": "VALUE = 2",
        "explodes.py": "raise SystemExit('this must not be run')",
    }
    (study := tmp_path / "study").joinpath("tools").mkdir(parents=True)
    for name, text in (used | {"unused.py": "", "tools/unused.py": ""}).items():
        (study / name).write_text(text)
    changes = {"missions__count": 1, "evaluation__metrics": ["mine:Late"]}
    p2p_recon.run(save_scenario(study / "a.yaml", blobs, **changes), out=tmp_path / "run")
    shutil.rmtree(study)
    inputs = tmp_path / "run/inputs"
    kept = {str(path.relative_to(inputs)): path.read_text() for path in inputs.rglob("*.py")}
    assert kept == used
    assert set(p2p_recon.run(tmp_path / "run/scenario.yaml").metrics["late"]) == {42}


def test_a_process_without_the_files_imports_what_was_sent(tmp_path):
    study = tmp_path / "study"
    files = {
        "late_tools/first.py": "def value():\n    from .deep import VALUE\n    return VALUE",
        "late_tools/deep/__init__.py": "from .inner import VALUE",
        "late_tools/deep/inner.py": "VALUE = 7",
        "late_tools/unused.py": "",
    }
    for name, text in files.items():
        (study / name).parent.mkdir(parents=True, exist_ok=True)
        (study / name).write_text(text)
    with importing_afresh([study]):
        sent = SentModules(sources_reached(["late_tools.first", "json"], [study]), [study])
    shutil.rmtree(study)
    with sent.importable():
        assert importlib.import_module("late_tools.first").value() == 7
        assert importlib.util.find_spec("late_tools.unused") is None
    assert not [name for name in sys.modules if name.startswith("late_tools")]
