"""`gossip.every: auto`, and the notes on a beat or a budget that doesn't suit the run."""

import itertools

import pytest
from helpers import small

from p2p_recon import open_run, run

HOUR = 3600
MEETINGS = [
    (one, other, start, start + 600)
    for number, (one, other) in enumerate(itertools.combinations(range(4), 2))
    for start in range(number * 600, 24 * HOUR, HOUR)
]


def over_a_day(blobs, **gossip):
    missions = {"every": "1h", "reshare": 0}
    return small(blobs, topology=MEETINGS, missions=missions, gossip=gossip).replace(
        {"evaluation.points": 20}
    )


def has_note(result, words):
    return any(words in note for note in result.summary["notes"])


@pytest.mark.parametrize(
    "gossip", [{"protocol": "average"}, {"protocol": "flood", "exchange": "both"}], ids=str
)
def test_auto_makes_a_budget_last_that_the_usual_beat_spends_early(blobs, gossip):
    usual, paced = (
        run(over_a_day(blobs, budget="12kB", every=at, **gossip)) for at in ("1s", "auto")
    )
    assert has_note(usual, "the budget went early")
    assert not has_note(paced, "the budget went early")
    assert paced.summary["regret"] < usual.summary["regret"]
    if gossip["protocol"] == "average":
        allowed = 12_000 * (paced.metrics["time"] / paced.observations["time"][-1]) ** 0.5
        assert (paced.metrics["bytes_per_client"] <= allowed).all()
    assert paced.summary["budget"]["most_sent"] <= 12_000


@pytest.mark.usefixtures("without_report")
def test_auto_says_what_it_chose_and_repeats_from_its_folder(blobs, tmp_path):
    chosen = run(over_a_day(blobs, every="auto", budget="20kB"), out=tmp_path)
    assert has_note(chosen, f"gossip.every: auto is {chosen.summary['every']:g}s here")
    fixed = over_a_day(blobs, every=f"{chosen.summary['every']}s", budget="20kB")
    for scenario in (open_run(tmp_path).scenario, fixed):
        assert run(scenario).summary["fingerprint"] == chosen.summary["fingerprint"]


@pytest.mark.parametrize("protocol", ["ledger", "thrifty", "central", "naive"])
@pytest.mark.parametrize("mode", ["staggered", "static"])
def test_auto_is_one_second_in_a_short_run_and_says_nothing(blobs, protocol, mode):
    keys = {"gossip.protocol": protocol, "missions.mode": mode, "runtime.until": "30s"}
    result = run(small(blobs).replace(keys | {"gossip.every": "auto"}))
    assert result.summary["every"] == 1
    assert not has_note(result, "gossip.every")


def test_auto_paces_static_data_over_the_contacts_that_carry_it(blobs):
    keys = {"missions.mode": "static", "missions.every": "10s"}
    result = run(over_a_day(blobs, protocol="average", every="auto").replace(keys))
    # Each client is linked for half of the day, and sends on each beat of that.
    assert result.summary["messages"]["sent"] / 4 == pytest.approx(500, rel=0.1)


def test_a_beat_that_misses_most_contacts_and_a_flood_that_only_pushes_are_noted(blobs):
    assert has_note(
        run(over_a_day(blobs, protocol="average", every="50min")), "80% of the contacts"
    )
    assert not has_note(run(over_a_day(blobs, protocol="average", every="5min")), "the contacts")
    assert not has_note(run(over_a_day(blobs, protocol="ledger", every="50min")), "the contacts")
    assert has_note(run(over_a_day(blobs, protocol="flood")), "gossip.exchange: both")
