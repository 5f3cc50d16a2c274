"""A scenario as a Python user builds, loads and changes it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import networkx as nx

from p2p_recon.network.sources import wiring_of
from p2p_recon.network.wiring import by_name
from p2p_recon.scenario.loading import Draft, dotted, find_scenario, keys_of

PathLike: TypeAlias = str | os.PathLike[str]
Keys: TypeAlias = Mapping[str, Any]
TopologyLike: TypeAlias = (
    "Keys | PathLike | nx.Graph[Any] | Sequence[Sequence[Any]] | Callable[[float], nx.Graph[Any]]"
)


class Scenario:
    """What to run. It takes a scenario file's keys, and never changes.

    `topology` may also be a networkx graph, a file, a generator's name, a list of
    `(a, b, start, end)` contacts, or a function from seconds to a graph.
    `gossip["protocol"]` may be a subclass of `Peer`, and `backbone` an `nn.Module`.

    Raises InputError, which names the key at fault. Files, graphs and the names of clients are
    checked when it is run.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        data: Keys | None = None,
        backbone: "Keys | Callable[..., Any] | None" = None,
        learner: Keys | None = None,
        head: str | None = None,
        clients: Keys | None = None,
        missions: Keys | None = None,
        topology: "TopologyLike | None" = None,
        network: Keys | None = None,
        faults: Sequence[Keys] | None = None,
        gossip: Keys | None = None,
        privacy: Keys | None = None,
        evaluation: Keys | None = None,
        runtime: Keys | None = None,
    ) -> None:
        keys = {
            key: given for key, given in locals().items() if key != "self" and given is not None
        }
        self._take(_changed(Draft(), keys))

    def _take(self, draft: Draft) -> Self:
        self._draft, self._checked = draft, draft.checked()
        return self

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a scenario file, or the bundled scenario of that name."""
        return cls()._take(Draft.read(find_scenario(os.fspath(path))))

    def replace(self, changes: Keys | None = None, /, **sections: Any) -> Self:
        """A copy with some keys changed: `replace({"network.loss": 0.1}, seed=2)`.

        A section, as in `network={"loss": 0.1}`, changes only the keys that it names.
        """
        return type(self)()._take(_changed(self._draft, {**(changes or {}), **sections}))

    def to_dict(self) -> dict[str, Any]:
        """Every key with its default filled in, as `Scenario(**keys)` takes them."""
        keys: dict[str, Any] = copied(keys_of(self._checked))
        return keys

    def graph(self) -> "nx.Graph[Any]":
        """The topology as it is read or generated, with the attributes that links will have."""
        wiring = wiring_of(self._draft)
        if wiring.lacks_slot and wiring.doubt:
            raise wiring.doubt
        return by_name(wiring.numbered_graph())

    def __repr__(self) -> str:
        given = ", ".join(f"{key}={value!r}" for key, value in self._draft.document.items())
        return f"Scenario({given})"


def _changed(draft: Draft, keys: Keys) -> Draft:
    return draft.changed(list(dotted(copied(keys))), "replace()")


def copied(value: Any) -> Any:
    """So that what the caller does to its objects afterwards changes nothing."""
    if isinstance(value, nx.Graph):
        graph = value.copy()
        for *_, values in graph.edges(data=True):
            values.update(copied(values))
        return graph
    if isinstance(value, nx.reportviews.NodeView | nx.reportviews.OutEdgeView):
        return list(value)  # They are mappings too, but not of keys.
    if isinstance(value, Mapping):
        return {key: copied(inner) for key, inner in value.items()}
    return list(map(copied, value)) if isinstance(value, list | Iterator) else value
