"""The clients that a table of observations names, and the graph that they are put on."""

from dataclasses import replace
from pathlib import Path

from p2p_recon.basics.errors import InputError, suggest
from p2p_recon.basics.wording import text_of
from p2p_recon.data.photos.table import logged_clients
from p2p_recon.network.wiring import Wiring, sorted_if_possible
from p2p_recon.scenario.loading import replace_key
from p2p_recon.scenario.schema import Scenario


def roster_of(scenario: Scenario) -> list[str]:
    names = logged_clients(Path(scenario.data.source)) if scenario.data.is_table else ()
    return list(map(str, sorted_if_possible(sorted(names))))


def with_roster_count(scenario: Scenario, roster: list[str]) -> Scenario:
    """A generated graph has a node for each client of the table, unless a count is given."""
    if roster and scenario.topology.generator and "count" not in scenario.clients.model_fields_set:
        return replace_key(scenario, "clients.count", len(roster))
    return scenario


def with_roster_names(wiring: Wiring, scenario: Scenario, roster: list[str]) -> Wiring:
    """A generated graph takes the table's names, unless those are its own numbers already."""
    known, table = set(map(text_of, wiring.names)), scenario.data.source
    if not (strangers := [name for name in roster if name not in known]):
        return wiring
    if not scenario.topology.generator:
        hint = suggest(strangers[0], sorted(known))
        cause = f"has no node {strangers[0]!r}, which is a client in {table}"
        raise InputError(cause + f"; {hint}" * hint.endswith("?"), key="topology")
    if len(roster) != len(wiring.names):
        cause = f"is {len(wiring.names)}, but {table} names {len(roster)} clients"
        raise InputError(f"{cause}; leave the count out", key="clients.count")
    return replace(wiring, names=list(roster))
