"""The Unix socket in a node's folder, through which its owner's commands reach it.

A request is a line of JSON, and then any array as an .npy file. The answer is JSON.
"""

import io
import json
import socket
import socketserver
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from p2p_recon.core.errors import InputError, RunError
from p2p_recon.core.plugins import plugin_failure

if TYPE_CHECKING:
    from p2p_recon import Node

# A socket's path may have only about 100 bytes, so both sides name it from within the folder.
_SOCKET = Path("control.sock")
_SILENCE_S = 30


def ask(folder: Path, action: str, inputs: Any = None, **arguments: Any) -> Any:
    """Have the running node call one of its methods. `inputs` is an array or a list of paths."""
    array = io.BytesIO()
    if isinstance(inputs, list):
        arguments["inputs"] = [str(path.absolute()) for path in inputs]
    elif inputs is not None:
        import numpy as np

        np.save(array, inputs, allow_pickle=False)
    with socket.socket(socket.AF_UNIX) as link:
        try:
            with chdir(folder):
                link.connect(str(_SOCKET))
        except PermissionError:
            raise RunError(f"{folder}: only the node's owner can control it") from None
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            advice = "start one with `p2p-recon node run`, and wait until it is listening"
            raise RunError(f"{folder}: no node is running in this folder; {advice}") from None
        try:
            link.sendall(f"{json.dumps([action, arguments])}\n".encode() + array.getvalue())
            link.shutdown(socket.SHUT_WR)
            with link.makefile("rb") as file:
                outcome, answer = json.load(file)
        except (ConnectionError, ValueError):
            raise RunError(f"{folder}: the node gave no answer; see its log") from None
    if outcome != "done":
        raise (InputError if outcome == "refused" else RunError)(f"{folder}: {answer}")
    return answer


@contextmanager
def control_server(node: "Node", folder: Path) -> Iterator[socketserver.BaseServer]:
    """The node holds the folder's lock, so any socket there is one that a killed node left."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = _SILENCE_S

        def handle(self) -> None:
            with suppress(ConnectionError, TimeoutError):  # The command was interrupted.
                answer = _answer(node, self.rfile.readline(), self.rfile.read())
                self.wfile.write(json.dumps(answer, default=str).encode())

    path = folder.absolute() / _SOCKET
    path.unlink(missing_ok=True)
    with socketserver.ThreadingUnixStreamServer(str(_SOCKET), Handler, False) as server:
        try:
            with chdir(folder):
                server.server_bind()
            path.chmod(0o600)
            server.socket.listen()
            yield server
        finally:
            path.unlink(missing_ok=True)


def _answer(node: "Node", line: bytes, array: bytes) -> tuple[str, Any]:
    import numpy as np

    from p2p_recon.data.new_inputs import NamedRows

    methods: Any = node.learn, node.predict, node.retract, node.retract_all, node.status
    try:
        action, arguments = json.loads(line)
        method = {each.__name__: each for each in methods}[action]
        if array:
            rows = np.load(io.BytesIO(array), allow_pickle=False)
            arguments["inputs"] = NamedRows(rows, tuple(arguments.pop("columns", ())))
    except (ValueError, TypeError, KeyError, EOFError):
        return "refused", "the request is cut short, or is no request"
    try:
        answer = method(**arguments)
    except InputError as error:
        return "refused", str(error)
    except (RunError, OSError) as error:
        return "failed", str(error)
    except Exception as error:
        if failure := plugin_failure(error):
            return "failed", failure
        raise
    return "done", [each._asdict() for each in answer] if action == "predict" else answer
