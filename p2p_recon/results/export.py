"""Writing a client's classifier, a trace or an animation to a file that needs no p2p-recon."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from p2p_recon import __version__
from p2p_recon.core.errors import InputError
from p2p_recon.core.files import replacing
from p2p_recon.core.parts import map_parts
from p2p_recon.results.folder import RUN_FILES
from p2p_recon.results.prediction import ClientClassifier
from p2p_recon.results.record import Record
from p2p_recon.results.report.animation import write_animation
from p2p_recon.results.trace_events import write_trace_events

FORMAT = 1
"""This is the version of an exported file's inputs, outputs and metadata."""
_MAX_ONNX_BYTES = 2_000_000_000
_FLEET_WRITERS = {".json": write_trace_events, ".gif": write_animation}


def is_of_the_fleet(path: Path) -> bool:
    """Say whether the suffix names a file about the whole run, and not one client's classifier."""
    return path.suffix.lower() in _FLEET_WRITERS


def export_fleet(record: Record, path: Path, key: str, client: object, domain: object) -> None:
    for name, given in (("client", client), ("domain", domain)):
        if given is not None:
            raise InputError(f"a {path.suffix} is of the whole fleet; leave it out", key=name)
    with _writing(path, key) as scratch:
        _FLEET_WRITERS[path.suffix.lower()](record, scratch)


def export(classifier: ClientClassifier, path: Path, key: str) -> None:
    """Write the kind of file that the suffix names. `key` is what messages call the path."""
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        suffixes = ", ".join([*_WRITERS, *_FLEET_WRITERS])
        raise InputError(f"{path} must end in one of: {suffixes}", key=key)
    for library in ("onnx", "onnxscript"):
        if suffix == ".onnx" and importlib.util.find_spec(library) is None:
            raise InputError(f"{path} needs {library}: pip install 'p2p-recon[export]'", key=key)
    with _writing(path, key) as scratch:
        _WRITERS[suffix](classifier, scratch)


@contextmanager
def _writing(path: Path, key: str) -> Iterator[Path]:
    if path.is_dir():
        raise InputError(f"{path} is a folder", key=key)
    if path.name in RUN_FILES and path.with_name("summary.json").exists():
        raise InputError(f"{path} is one of a run's own files; pick another name", key=key)
    with replacing(path) as scratch:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.touch()
        except OSError as error:
            cause = "part of its path is a file" if path.parent.is_file() else error.strerror
            raise InputError(f"{path} can't be written: {cause}", key=key) from None
        yield scratch


def _metadata(classifier: ClientClassifier) -> dict[str, str]:
    values = {
        "format": FORMAT,
        "version": __version__,
        "client": str(classifier.client),
        **classifier.output_names,
        "input": {"dtype": classifier.input_type, "shape": classifier.input_shape},
        "features": classifier.record.summary["features"],
        "preprocessing": classifier.new_images.steps if classifier.has_images else [],
    }
    if (encoding := classifier.encoding).categories or encoding.fills:
        values["encoding"] = encoding._asdict()
    return {name: json.dumps(value) for name, value in values.items()}


def _example(classifier: ClientClassifier) -> NDArray[Any]:
    return np.ones((2, *classifier.input_shape), classifier.input_type)


def _program(classifier: ClientClassifier) -> Any:
    import torch

    rows = _example(classifier)
    example = map_parts(lambda part: torch.tensor(part.copy()), rows)
    shapes = map_parts(lambda _: {0: torch.export.Dim.DYNAMIC}, rows)
    return torch.export.export(
        classifier.module, (example,), dynamic_shapes=(shapes,), strict=False
    )


@contextmanager
def _tracing(classifier: ClientClassifier) -> Iterator[None]:
    """Silence the exporters' remarks on their own workings, and name a backbone that stops them."""
    from p2p_recon.data.backbones.preprocessing import first_line

    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:  # Each stage of each exporter has its own kinds.
        if refusal := classifier.export_refusal(first_line(error)):
            raise refusal from error
        raise
    finally:
        logger.setLevel(level)


def _write_pt2(classifier: ClientClassifier, path: Path) -> None:
    import torch

    with _tracing(classifier):
        program = _program(classifier)
    with path.open("wb") as file:  # Given a path, torch would name the archive's root after it.
        torch.export.save(program, file, extra_files=_metadata(classifier))


def _write_onnx(classifier: ClientClassifier, path: Path) -> None:
    import torch

    if sum(each.nbytes for each in classifier.module.parameters()) > _MAX_ONNX_BYTES:
        raise InputError("the classifier is over the 2 GB that one .onnx can hold; use .pt2")
    with _tracing(classifier):
        program: Any = torch.onnx.export(
            _program(classifier),
            input_names=list(_example(classifier).dtype.names or ["input"]),
            output_names=["scores"],
            dynamic_shapes=(map_parts(lambda _: {0: "n"}, _example(classifier)),),
            dynamo=True,
            verbose=False,
        )
    for node in program.model.graph:
        node.metadata_props.clear()  # These are stack traces, with this machine's paths.
    program.model.metadata_props.update(_metadata(classifier))
    path.write_bytes(program.model_proto.SerializeToString())


def _write_weights(classifier: ClientClassifier, path: Path) -> None:
    path.write_bytes(safetensors.numpy.save(classifier.own_weights(), {"format": "pt"}))


_WRITERS = {".onnx": _write_onnx, ".pt2": _write_pt2, ".safetensors": _write_weights}
