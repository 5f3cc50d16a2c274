"""A cluster of two nodes that stays on loopback and disturbs no other."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from p2p_recon.engine.ray.internals import private_environment

BIN = Path(sys.executable).parent

# `ray start --address` wants the loopback setting off, so this joins as `ray.cluster_utils` does.
_JOINING = """import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

address, folder, agent_port = sys.argv[1:]
settings = RayParams(
    gcs_address=address, node_ip_address="127.0.0.1", temp_dir=folder, num_cpus=1,
    min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=int(agent_port),
)
node = Node(settings, head=False)
print("Ray runtime started")
signal.pause()
"""

_HIDING = """import os, sys

def hide(event, arguments):
    if event == "open" and not isinstance(arguments[0], int):
        if os.path.abspath(os.fsdecode(arguments[0])).startswith({prefixes!r}):
            raise FileNotFoundError(f"{{arguments[0]}} is on the head node")

sys.addaudithook(hide)
open(os.path.join({pids!r}, str(os.getpid())), "w").close()
"""


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def _home():
    """Yield the environment of a machine with a HOME and a Ray folder of its own."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = os.environ | private_environment(Path(home))
        environment |= {"RAY_TMPDIR": home, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        environment |= {"PYTHONUNBUFFERED": "1", "no_proxy": "127.0.0.1"}
        del environment["RAY_ADDRESS"]
        yield environment


@contextmanager
def _node(start, environment, cwd=None):
    with subprocess.Popen(
        start, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True
    ) as node:
        try:
            assert any("Ray runtime started" in line for line in node.stdout)
            yield
        finally:
            children = psutil.Process(node.pid).children(recursive=True)
            node.terminate()
            for child in psutil.wait_procs(children, timeout=20)[1]:
                child.kill()


@contextmanager
def head_node(cpus=1):
    """Yield the environment of a shell that uses the cluster, and the cluster's address."""
    names = ("port", "dashboard-port", "ray-client-server-port", "dashboard-agent-listen-port")
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    start = [BIN / "ray", "start", "--head", "--block", f"--num-cpus={cpus}"]
    start += ["--min-worker-port=0", "--max-worker-port=0"]
    start += [f"--{name}={port}" for name, port in ports.items()]
    with _home() as environment:
        environment["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{ports['dashboard-port']}"
        with _node(start, environment):
            yield environment, f"127.0.0.1:{ports['port']}"


@contextmanager
def second_node(address, hidden):
    """A node whose Python processes can't open files in the hidden folders. Yield its HOME.

    That holds its `cache`, the `work` folder that it starts in, and in `pids` a file for each
    process that the folders are hidden from.
    """
    with _home() as environment:
        home = Path(environment["HOME"])
        for name in ("cache", "work", "pids", "site"):
            (home / name).mkdir()
        prefixes = tuple(f"{form}{os.sep}" for each in hidden for form in (each, each.resolve()))
        hiding = _HIDING.format(prefixes=prefixes, pids=str(home / "pids"))
        (home / "site/sitecustomize.py").write_text(hiding)
        path = filter(None, (str(home / "site"), environment.get("PYTHONPATH")))
        environment |= {"PYTHONPATH": os.pathsep.join(path), "P2P_RECON_CACHE": str(home / "cache")}
        environment.pop("P2P_RECON_DATA", None)
        start = [sys.executable, "-c", _JOINING, address, home / "ray", str(_free_ports(1)[0])]
        with _node(start, environment, cwd=home / "work"):
            yield home


def submit(environment, working_dir, *arguments):
    """Run a job to its end, and return the run folder that its log names."""
    job = [
        "ray",
        "job",
        "submit",
        "--working-dir",
        ".",
        "--",
        "python",
        "-m",
        "p2p_recon",
        *arguments,
    ]
    done = subprocess.run(job, cwd=working_dir, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return Path(re.search(r"^Results +(.+)$", done.stdout, re.MULTILINE)[1])
