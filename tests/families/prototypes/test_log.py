"""The log's sparse sums against plain loops, and that sharing a catalogue shares no knowledge."""

from collections import Counter

import numpy as np
import pytest
from helpers import codec_of

from p2p_recon import Scenario, run
from p2p_recon.core import messages as wire
from p2p_recon.data.workloads import MAX_OBSERVATIONS
from p2p_recon.families.prototypes.entries import contribution_key, pack_body, pack_keys, patch_key
from p2p_recon.families.prototypes.entry_store import EntryStore, Log
from p2p_recon.families.prototypes.table import Batch
from p2p_recon.scenario.schema import MAX_CLIENTS

CODEC = codec_of("float32", 3)


def row(label, ids, vector):
    return Batch(label, wire.pack_ids(ids), CODEC.encode(np.array(vector, np.float32)))


def log_of(store, entries):
    log = Log(store)
    log.extend(pack_keys(entries), b"".join(map(pack_body, entries.values())))
    return log


def random_entries(rng):
    entries = {}
    for client in range(12):
        entries[contribution_key(client, 0, 0)] = [
            row(label, rng.choice(15, rng.integers(1, 5), replace=False), rng.normal(size=3))
            for label in rng.choice(5, 2, replace=False).tolist()
        ]
    for label, example in rng.integers(0, [6, 15], (30, 2)).tolist():
        entries[patch_key(label, example)] = [row(label, [example], rng.normal(size=3))]
    return entries


def plain_table(entries):
    rows = [(key, each, wire.unpack_ids(each.ids)) for key in entries for each in entries[key]]
    claims = Counter((each.label, one) for key, each, ids in rows if key >= 0 for one in ids)
    totals, weights = Counter(), Counter()
    for key, each, ids in rows:
        weight = len(ids) if key >= 0 else min(0, 1 - claims[each.label, ids[0]])
        totals[each.label] += weight * CODEC.decode(each.mean)[0].astype(float)
        weights[each.label] += weight
    counts = Counter(label for label, _ in claims)
    return {label: (totals[label] / weights[label], counts[label]) for label in sorted(counts)}


@pytest.mark.parametrize("seed", range(40))
def test_a_log_adds_up_to_its_own_entries_whatever_others_hold_and_in_any_order(seed):
    rng, shared = np.random.default_rng(seed), EntryStore(CODEC)
    everything = random_entries(rng)
    log_of(shared, everything).prototypes()
    some = {key: everything[key] for key in rng.permutation(list(everything))[:seed].tolist()}
    log, alone = log_of(shared, some), log_of(EntryStore(CODEC), dict(sorted(some.items())))
    table, expected = log.prototypes(), plain_table(some)
    assert log.keys(log.between(0, log.size)) == pack_keys(some)
    assert log.held().sum() == len(some)
    assert table.classes.tolist() == list(expected)
    assert log.classes() == set(expected)
    for label, (mean, count) in table.rows().items():
        assert count == log.count(label) == expected[label][1]
        np.testing.assert_allclose(mean, expected[label][0], atol=1e-12)
    assert np.array_equal(table.means, alone.prototypes().means)


def test_a_peer_keeps_the_very_patch_that_it_was_sent():
    claims = {contribution_key(client, 0, 0): [row(0, [7], [4, 4, 4])] for client in (0, 1)}
    shared = EntryStore(CODEC)
    one, other = (
        log_of(shared, claims | {patch_key(0, 7): [row(0, [7], [value] * 3)]}) for value in (4, 5)
    )
    assert one.prototypes().means.tolist() == [[4, 4, 4]]
    assert other.prototypes().means.tolist() == [[3, 3, 3]]
    assert one.size == other.size == 3


def test_keys_stay_apart_at_the_limits_of_clients_and_observations():
    assert contribution_key(MAX_CLIENTS, 0, 0) < contribution_key(0, 0, 1)
    assert contribution_key(MAX_CLIENTS, 0, MAX_OBSERVATIONS) < contribution_key(0, 1, 0)


@pytest.mark.parametrize("gossip", [{}, {"protocol": "flood", "growth": 0.2}])
def test_rows_that_come_one_by_one_are_each_looked_up_a_few_times(monkeypatch, gossip):
    rng, claims, asked = np.random.default_rng(0), Log.claims, []
    monkeypatch.setattr(Log, "claims", lambda *given: asked.append(1) or claims(*given))
    rows = np.arange(600)
    source = {"x": rng.normal(size=(600, 4)), "y": rows % 2, "client": rows % 3, "time": rows}
    keys = {"runtime": {"engine": "local"}, "evaluation": {"points": 2}}
    result = run(Scenario(data={"source": source, "base_classes": 0}, gossip=gossip, **keys))
    assert len(set(result.observations["time"])) > 400
    assert len(asked) < 5 * len(rows)
