"""Contact traces."""

import pytest
from test_readers_samples import read

from p2p_recon.basics.errors import InputError


def contacts(reading):
    found = {}
    for *ends, spans in reading.graph.edges(data="contacts"):
        found.setdefault(tuple(sorted(ends)), []).extend(spans)
    return found


@pytest.mark.parametrize(
    "text",
    [
        "20 1 2\n40 1 2\n80 2 3",
        "0 1 2\n20 1 2\n60 2 3",
        "1240913019\t1\t2\n1240913039\t1\t2\n1240913079\t2\t3",
        "20 1 2 5B 5B\n40 1 2 5B 5B\n80 2 3 5B Teachers",
        "t,i,j\n20,1,2\n40,1,2\n80,2,3",
        ",contact_time,day,id1,id2\n0,20,1,1,2\n1,40,1,1,2\n2,80,1,2,3",
        "1 2 0 20\n1 2 20 40\n2 3 60 80",
        "1 2 0 20 1 0\n1 2 20 40 2 0\n2 3 60 80 1 0",
        "source,target,start,end\n1,2,0,20\n1,2,20,40\n2,3,60,80",
        "start,end,who,whom\n0,20,1,2\n20,40,1,2\n1min,80s,2,3",
        "# u v start_ms duration_s\n1 2 0 20\n1 2 20000 20\n2 3 60000 20",
        "a,b,start,end\n1,2,1700000000000,1700000020000\n1,2,1700000020000,1700000040000\n"
        "2,3,1700000060000,1700000080000",
        "from,to,start,duration\n1,2,2024-05-31 23:59:00,20\n1,2,2024-06-01T01:59:20+02:00,20\n"
        "2,3,2024/06/01,20",
        "time,u,v,state\n0,1,2,up\n20,1,2,down\n20,1,2,up\n40,1,2,down\n60,2,3,up\n80,2,3,down",
        "0 1 2 up\n20 1 2 down\n20 1 2 up\n40 1 2 down\n60 2 3 up\n80 2 3 down",
    ],
)
def test_one_trace_however_it_is_written(tmp_path, text):
    reading = read(tmp_path, text)
    assert contacts(reading) == {(1, 2): [(0, 20), (20, 40)], (2, 3): [(60, 80)]}
    assert reading.doubt is None


def test_a_trace_keeps_its_own_times_but_not_the_calendars(tmp_path):
    assert contacts(read(tmp_path, "1 2 500 500 1 0")) == {(1, 2): [(500, 500)]}
    reading = read(tmp_path, "1 2 1000000000 1000000005 1 0")
    assert contacts(reading) == {(1, 2): [(0, 5)]}
    assert "shifted times by -1,000,000,000s, so that the first is 0" in reading.notes


def test_the_ones_ups_nest_and_may_never_close(tmp_path):
    reading = read(
        tmp_path,
        "0.5 CONN p1 c2 up\n1 C M1 p1 c2 100\n2 CONN c2 p1 up bt\n3 CONN p1 c2 down\n"
        "4.25 CONN 1 2 down\n5 CONN p3 p1 down\n6 CONN p3 c2 up\n6 CONN p3 c2 down\n"
        "7 CONN p3 c2 up",
    )
    assert contacts(reading) == {
        (1, 2): [(0.5, 4.25), (2, 3)],
        (1, 3): [],
        (2, 3): [(6, 6), (7, None)],
    }
    assert reading.graph.nodes[1] == {"label": "p1"}
    assert len(reading.notes) == 3


def test_hosts_of_two_groups_that_share_a_number_stay_apart(tmp_path):
    assert contacts(read(tmp_path, "0 CONN a1 b1 up")) == {("a1", "b1"): [(0, None)]}


def test_a_slot_other_than_sociopatterns_has_to_be_given(tmp_path):
    text = "time,source,target\n5,1,2\n7,1,2"
    assert "topology.slot" in str(read(tmp_path, text).doubt)
    reading = read(tmp_path, text, slot="2min", time_unit="min")
    assert (contacts(reading), reading.doubt) == ({(1, 2): [(180, 300), (300, 420)]}, None)
    assert read(tmp_path, text, format="edges").graph.edges[1, 2, 0] == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("u,v,start,end\n1,2,9,5", "line 2: a contact ends at 5s, before its start at 9s"),
        ("1 2 0 5 1 0\n1 2 9 7 2 4\n1 3 0 5 1 0", "line 2: a contact ends"),
        ("u,v,start,end\n1,2,01/02/2024,03/02/2024", "line 2: expected a time"),
        ("0 CONN 1 2 up\n5 CONN 1 2 do", "line 2: expected an event"),
        ("20 1 2\n40 1 2\n60 2 3\n80 1", "line 4"),
        ("0 10 1 2\n5 20 1 2\n30 40 2 3", "topology.columns"),
    ],
)
def test_a_slip_in_a_trace_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
