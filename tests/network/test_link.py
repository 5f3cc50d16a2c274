import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p_recon.network import link as spans
from p2p_recon.network.link import CORRUPTED, CUT_OFF, LOST, Link, frame_defect
from p2p_recon.scenario.schema import Network


def open_link(until_us=spans.FOREVER, **network):
    link = Link(Network(**{"header": 0} | network), 0, 0, 1)
    link.open(until_us)
    return link


def arrivals(link, now_us, size):
    fates = link.transmit(now_us, bytes(size))
    return [fate if isinstance(fate, str) else fate[0] for fate in fates]


def test_messages_queue_for_the_bandwidth_and_then_take_the_latency():
    link = open_link(latency="20ms", bandwidth="1Mbit/s")
    assert arrivals(link, 0, 1250) == [30_000]
    assert arrivals(link, 5_000, 1250) == [40_000]
    assert arrivals(link, 100_000, 125) == [121_000]


@pytest.mark.parametrize("jitter", ["0s", "1us"])
def test_a_header_takes_its_bytes_and_its_time(jitter):
    link = open_link(header=28, bandwidth="8kbit/s", jitter=jitter)
    assert arrivals(link, 0, 72) == [pytest.approx(120_000, abs=1)]
    assert (link.messages_sent, link.bytes_sent) == (1, 100)


def test_a_contact_that_ends_cuts_off_its_queue_and_the_next_starts_empty():
    link = open_link(until_us=40_000, latency="20ms", bandwidth="1Mbit/s")
    assert [arrivals(link, 0, 1250) for _ in range(9)] == [[30_000]] + [[CUT_OFF]] * 8
    link.open(90_000)
    assert arrivals(link, 50_000, 1250) == [80_000]


def test_loss_repeats_and_jitter_come_at_their_rates():
    link = open_link(loss=0.3, repeat=0.1, jitter="10ms")
    copies = [copy for _ in range(20_000) for copy in arrivals(link, 0, 0)]
    arrived = [copy for copy in copies if copy != LOST]
    assert len(copies) / 20_000 == pytest.approx(1.1, abs=0.01)
    assert len(arrived) / len(copies) == pytest.approx(0.7, abs=0.01)
    assert np.percentile(arrived, [0, 50, 100]) == pytest.approx([20_000, 25_000, 30_000], abs=200)


def test_bursts_have_their_share_of_the_time_and_their_length():
    link = open_link(loss=0.2, burst="1s")
    is_lost = [arrivals(link, now_us, 0) == [LOST] for now_us in range(0, 4 * 10**9, 20_000)]
    lengths = [len(list(run)) for lost, run in itertools.groupby(is_lost) if lost]
    assert np.mean(is_lost) == pytest.approx(0.2, abs=0.02)
    assert np.mean(lengths) * 0.02 == pytest.approx(1, abs=0.1)


def test_a_share_of_messages_is_held_back():
    link = open_link(reorder=0.25, reorder_delay="2s")
    delays = np.array([arrivals(link, 0, 0)[0] for _ in range(8_000)]) - 20_000
    assert np.mean(delays > 0) == pytest.approx(0.25, abs=0.02)
    assert delays.max() == pytest.approx(2e6, rel=0.01)


def test_the_receiver_refuses_just_the_frames_whose_bytes_changed():
    link, changed = open_link(corrupt=0.3), 0
    for size in range(1, 3_000):
        ((_, frame),) = link.transmit(0, payload := np.random.default_rng(size).bytes(size))
        assert frame_defect(frame, 0) == (None if frame[0] == payload else CORRUPTED)
        changed += frame[0] != payload
    assert changed / 3_000 == pytest.approx(0.3, abs=0.03)


SPANS = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 8)).map(lambda s: (s[0], sum(s))))


@given(SPANS, SPANS)
def test_spans_agree_with_sets_of_instants(kept, gaps):
    def instants(of):
        return {time for start, end in of for time in range(start, end)}

    left = spans.without(spans.union(kept), gaps)
    assert instants(left) == instants(kept) - instants(gaps)
    edges = [edge for span in left for edge in span]
    assert edges == sorted(set(edges))
