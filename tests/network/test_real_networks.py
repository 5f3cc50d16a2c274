"""These tests make whole runs over other people's networks."""

import math
from collections import Counter, defaultdict

import numpy as np
from helpers import assert_holds, save_blobs, sightings, small

from p2p_recon import run


def test_the_ledger_settles_exactly_over_cogentco(tmp_path, real_topologies):
    source = save_blobs(tmp_path / "blobs.npz", rows=60)
    topology = real_topologies / "zoo_Cogentco.gml"
    result = run(small(source, topology=topology, network={"loss": 0.05}, runtime={"actors": 2}))
    everything = {row[2:] for row in sightings(result)}
    assert (result.summary["clients"], result.summary["settled"]) == (197, True)
    assert result.summary["counters"]["patches"]
    for client in range(197):
        assert_holds(result, client, everything, source)


def open_spans(path):
    """Work out from the file itself when each pair has at least one contact open."""
    depth, since, spans = Counter(), {}, defaultdict(list)
    for time, _, *ends, change in map(str.split, path.read_text().splitlines()):
        pair = tuple(sorted(map(int, ends)))
        since.setdefault(pair, int(time))
        depth[pair] += 1 if change == "up" else -1
        if not depth[pair] and (start := since.pop(pair)) < int(time):
            spans[pair].append((start, int(time)))
    return spans


def last_departures(spans, client):
    """Return, for each device, the time before which its news can still reach this client."""
    latest, has_changed = {client: math.inf}, True
    while has_changed:
        has_changed = False
        for pair, contacts in spans.items():
            for source, target in (pair, pair[::-1]):
                limit = latest.get(target, -1)
                best = max(
                    (min(end, limit) for start, end in contacts if start < limit), default=-1
                )
                if best > latest.get(source, -1):
                    latest[source], has_changed = best, True
    return latest


def test_over_cambridge_a_client_has_only_what_a_path_in_time_could_bring(
    tmp_path, real_topologies
):
    source = save_blobs(tmp_path / "blobs.npz", rows=100)
    trace = real_topologies / "one_haggle_cambridge_students.tsv"
    result = run(small(source, topology=trace, missions={"every": "50h", "reshare": 0}))
    spans, reachable = open_spans(trace), []
    for client, name in enumerate(result.names):
        latest = last_departures(spans, name)
        in_time = (
            row for row in sightings(result) if row[0] < latest.get(result.names[row[1]], -1)
        )
        reachable.append({row[2:] for row in in_time})
        # Contacts last whole seconds, which is long enough to bring all of it.
        assert_holds(result, client, reachable[-1], source)
    sizes = np.array(list(map(len, reachable)))
    assert sizes.min() < np.median(sizes) < result.summary["examples"]["distinct"]
    for group in result.summary["reach"]:
        assert {group["examples"]} == set(sizes[group["clients"]])
