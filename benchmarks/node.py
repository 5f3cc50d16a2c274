"""A node's start, its memory, and the time that a new class takes over three hops on loopback."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import numpy as np

from p2p_recon import Node

STARTS, FLEETS, CLASSES_A_FLEET, WIDTH = 5, 5, 2, 512
ONE_NODE = f"""
import json, resource, sys
import numpy as np
from p2p_recon import Node

with Node(sys.argv[1], key=Node.new_key()) as node:
    vectors = np.random.default_rng(0).normal(size=(1000, {WIDTH}))
    node.learn(vectors[:1], [0])
    print(flush=True)
    node.learn(vectors, np.arange(1000) % 100)
    node.predict(vectors)
peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux counts in KiB.
print(json.dumps([peak_mb, sorted({{"ray", "torch"}} & sys.modules.keys())]))
"""


def start():
    """Time a new process until it has learnt one example."""
    with tempfile.TemporaryDirectory() as folder:
        began, command = time.monotonic(), [sys.executable, "-c", ONE_NODE, folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            return time.monotonic() - began, *json.loads(child.stdout.read())


def crossings():
    """Time new classes along a line of four nodes. Each fleet's beats have other phases."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        key, nodes, rng = Node.new_key(), [], np.random.default_rng()
        for number in range(4):
            peers = [node.address for node in nodes[-1:]]
            nodes.append(stack.enter_context(Node(f"{folder}/{number}", key=key, peers=peers)))
        for label in map(str, range(CLASSES_A_FLEET)):
            time.sleep(0.3 + random.random())
            began = time.monotonic()
            nodes[0].learn(rng.normal(size=(5, WIDTH)), label)
            while label not in nodes[-1].counts():
                time.sleep(0.01)
            yield time.monotonic() - began


def spread(values):
    return f"median {statistics.median(values):.2f}, most {max(values):.2f} of {len(values)}"


if __name__ == "__main__":
    seconds, peaks_mb, imported = zip(*(start() for _ in range(STARTS)), strict=True)
    print(f"Start, s: {spread(seconds)}")
    print(f"Peak memory, MB: {spread(peaks_mb)}")
    print(f"Of Ray and torch, imported: {max(imported) or 'neither'}")
    print(f"Three hops, beats of 1 s: {spread([it for _ in range(FLEETS) for it in crossings()])}")
