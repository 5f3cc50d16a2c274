"""A cluster from `ray start --head` that stays on loopback and disturbs no other."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from p2p_recon.engine.ray_privacy import private_environment

BIN = Path(sys.executable).parent


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def head_node():
    """Yield the environment of a shell that uses the cluster."""
    names = ("port", "dashboard-port", "ray-client-server-port", "dashboard-agent-listen-port")
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = os.environ | private_environment(Path(home))
        environment |= {"RAY_TMPDIR": home, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        environment |= {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{ports['dashboard-port']}"}
        environment |= {"PYTHONUNBUFFERED": "1", "no_proxy": "127.0.0.1"}
        del environment["RAY_ADDRESS"]
        start = [
            BIN / "ray",
            "start",
            "--head",
            "--block",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        start += [f"--{name}={port}" for name, port in ports.items()]
        with subprocess.Popen(start, env=environment, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("Ray runtime started" in line for line in head.stdout)
                yield environment
            finally:
                children = psutil.Process(head.pid).children(recursive=True)
                head.terminate()
                for child in psutil.wait_procs(children, timeout=20)[1]:
                    child.kill()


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
