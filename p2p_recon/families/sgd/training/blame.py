"""Errors in a user's model, loss, transform, optimiser or scheduler, by the key that gave it."""

from collections.abc import Iterator
from contextlib import contextmanager

from p2p_recon.core.errors import InputError


@contextmanager
def blaming(key: str, doing: str, advice: str = "") -> Iterator[None]:
    """Turn an error in a user's code into one that names its key."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        said = lines[-1 if "TorchScript" in lines[0] else 0][:300]
        cause = f"{doing} raised {type(error).__name__}: {said}"
        raise InputError(f"{cause.rstrip('.')}. {advice}" if advice else cause, key=key) from error
