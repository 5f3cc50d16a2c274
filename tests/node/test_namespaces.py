"""A fleet of real processes on a network that loses packets, is cut in two, and heals."""

import json
from collections import Counter
from contextlib import ExitStack
from functools import partial

import numpy as np
from namespaces import lossy_hosts, needs_namespaces
from node_commands import listening, node, start, status, wait_until

LABELS = "mug", "keyboard", "杯子", "west", "east", "last words", "while it was down", "forged"
ROWS_EACH, PORT, STRANGER, VICTIM = 16, 7400, 8, 2
FLEET, WEST, EAST = range(8), range(4), range(4, 8)


def test_eight_nodes_end_at_the_plain_mean_and_a_stranger_changes_nothing(tmp_path):
    needs_namespaces()
    rng = np.random.default_rng(0)
    labels = np.repeat(LABELS, ROWS_EACH)
    centres = np.repeat(5 * rng.normal(size=(len(LABELS), 12)), ROWS_EACH, axis=0)
    vectors = (centres + rng.normal(size=centres.shape)).astype(np.float32)
    folders = [tmp_path / f"node{number}" for number in range(9)]
    shown = [set() for _ in folders]

    def teach(number, *classes):
        """A node gets 6 of each class's 16 rows, so that most rows are shown to several."""
        rows = [rng.choice(np.flatnonzero(labels == name), 6, replace=False) for name in classes]
        rows = np.concatenate(rows)
        np.savez(tmp_path / "rows.npz", embeddings=vectors[rows], labels=labels[rows])
        node("learn", folders[number], tmp_path / "rows.npz")
        shown[number].update(rows.tolist())

    def rows_of(numbers):
        return sorted(set().union(*(shown[number] for number in numbers)))

    def wait_for(numbers, rows):
        expected = [Counter(labels[rows].tolist())] * len(numbers)
        wait_until(lambda: [status(folders[number])["counts"] for number in numbers], expected)

    def run(number):
        """The fleet is a ring. The stranger and node 0 dial each other."""
        peers = {0: [1, STRANGER], STRANGER: [0]}.get(number, [(number + 1) % len(FLEET)])
        options = [f"--peer={hosts[peer].host}:{PORT}" for peer in peers]
        options.append(f"--listen={hosts[number].host}:{PORT}")
        key = tmp_path / ("other.key" if number == STRANGER else "fleet.key")
        return start(stack, folders[number], key, *options, inside=hosts[number].inside)

    def counts(numbers, label):
        return [status(folders[number])["counts"].get(label, 0) for number in numbers]

    def links():
        return [len(status(folder)["links"]) for folder in folders]

    node("key", tmp_path / "fleet.key")
    node("key", tmp_path / "other.key")
    with ExitStack() as stack:
        hosts = lossy_hosts(stack, 9)
        processes = list(map(run, range(9)))
        for number, process in enumerate(processes):
            listening(process)
            teach(number, *(("mug", "forged") if number == STRANGER else LABELS[:3]))
        wait_until(links, [2] * 8 + [0])

        for number in FLEET:
            hosts[number].cut_off(hosts[other] for other in (EAST if number in WEST else WEST))
        for number in FLEET:
            teach(number, "west" if number in WEST else "east")

        # What a node has just accepted survives, and it catches up on what it missed.
        teach(VICTIM, "last words")
        processes[VICTIM].kill()
        assert processes[VICTIM].wait() == -9
        teach(0, "while it was down", "mug")
        processes[VICTIM] = run(VICTIM)
        listening(processes[VICTIM])
        assert status(folders[VICTIM])["counts"]["last words"] == 6

        # The partition holds until the failure detectors have ended the links across it.
        wait_until(links, [1, 2, 2, 1, 1, 2, 2, 1, 0])
        for own, other, news in ((WEST, EAST, "west"), (EAST, WEST, "east")):
            wait_until(partial(counts, own, news), [(labels[rows_of(own)] == news).sum()] * 4)
            assert counts(other, news) == [0] * 4
            assert sum(hosts[number].packets()["cut"] for number in own) > 0

        for host in hosts:
            host.cut_off([])
        wait_for(FLEET, rows := rows_of(FLEET))
        assert len(rows) < sum(len(shown[number]) for number in FLEET) * 0.6

        # A query's distance from its class's prototype is 0 only if that is the plain mean.
        names = sorted(set(labels[rows]))
        means = np.array([vectors[rows][labels[rows] == name].mean(axis=0) for name in names])
        np.save(tmp_path / "means.npy", np.concatenate([means, means + np.eye(12)[0]]))
        for number in FLEET:
            answers = json.loads(node("predict", folders[number], tmp_path / "means.npy", "--json"))
            assert [answer["nearest"] for answer in answers] == 2 * names
            distances = [answer["distance"] for answer in answers]
            np.testing.assert_allclose(distances, np.repeat([0, 1], len(names)), atol=1e-4)

        wait_until(lambda: all(status(folders[each])["refusals"] for each in (0, STRANGER)))
        stranger = status(folders[STRANGER])
        assert stranger["counts"] == {"mug": 6, "forged": 6}
        assert stranger["bytes"] == {"sent": 0, "received": 0}

        packets = sum((Counter(host.packets()) for host in hosts), Counter())
        assert 0.04 < packets["lost"] / packets["arrived"] < 0.16, packets
        assert [status(folder)["errors"] for folder in folders] == [0] * 9
