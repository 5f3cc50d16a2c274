import networkx as nx
import numpy as np
import pytest
from helpers import sightings
from pictures import colour_files, load, on_pictures, write_files

from p2p_recon import InputError, Scenario, run

pytestmark = pytest.mark.usefixtures("without_report")

FILES = colour_files(4)
PLAIN = "path,label\n" + "".join(f"{name},{name[:-7]}\n" for name in FILES)
LOG = """path,label,client,time
red/00.png,red,Oslo,{}
green/00.png,green,Oslo,{}
red/00.png,red,Bern,{}
red/01.png,red,Lima,{}
red/03.png,red,,
green/03.png,green,,
"""
SECONDS = LOG.format(0, 0, 2.5, 90)


@pytest.fixture
def table(tmp_path):
    def written(text, encoding="utf-8"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return tmp_path / "t.csv"

    write_files(tmp_path, FILES)
    return written


def replay(path, **changes):
    return on_pictures(path, data={"base_classes": 0}, topology="ring").replace(**changes)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PLAIN, "utf-8"),
        (PLAIN.replace("\n", "\r\n").replace(",", ";"), "utf-8-sig"),
        (PLAIN.replace(",", "\t").replace("/", "\\"), "utf-16"),
        (PLAIN.partition("\n")[2], "utf-8"),
        ("My photos\n\n" + PLAIN.replace("path,label", "File Name, Class") + ",\n# end\n", "utf-8"),
        (
            "".join(
                f'{n},"{row}"\n'.replace("g,", 'g","').replace("h,", 'h","')
                for n, row in enumerate(PLAIN.split())
            ),
            "utf-8",
        ),
    ],
)
def test_a_table_as_people_save_it_is_the_folder(table, text, encoding):
    found, folder = load(path := table(text, encoding)), load(path.parent)
    for column in ("inputs", "ids", "names", "labels", "is_test", "class_names"):
        np.testing.assert_array_equal(getattr(found, column), getattr(folder, column))


@pytest.mark.parametrize(
    "times",
    [
        (0, 0, 2.5, 90),
        ("0s", "0 s", "2500ms", "1.5min"),
        ("1.7672256e+12", 1767225600000, 1767225602500, 1767225690000),
        (1767225600, 1767225600, 1767225602.5, 1767225690),
        ("2026-01-01 00:00:00", "2026-01-01", "2026-01-01T00:00:02.5", "2026/1/1 0:01:30"),
        ("2026-01-01T00:00Z",) * 2 + ("2026-01-01T01:00:02.5+01:00", "2026-01-01T00:01:30Z"),
    ],
)
def test_a_log_replays_at_its_times_on_its_clients(table, times):
    result = run(replay(table(LOG.format(*times))))
    assert [(at, result.names[who], image) for at, who, _, image in sightings(result)] == [
        (0, "Oslo", "red/00.png"),
        (0, "Oslo", "green/00.png"),
        (2.5, "Bern", "red/00.png"),
        (90, "Lima", "red/01.png"),
    ]
    assert result.prototypes["counts"].tolist() == [[1, 2]] * 3
    assert result.summary["accuracy"]["mean"] == 1


def test_a_logs_names_work_in_faults_in_graphs_and_from_its_run_folder(table, tmp_path):
    faults = [{"kind": "crash", "clients": ["Lima"], "at": "60s"}]
    scenario = replay(table(SECONDS), faults=faults)
    result = run(scenario, out=tmp_path / "out")
    assert result.summary["examples"]["observed"] == 3
    module = {"backbone.module": scenario.to_dict()["backbone"]["module"]}
    again = run(Scenario.load(tmp_path / "out/scenario.yaml").replace(module))
    assert again.summary["fingerprint"] == result.summary["fingerprint"]
    relayed = run(scenario.replace(topology=nx.path_graph(["Oslo", "relay", "Bern", "Lima"])))
    assert relayed.observations["client"].tolist() == [0, 0, 2]
    with pytest.raises(InputError, match="has no node 'Bern', which is a client in"):
        run(replay(table(SECONDS), topology=nx.path_graph(["Oslo", "Berne", "Lima"])))
    with pytest.raises(InputError, match=r"clients\.count: is 5, but .* names 3 clients"):
        run(scenario.replace({"clients.count": 5}))


def test_a_column_that_isnt_read_is_named(table):
    assert "passed over 'camera'" in load(table(SECONDS.replace("client", "camera"))).notes[0]


def test_with_only_clients_or_only_times_the_rest_is_drawn(table):
    rows = [f"{name},{name[:-7]},{number % 3}" for number, name in enumerate(FILES)]
    untested = {"data.test_per_class": 0}
    by_client = run(replay(table("\n".join(["path,label,client", *rows]))).replace(untested))
    seen = {image: who for _, who, _, image in sightings(by_client)}
    assert seen == {name: number % 3 for number, name in enumerate(FILES)}
    assert len(set(by_client.observations["time"])) == 4 + 4 + 3
    by_time = run(replay(table("\n".join(["path,label,time", *rows]))).replace(untested))
    assert {image: at for at, _, _, image in sightings(by_time)} == seen
    assert len(set(by_time.observations["client"])) > 3


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("file,kind\na,b\n", "needs a header with the columns path and label"),
        ("path,label\n", "lists no image"),
        ("path,label,label\nred/00.png,a,b\n", "line 1: two columns are called label"),
        (PLAIN + "red/00.png,\n", "line 22: has no label"),
        (PLAIN + "red/00.png,red,dark\n", "line 22: has more than 2 cells"),
        (PLAIN + "red/77.png,red\n", "line 22: red/77.png is not a readable image: No such file"),
        (SECONDS + "red/02.png,red,Oslo,\n", "line 8: has no time"),
        (LOG.format(0, 0, "01/02/2026", 1), "line 4: the time '01/02/2026' must be seconds"),
        (LOG.format(0, 0, "2026-01-02", 1), "line 4: the time '2026-01-02' is a date with no zone"),
        (LOG.format(*[46082.5] * 4), "line 2: the time 46082.5 could be seconds, or a date"),
        (LOG.format(*[20260301] * 4), "line 2: the time 20260301 could be seconds, or a date"),
        (PLAIN.replace(",cyan", ',"cyan', 1), "line 6: a quote is never closed"),
        (PLAIN.replace("label", "label,note").replace(",cyan", ',cyan,"', 1), "line 6: a quote"),
        ("path,label,date,time\n", "line 1: has both a date and a time"),
        ("path,label,split\nred/00.png,red,later\n", "line 2: split must be train, val or test"),
    ],
)
def test_a_bad_table_gets_its_line(table, text, said):
    with pytest.raises(InputError, match=rf"data\.source: .*t\.csv.*{said}"):
        load(table(text))
