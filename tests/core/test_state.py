"""`Saved` attributes come back as they were, through plain data."""

from collections import defaultdict
from dataclasses import dataclass

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p_recon import Beat, Peer, PeerSetup, Saved


@dataclass
class Contact:
    since_us: int
    tags: list[str]
    vector: np.ndarray | None = None


class Keeps(Peer):
    table: Saved[dict[tuple[int, str], list[tuple[float, bytes]]]]
    seen: Saved[set[tuple[int, int]]]
    contacts: Saved[dict[int, Contact]]
    beat: Saved[Beat]
    rng: Saved[np.random.Generator]

    def __init__(self, setup):
        super().__init__(setup)
        self.table, self.seen, self.contacts = defaultdict(list), set(), {}
        self.beat, self.rng = Beat(setup), np.random.default_rng(1)

    def prototypes(self):
        raise NotImplementedError


def copy_of(peer):
    new = type(peer)(peer.setup)
    new.restore(msgpack.unpackb(msgpack.packb(peer.state())))
    return new


SETUP = PeerSetup(0, 0, 2, 2, 1000)
WHOLE = st.integers(-(2**200), 2**200)


@given(
    st.dictionaries(
        st.tuples(WHOLE, st.text()), st.lists(st.tuples(st.floats(allow_nan=False), st.binary()))
    ),
    st.sets(st.tuples(WHOLE, WHOLE)),
)
def test_containers_keep_their_types_values_and_order(table, seen):
    peer = Keeps(SETUP)
    peer.table.update(table)
    peer.seen = seen
    new = copy_of(peer)
    assert (list(new.table.items()), new.seen) == (list(table.items()), seen)
    assert new.table["absent"] == []


def test_records_arrays_beats_and_generators_carry_on():
    peer, vector = Keeps(SETUP), np.arange(6, dtype=np.float16).reshape(2, 3).T
    peer.contacts = {3: Contact(5, ["a"], vector), 1: Contact(0, [])}
    peer.beat.is_set, _ = True, peer.rng.random(3)
    new = copy_of(peer)
    assert (new.contacts[1], new.contacts[3].tags, new.beat.is_set) == (Contact(0, []), ["a"], True)
    np.testing.assert_array_equal(new.contacts[3].vector, vector, strict=True)
    assert new.contacts[3].vector.flags.writeable
    assert new.rng.random() == peer.rng.random()


def test_annotations_may_be_text():
    child = type(
        "Child", (Keeps,), {"__annotations__": {"more": "Saved[list[int]]"}, "__module__": __name__}
    )
    (peer := child(SETUP)).more = [1, 2]
    assert copy_of(peer).more == [1, 2]


@pytest.mark.parametrize("kind", [dict, list[tuple], dict[int, object]])
def test_a_type_that_does_not_say_what_it_holds_is_refused_at_once(kind):
    with pytest.raises(TypeError, match=r"Vague\.kept must say what it holds"):
        type("Vague", (Peer,), {"__annotations__": {"kept": Saved[kind]}})
