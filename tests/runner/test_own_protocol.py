"""The guide's protocol, as a user would save and run it."""

import shutil
import sys

import numpy as np
import pytest
from helpers import (
    assert_exact,
    guide_protocol,
    read_summary,
    row_embedder,
    run,
    run_command,
    small,
)

import p2p_recon
from p2p_recon import InputError, Prototypes, RunError
from p2p_recon.cli import main
from p2p_recon.families.prototypes.isolated import IsolatedPeer

pytestmark = pytest.mark.usefixtures("without_report")

OUTAGE = [{"kind": "crash", "clients": [1], "at": "3s", "until": "6s", "memory": "kept"}]


def test_the_guides_protocol_passes_the_fault_check(tmp_path):
    (tmp_path / "swap.py").write_text(guide_protocol())
    done = run_command("check", "swap:Swap", "--seeds", 100, cwd=tmp_path)
    assert "swap:Swap passed 100 seeds" in done.stdout


@pytest.mark.parametrize("clock", [{}, {"runtime__clock": "wall", "runtime__speed": 30}])
def test_it_is_found_beside_the_scenario_and_is_exact_on_both_clocks(tmp_path, blobs, clock):
    (tmp_path / "swap.py").write_text(guide_protocol())
    summary = run(tmp_path / "run", blobs, gossip__protocol="swap:Swap", faults=OUTAGE, **clock)
    assert (summary["protocol"], summary["settled"]) == ("swap:Swap", True)
    assert_exact(tmp_path / "run", row_embedder(blobs))
    assert str(tmp_path) not in sys.path


def test_its_folder_opens_without_its_code_and_repeats_with_its_copy(tmp_path, blobs):
    (study := tmp_path / "study/lib").mkdir(parents=True)
    (study / "__init__.py").write_text("")
    (study / "swap.py").write_text(guide_protocol())
    (study.parent / "mine.py").write_text("from lib.swap import Swap")
    summary = run(study.parent / "run", blobs, gossip__protocol="mine:Swap")
    first = (study.parent / "run").rename(tmp_path / "first")
    shutil.rmtree(study.parent)
    assert p2p_recon.open_run(first).summary == summary
    p2p_recon.run(first / "scenario.yaml", out=tmp_path / "second")
    run_command("run", tmp_path / "second/scenario.yaml", "--out", tmp_path / "third")
    assert read_summary(tmp_path / "third")["fingerprint"] == summary["fingerprint"]
    assert not {"mine", "lib", "lib.swap"} & sys.modules.keys()


def test_an_edit_takes_effect_and_is_what_the_folder_keeps(tmp_path, blobs):
    for number in (1, 2):
        code = f"{guide_protocol()}\n    def counters(self):\n        return {{'edit': {number}}}\n"
        (tmp_path / "swap.py").write_text(code)
        summary = run(tmp_path / f"run{number}", blobs, gossip__protocol="swap:Swap")
        assert summary["counters"] == {"edit": 8 * number}
        assert (tmp_path / f"run{number}/inputs/swap.py").read_text() == code


def test_the_check_notices_an_order_that_depends_on_the_process(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    beat = 'Beat(type(setup)(0, hash("text"), 0, 0, setup.every_us))'
    (tmp_path / "swap.py").write_text(guide_protocol().replace("Beat(setup)", beat))
    assert main(["check", "swap:Swap", "--seeds", "3"]) == 1
    assert "two processes differ" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("absent:Mine", "", "can't import absent: ModuleNotFoundError"),
        ("mine:Mine", "def broken(", "can't import mine: SyntaxError.*line 1"),
        ("mine:Mine", "", "mine.py has no class Mine"),
        ("mine:Mine", "class Mine: ...", "is not a subclass of p2p_recon.Peer"),
        ("mine:Mine", "import p2p_recon\nclass Mine(p2p_recon.Peer): ...", "lacks .* prototypes"),
        ("__main__:Gone", "", "defined in a script"),
        ("lib/mine:Mine", "", "not a module's name"),
    ],
)
def test_a_class_that_cant_be_used_is_refused(tmp_path, blobs, monkeypatch, name, code, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(InputError, match=f"gossip.protocol: .*{message}"):
        p2p_recon.run(small(blobs, gossip={"protocol": name}))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"on_mission": lambda self, step, _: step.send(99, b"")}, "sent to 99 with no link"),
        ({"on_link_up": lambda self, step, to: step.send(to, "hi")}, "only bytes can travel"),
        ({"prototypes": lambda self: {}}, "Mine.prototypes must give Prototypes"),
        ({"prototypes": lambda self: Prototypes.of_examples([0], [[np.nan] * 8])}, "finite"),
        ({"prototypes": lambda self: Prototypes.of_examples([0], [[1, 2]])}, r"not \(1, 2\)"),
        ({"prototypes": lambda self: Prototypes.of_examples([99], [[1] * 8])}, "from 0 to 7"),
        (
            dict.fromkeys(["on_mission", "on_timer"], lambda self, step, _: step.set_timer(5)),
            "time",
        ),
    ],
)
def test_a_peer_that_breaks_the_interface_is_told_how(blobs, methods, message):
    with pytest.raises(RunError, match=message):
        p2p_recon.run(small(blobs, gossip={"protocol": type("Mine", (IsolatedPeer,), methods)}))
