"""Which engine `auto` comes to. No test here starts Ray."""

import socket
import subprocess
import sys

import networkx as nx
import pytest
import sgd_helpers
from helpers import small

import p2p_recon

pytestmark = pytest.mark.usefixtures("without_report")


class RayWantedError(BaseException):
    pass


@pytest.fixture(autouse=True)
def _two_cores_and_no_ray(monkeypatch):
    def refuse():
        raise RayWantedError

    monkeypatch.setattr("p2p_recon.engine.ray.session.ray_session", refuse)
    monkeypatch.setattr("p2p_recon.runner.engines.usable_cores", lambda: 2)
    monkeypatch.setattr("p2p_recon.runner.engines.has_gpu", lambda: False)


@pytest.fixture
def auto(blobs):
    return small(blobs, runtime={"engine": "auto"}, missions={"count": 1})


def uses_ray(start, *arguments):
    try:
        start(*arguments)
    except RayWantedError:
        return True
    return False


def test_by_default_a_small_run_does_not_import_ray(auto):
    keys = {key: value for key, value in auto.to_dict().items() if key != "runtime"}
    program = f"""import p2p_recon as p, sys
print(p.run(p.Scenario(**{keys})).scenario.to_dict()["runtime"]["engine"], "ray" in sys.modules)"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert said.split() == ["auto", "False"]


@pytest.mark.parametrize("start", [p2p_recon.run, p2p_recon.run_sweep])
@pytest.mark.parametrize("runtime", [{"engine": "ray"}, {"actors": 1}, {"clock": "wall"}])
def test_these_keys_ask_for_ray(auto, start, runtime):
    assert uses_ray(start, auto.replace(runtime=runtime))


def test_an_open_session_is_used(auto, monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    assert uses_ray(p2p_recon.run, auto)
    assert not uses_ray(p2p_recon.run, auto.replace(runtime={"engine": "local"}))


def test_so_is_a_cluster(auto, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as head:
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{head.getsockname()[1]}")
        assert uses_ray(p2p_recon.run, auto)


def test_a_gpu_counts_only_if_it_would_be_used(auto, monkeypatch):
    monkeypatch.setattr("p2p_recon.runner.engines.has_gpu", lambda: True)
    trained = sgd_helpers.scenario("dpsgd", "linear", nx.cycle_graph(5), {"runtime.engine": "auto"})
    assert uses_ray(p2p_recon.run, trained)
    assert uses_ray(p2p_recon.run, auto.replace(clients={"gpu_fraction": 0.1}))
    assert not uses_ray(p2p_recon.run, auto)


def test_a_large_fleet_needs_cores_and_links_that_let_actors_share_it(auto, monkeypatch):
    monkeypatch.setattr("p2p_recon.runner.engines.LARGE_FLEET", 1000)
    fleet = auto.replace(clients={"count": 1000}, runtime={"until": "0s"})
    assert uses_ray(p2p_recon.run, fleet)
    assert not uses_ray(p2p_recon.run, fleet.replace(network={"latency": "0ms"}))


@pytest.mark.parametrize(("cells", "expected"), [(2, False), (16, True)])
def test_a_sweep_needs_many_cells(auto, cells, expected):
    axes = {"clients.count": list(range(6, 6 + cells))}
    assert uses_ray(p2p_recon.run_sweep, auto, axes) == expected


def test_without_ray_installed_only_asking_for_it_by_name_is_refused(auto, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert not uses_ray(p2p_recon.run, auto.replace(runtime={"actors": 2}))
    with pytest.raises(p2p_recon.InputError, match=r"runtime\.engine: is ray, which isn't inst"):
        p2p_recon.run(auto.replace(runtime={"engine": "ray"}))
