"""The guide's protocol, as a user would save and run it."""

import sys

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
from p2p_recon import InputError, RunError
from p2p_recon.gossip.isolated import IsolatedPeer

OUTAGE = [{"kind": "crash", "clients": [1], "at": "3s", "until": "6s", "memory": "kept"}]


@pytest.fixture(autouse=True)
def _forget_the_users_modules():
    yield
    for name in ("swap", "mine"):
        sys.modules.pop(name, None)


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
    (tmp_path / "swap.py").write_text(guide_protocol())
    summary = run(tmp_path / "run", blobs, gossip__protocol="swap:Swap")
    (tmp_path / "swap.py").unlink()
    del sys.modules["swap"]
    assert p2p_recon.open_run(tmp_path / "run").summary == summary
    assert "swap" not in sys.modules
    run_command("run", tmp_path / "run/scenario.yaml", "--out", tmp_path / "again")
    assert read_summary(tmp_path / "again")["fingerprint"] == summary["fingerprint"]


def test_two_studies_may_each_have_a_module_of_one_name(tmp_path, blobs):
    for number in (1, 2):
        (folder := tmp_path / f"study{number}").mkdir()
        counters = f"\n    def counters(self):\n        return {{'study': {number}}}\n"
        (folder / "swap.py").write_text(guide_protocol() + counters)
        summary = run(folder / "run", blobs, gossip__protocol="swap:Swap")
        assert summary["counters"] == {"study": 8 * number}


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("absent:Mine", "", "can't import absent: ModuleNotFoundError"),
        ("mine:Mine", "def broken(", "can't import mine: SyntaxError.*line 1"),
        ("mine:Mine", "", "mine.py has no class Mine"),
        ("mine:Mine", "class Mine: ...", "is not a subclass of p2p_recon.Peer"),
        ("mine:Mine", "import p2p_recon\nclass Mine(p2p_recon.Peer): ...", "lacks .* prototypes"),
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
    ],
)
def test_a_peer_that_breaks_the_interface_is_told_how(blobs, methods, message):
    with pytest.raises(RunError, match=message):
        p2p_recon.run(small(blobs, gossip={"protocol": type("Mine", (IsolatedPeer,), methods)}))
