"""Network namespaces on a bridge, which is in a namespace of its own. None touches the machine's.

A namespace has no name, and lasts as long as its processes. Those die with the test's process.
"""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

_ORPHANS_DIE = ["setpriv", "--pdeathsig", "KILL"]
_RULES = """
table inet test {
    set cut_off { type ipv4_addr; }
    counter cut {}
    counter arrived {}
    counter lost {}
    chain input {
        type filter hook input priority 0;
        iifname "lo" accept
        ip saddr @cut_off counter name cut drop
        counter name arrived
        numgen random mod 10 0 counter name lost drop
    }
}
"""


def needs_namespaces():
    """Skip the test, or fail it if namespaces are required."""
    programs = "ip", "nft", "unshare", "nsenter", "setpriv"
    missing = [name for name in programs if not shutil.which(name)]
    if not missing and subprocess.run(["unshare", "--net", "true"], timeout=60).returncode:
        missing = ["root"]
    if missing:
        is_required = os.environ.get("P2P_RECON_TEST_NAMESPACES") == "required"
        (pytest.fail if is_required else pytest.skip)(f"needs {', '.join(missing)}")


class Namespace:
    def __init__(self, stack: ExitStack, parent=None):
        command = [*_ORPHANS_DIE, "unshare", "--net", "sh", "-c", "echo; exec cat"]
        command = parent.inside + command if parent else command
        holder = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        stack.callback(holder.kill)
        assert holder.stdout.readline(), "no namespace was made"
        self.pid, path = holder.pid, Path(f"/proc/{holder.pid}/ns/net")
        assert path.readlink() != Path("/proc/self/ns/net").readlink()
        self.inside = ["nsenter", f"--net={path}", *_ORPHANS_DIE]
        """A command that begins with these words runs in the namespace."""

    def run(self, *command, lines=()):
        words, text = [*self.inside, *command], "\n".join([*lines, ""])
        return subprocess.check_output(words, input=text, text=True, timeout=120)

    def ip(self, *lines):
        self.run("ip", "-batch", "-", lines=lines)


class LossyHost(Namespace):
    """It loses one in ten of the packets that arrive."""

    def __init__(self, stack, bridge, number):
        super().__init__(stack, bridge)
        self.host = f"10.0.0.{number + 1}"
        bridge.ip(
            f"link add port{number} type veth peer name eth0 netns {self.pid}",
            f"link set port{number} master bridge0 up",
        )
        self.ip("link set lo up", f"address add {self.host}/24 dev eth0", "link set eth0 up")
        self.run("nft", "-f", "-", lines=[_RULES])

    def cut_off(self, others):
        """Drop everything from these hosts, and from no other."""
        lines = [f"add element inet test cut_off {{ {other.host} }}" for other in others]
        self.run("nft", "-f", "-", lines=["flush set inet test cut_off", *lines])

    def packets(self):
        listed = json.loads(self.run("nft", "--json", "list", "counters"))["nftables"]
        counters = [each["counter"] for each in listed if "counter" in each]
        return {counter["name"]: counter["packets"] for counter in counters}


def lossy_hosts(stack, count):
    bridge = Namespace(stack)
    bridge.ip("link add bridge0 up type bridge")
    return [LossyHost(stack, bridge, number) for number in range(count)]
