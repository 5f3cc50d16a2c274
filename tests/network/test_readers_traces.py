"""These tests read contact traces."""

import json
import re

import pytest
from test_readers_samples import read

from p2p_recon import InputError, Scenario
from p2p_recon.cli import main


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
    assert reading.deferred_error is None


def test_a_trace_keeps_its_own_times_but_not_the_calendars(tmp_path):
    assert contacts(read(tmp_path, "1 2 500 500 1 0")) == {(1, 2): [(500, 500)]}
    reading = read(tmp_path, "1 2 1000000000 1000000005 1 0")
    assert contacts(reading) == {(1, 2): [(0, 5)]}
    assert "shifted times by -1,000,000,000s, so that the first is 0" in reading.notes


EVENTS = (
    "0.5 CONN p1 c2 up\n1 C M1 p1 c2 100\n2 CONN c2 p1 up bt\n3 CONN p1 c2 down\n"
    "4.25 CONN 1 2 down\n5 CONN p3 p1 down\n6 CONN p3 c2 up\n6 CONN p3 c2 down\n"
    "7 CONN p3 c2 up"
)


def test_ups_that_all_have_downs_nest_unless_the_ones_rule_is_asked_for(tmp_path):
    reading, others = read(tmp_path, EVENTS), {(1, 3): [], (2, 3): [(6, 6), (7, None)]}
    assert contacts(reading) == {(1, 2): [(0.5, 4.25), (2, 3)], **others}
    assert reading.graph.nodes[1] == {"label": "p1"}
    assert any("topology.nested_ups" in note for note in reading.notes)
    assert contacts(read(tmp_path, EVENTS, nested_ups=False)) == {(1, 2): [(0.5, 3)], **others}


@pytest.mark.parametrize("row", ["{} CONN 1 2 {}\n", "{} 1 2 {}\n"])
def test_a_second_up_leaves_no_link_up_for_ever(tmp_path, row):
    text = row.format(0, "up") + row.format(10, "up") + row.format(25, "down")
    assert contacts(read(tmp_path, text)) == {(1, 2): [(0, 25)]}
    assert contacts(read(tmp_path, text, nested_ups=True)) == {(1, 2): [(0, None), (10, 25)]}
    text += row.format(40, "up") + row.format(50, "down")
    assert contacts(read(tmp_path, text)) == {(1, 2): [(0, 25), (40, 50)]}


def test_hosts_of_two_groups_that_share_a_number_stay_apart(tmp_path):
    assert contacts(read(tmp_path, "0 CONN a1 b1 up")) == {("a1", "b1"): [(0, None)]}


def test_a_slot_other_than_sociopatterns_has_to_be_given(tmp_path):
    text = "time,source,target\n5,1,2\n7,1,2"
    assert "topology.slot" in str(read(tmp_path, text).deferred_error)
    reading = read(tmp_path, text, slot="2min", time_unit="min")
    assert (contacts(reading), reading.deferred_error) == ({(1, 2): [(180, 300), (300, 420)]}, None)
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


SCANS = "# timestamp,user_a,user_b,rssi\n600,7,8,-60\n900,7,8,-62\n900,8,9,-85\n1500,8,9,-70"


def test_scans_on_a_coarser_grid_than_20_s_need_their_slot(tmp_path, capsys):
    (path := tmp_path / "scans.csv").write_text(SCANS)
    for changes in ([], ["--set=topology.attributes=false"]):
        assert main(["topology", str(path), "--json", *changes]) == 0
        facts = json.loads(capsys.readouterr().out)
        assert (facts["edges"], facts["contacts"], facts["duration"]) == (2, None, None)
        assert "topology.slot" in facts["notes"][-1]
    with pytest.raises(InputError, match=r"topology\.slot"):
        Scenario(topology=path).graph()
    assert contacts(read(tmp_path, SCANS, slot="5min")) == {
        (7, 8): [(300, 600), (600, 900)],
        (8, 9): [(600, 900), (1200, 1500)],
    }


def test_a_scanners_negative_marks_are_no_nodes(tmp_path):
    text = "t,i,j\n20,1,-1\n20,2,3\n40,4,-2\n60,3,-1"
    reading = read(tmp_path, text)
    assert (sorted(reading.graph), contacts(reading)) == ([1, 2, 3, 4], {(2, 3): [(0, 20)]})
    assert "negative ids (-1, -2) to mark" in reading.notes[-1]
    assert len(read(tmp_path, text, negative_ids=True).graph) == 6
    assert len(read(tmp_path, text + "\n80,-1,2").graph) == 6
    fixed = read(tmp_path, "0 -1\n0 1")
    assert (len(fixed.graph), "to be nodes" in fixed.notes[0]) == (3, True)
    assert len(read(tmp_path, "0 -1\n0 1", negative_ids=False).graph) == 2


def test_gephis_intervals_are_contacts(tmp_path):
    rows = ['a,b,"<[5.0, 50.0]>"', 'b,c,"<[0, 10); [70.5, Infinity]>"', "c,d,<empty>", "d,e,"]
    reading = read(tmp_path, "\n".join(["Source,Target,timeset", *rows]))
    assert {(a, b): spans for a, b, spans in reading.graph.edges(data="contacts")} == {
        ("a", "b"): [(5, 50)],
        ("b", "c"): [(0, 10), (70.5, None)],
        ("c", "d"): None,
        ("d", "e"): None,
    }
    dated = 'Source;Target;Time Interval\n1;2;"<[2024-01-01T00:00:00.000Z, 2024-01-02]>"'
    assert contacts(read(tmp_path, dated)) == {(1, 2): [(0, 86_400)]}


def test_gephis_timestamps_are_not_taken_for_intervals(tmp_path):
    text = 'Source,Target,timeset\n1,2,"<[10.0, 50.0]>"\n2,3,"<[30.0]>"'
    assert "topology.slot" in str(read(tmp_path, text).deferred_error)
    expected = {(1, 2): [(5, 10), (45, 50)], (2, 3): [(25, 30)]}
    assert contacts(read(tmp_path, text, slot="5s")) == expected
    assert read(tmp_path, 'Source,Target,timestamps\n1,2,"<[10.0, 50.0]>"').lacks_slot
    assert read(tmp_path, 'Source,Target,interval\n1,2,"(0.4, 0.6)"').format == "edges"


def both_ways(*lines):
    swapped = (re.sub(r"(\d+) (\d+) (\d+)$", r"\2 \1 \3", line) for line in lines)
    return "\n".join([*lines, *swapped])


def test_an_ion_plan_gives_contacts_rates_and_light_times(tmp_path):
    plan = both_ways("a contact +10 +70 1 2 1000", "a contact +0 +30 2 10 500")
    reading = read(tmp_path, f"# ionrc\n1 1 ''\ns\na range +0 +70 1 2 3\n{plan}\nm horizon +0")
    assert (reading.format, reading.is_directed) == ("ion", False)
    assert {tuple(sorted(ends)): given for *ends, given in reading.graph.edges(data=True)} == {
        (1, 2): {"latency": 3, "bandwidth": 8000, "contacts": [(10, 70)]},
        (2, 10): {"bandwidth": 4000, "contacts": [(0, 30)]},
    }


def test_an_ion_contact_goes_one_way_and_may_have_dates(tmp_path):
    plan = "@ 2030/01/01-00:00:00\na contact +0 +60 1 2 9\na contact 2030/01/01-00:02:00 +180 2 1 9"
    assert contacts(read(tmp_path, "@ +100\na,contact,+0,+60,1,2,9")) == {(1, 2): [(100, 160)]}
    reading = read(tmp_path, plan)
    assert reading.is_directed
    assert sorted(reading.graph.edges(data="contacts")) == [(1, 2, [(0, 60)]), (2, 1, [(120, 180)])]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("d contact +0 1 2", "line 2: expected a contact or a range to be added"),
        ("a contact +0 +60 1 2", "line 2: expected a contact"),
        ("a contact +9 +6 1 2 5", "line 2: a contact ends at 6s"),
        ("a contact 2030/01/01-00:02:00 2030/01/01-00:03:00 2 1 9", "line 2: mixes dates"),
    ],
)
def test_a_slip_in_an_ion_plan_is_refused(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"a contact +0 +60 1 2 9\n{line}")
