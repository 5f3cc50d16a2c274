"""Nodes that run as processes, and the commands that control them."""

import io
import json
import signal
import subprocess
import time
from contextlib import redirect_stdout
from functools import partial

from helpers import command

from p2p_recon.cli import main


def node(*arguments):
    """Run a command in this process, and return what it prints."""
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["node", *map(str, arguments)]) == 0
    return printed.getvalue()


def status(folder):
    return json.loads(node("status", folder, "--json"))


def launch(stack, words, **options):
    # A shell makes its background jobs, such as these tests, ignore Ctrl-C.
    options["preexec_fn"] = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def start(stack, folder, key, *options, inside=()):
    return launch(stack, [*inside, *command("node", "run", folder, "--key-file", key, *options)])


def listening(process):
    """Wait until a node has started, and return its address."""
    line = process.stdout.readline()
    assert " is listening on " in line
    return line.split()[-1]


def wait_until(look, expected=True, limit_s=150):
    end = time.monotonic() + limit_s
    while (found := look()) != expected and time.monotonic() < end:
        time.sleep(0.2)
    assert found == expected
