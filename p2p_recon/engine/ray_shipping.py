"""Getting a user's protocol to actors that have neither its file nor its folder."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import ray.cloudpickle

from p2p_recon.user_code import own_modules


@contextmanager
def code_by_value(kinds: Iterable[type]) -> Iterator[None]:
    """While this is open, Ray sends the code of these classes, and not only their names."""
    pickler: Any = ray.cloudpickle
    names = {module.__name__ for kind in kinds for module in own_modules(kind)}
    names = (names & sys.modules.keys()) - pickler.list_registry_pickle_by_value()
    for name in names:
        pickler.register_pickle_by_value(sys.modules[name])
    try:
        yield
    finally:
        for name in names:
            pickler.unregister_pickle_by_value(sys.modules[name])
