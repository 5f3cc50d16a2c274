"""Getting a user's protocol to actors that have neither its file nor its folder."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import ray.cloudpickle

from p2p_recon.basics.user_code import modules_beside


@contextmanager
def code_by_value(kinds: Iterable[type]) -> Iterator[None]:
    """While this is open, Ray sends the code of these classes, and not only their names."""
    pickler: Any = ray.cloudpickle
    names = {
        name
        for kind in kinds
        for base in kind.__mro__
        for name in modules_beside(base)
        if sys.modules[name].__name__ == name
    }
    names -= pickler.list_registry_pickle_by_value()
    for name in names:
        pickler.register_pickle_by_value(sys.modules[name])
    try:
        yield
    finally:
        for name in names:
            pickler.unregister_pickle_by_value(sys.modules[name])
