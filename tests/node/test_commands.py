import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

import numpy as np
import pytest
from helpers import CHECKOUT, needs_model, read_csv
from node_commands import launch, listening, node, start, status, wait_until
from pictures import encoded, picture, write_files

from p2p_recon import Node
from p2p_recon.cli import main


def failure(capsys, code, *arguments):
    assert main(["node", *map(str, arguments)]) == code
    return capsys.readouterr().err


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    node("key", path := tmp_path_factory.mktemp("key") / "fleet.key")
    return path


@pytest.fixture(scope="module")
def running(tmp_path_factory, key):
    """Its folder's path is too long for a socket."""
    folder = tmp_path_factory.mktemp("running") / ("long" * 40)
    with ExitStack() as stack:
        listening(start(stack, folder, key))
        yield folder


@pytest.fixture
def folder(running, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    node("retract", running, "--all")
    return running


def test_only_the_owner_has_the_key_and_the_socket(key, folder, capsys):
    modes = [path.stat().st_mode & 0o777 for path in (key, folder, folder / "control.sock")]
    assert modes == [0o600, 0o700, 0o600]
    assert "exists" in failure(capsys, 2, "key", key)
    secret = key.read_text().strip()
    assert secret not in failure(capsys, 2, "run", "other", "--key-file", secret)
    Path("open.key").write_text(secret)
    Path("open.key").chmod(0o644)
    assert "chmod 600" in failure(capsys, 2, "run", "other", "--key-file", "open.key")
    assert "no node is running" in failure(capsys, 1, "status", "other")


def test_a_node_learns_answers_and_takes_back(folder, capsys):
    Path("a.csv").write_text("id;x;y;Label\n7;0;1,5;cat\n8;0;2,5;cat\n9;9;9;dog\n")
    Path("b.csv").write_text("x,y,kind,split\n0,1.5,cat,train\n8,9,dog,train\n5,5,ant,test\n")
    Path("c.csv").write_text("y,x\n6,3\n9,9\n")
    np.savez("d.npz", x=[[-9, -9]], y=[3])
    printed = node("learn", folder, "a.csv", "--set", "data.label_column=Label")
    assert printed == "Learnt 3 examples of cat, dog\n"
    node("learn", folder, "b.csv", "--set", "data.label_column=kind")
    node("learn", folder, "d.npz")
    assert status(folder)["counts"] == {"cat": 2, "dog": 2, "3": 1}
    assert node("predict", folder, "c.csv") == "c.csv:0\tcat\nc.csv:1\tdog\n"
    first, _ = json.loads(node("predict", folder, "c.csv", "--json"))
    assert (first["row"], first["nearest"], first["distance"]) == (0, "cat", pytest.approx(5))
    Path("turned.csv").write_text("y,x\n1.5,0\n2.5,0\n9,9\n")
    node("retract", folder, "turned.csv")
    assert status(folder)["counts"] == {"dog": 1, "3": 1}
    assert "dog: 1 example" in node("status", folder)
    Path("other.csv").write_text("x,z,label\n1,2,cat\n")
    assert "lacks ['y'] and also has ['z']" in failure(capsys, 2, "learn", folder, "other.csv")


def test_bad_input_is_named_and_changes_nothing(folder, capsys):
    np.save("two.npy", [[20, 21]])
    np.save("three.npy", [[1, 2, 3]])
    node("learn", folder, "two.npy", "--label", "cat")
    Path("bad.csv").write_text("a,b,label\n1,2,cat\n1,,cat\n")
    image = encoded(picture((1, 2, 3), 0))
    write_files(Path("deep"), {"train/cat/1.png": image, "1.png": image})
    for arguments, said in (
        (["two.npy"], "give --label"),
        (["three.npy", "--label", "cat"], "three.npy"),
        (["bad.csv"], "bad.csv, line 3"),
        (["gone.jpg"], "gone.jpg: no such file"),
        (["deep"], "its classes are unclear"),
        (["deep/1.png"], "give --label"),
        (["deep/1.png", "--label", "cat"], "backbone.name"),
        (["two.npy", "--set", "data.categories=true"], "data.categories"),
    ):
        assert said in failure(capsys, 2, "learn", folder, *arguments)
    assert "--all" in failure(capsys, 2, "retract", folder)
    for request in (b"", b"[1]\n", b'["close", {}]\n', b'["learn", {}]\n\x93NUMPY'):
        with socket.socket(socket.AF_UNIX) as link, chdir(folder):
            link.connect("control.sock")
            link.sendall(request)
            link.shutdown(socket.SHUT_WR)
            assert b"refused" in link.recv(1000)
    assert status(folder)["counts"] == {"cat": 1}


def test_status_loads_no_slow_library(folder):
    program = "import sys; from p2p_recon.cli import main; main(); print(*sys.modules)"
    words = [sys.executable, "-c", program, "node", "status", folder]
    loaded = subprocess.check_output(words, text=True).split()
    assert {"scipy", "networkx", "torch", "ray", "websockets"}.isdisjoint(loaded)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_node_stops_cleanly_and_its_record_replays(tmp_path, key, stop, capsys):
    folder, record, label = tmp_path / "a", tmp_path / "a.record", "mug\u202e\u200d"
    np.save(tmp_path / "x.npy", [[1, 2]])
    with ExitStack() as stack:
        address = listening(process := start(stack, folder, key, "--record", record))
        other = stack.enter_context(Node(tmp_path / "b", key=key.read_text(), peers=[address]))
        other.learn([[1, 2]], [label])
        wait_until(lambda: status(folder)["counts"], {label: 1})
        printed = [node("status", folder), node("predict", folder, tmp_path / "x.npy")]
        process.send_signal(stop)
        assert process.wait(120) == 0
    assert not (folder / "control.sock").exists()
    assert "no node is running" in failure(capsys, 1, "status", folder)
    printed.append(node("replay", record))
    assert "the same as recorded" in printed[-1]
    assert all(r"mug\u202e\u200d" in text and text.isascii() for text in printed)
    node("contacts", record, "--out", tmp_path / "contacts.csv")
    assert len(read_csv(tmp_path / "contacts.csv")) == 1


def test_the_tutorial_does_what_it_says(tmp_path):
    office = Path(os.environ.get("P2P_RECON_DATA", "/nowhere"), "office31/office31_128.zip")
    needs_model("timm/resnet18.a1_in1k")
    if not office.exists():
        pytest.skip("needs Office-31 under $P2P_RECON_DATA")
    (tmp_path / "office31.zip").symlink_to(office)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    page = (CHECKOUT / "docs/node-tutorial.md").read_text().replace(":7400", f":{port}")
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    assert len(lines) <= 10
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    where = {"cwd": tmp_path, "env": os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"}}
    starting, printed = [], []
    with ExitStack() as stack:
        # As a reader does, this waits for the nodes to listen, and a moment for their gossip.
        for line in lines:
            if line.endswith("&"):
                starting.append(launch(stack, shlex.split(line[:-1]), **where))
                continue
            while starting:
                listening(starting.pop())
            printed.append(subprocess.check_output(["sh", "-c", line], text=True, **where))
            if " learn alice " in line:
                wait_until(lambda: "mug" in status(tmp_path / "bob")["counts"])
    before, after = (text for text in printed if ".jpg\t" in text)
    assert "\tmug" not in before
    assert after.endswith("\tmug\n")
    assert re.findall(r"```text\n(.*?)```", page, re.DOTALL) == [before, after]
