"""Pooled and isolated: what the same missions give with no network in between.

Both are plain means over distinct examples, or in gossip SGD the model trained on those. They share
no state with the peers, and come from the driver's own data, so they check the protocols
independently.

A client's *reach* is the most that it could know: the missions with a time-respecting path to it.
Links are taken as instant and lossless for that, so no protocol can do better. On a graph that
never changes, it is the client's component.
"""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.learner import Learner, LearnerSetup
from p2p_recon.core.scoring import HeadSetup, Queries, Score
from p2p_recon.core.streams import derive_seed
from p2p_recon.core.units import FOREVER
from p2p_recon.core.workload import Dataset, Mission
from p2p_recon.engine.evaluator import TestSet, TestSums
from p2p_recon.engine.plan import Plan
from p2p_recon.families.prototypes.scatter import ScatterSum, contrasts
from p2p_recon.families.prototypes.table import Prototypes, Residuals, Space
from p2p_recon.families.sgd.interface import GradientLearner
from p2p_recon.migrations.earlier_defaults import EARLIER
from p2p_recon.migrations.earlier_scores import EarlierTestSet

TOLERANCE = 1e-5
_ROWS_AT_ONCE = 16_384


class Exactness(NamedTuple):
    """This compares the clients' final prototypes with pooled."""

    counts: bool
    means: bool
    largest_count_excess: int
    largest_mean_error: float
    """This is relative to the pooled prototype's length. A missing prototype has an error of 1."""


class ReferenceScores(NamedTuple):
    """These are the references at one time."""

    pooled: Score
    isolated_accuracy: float
    """This is the mean accuracy of the running clients, had they sent no messages."""
    pooled_counts: Integers
    """This is the pooled count of each field class."""


class _PlainMeans:
    """Sums over distinct examples, which are kept up as missions are added."""

    def __init__(self, labels: Integers, examples: Integers, embeddings: Floats) -> None:
        """`examples` has one number for all the rows that are the same example."""
        self._labels, self._examples, self._embeddings = labels, examples, embeddings
        self._forget()

    def _forget(self) -> None:
        self._missions: list[int] = []
        self._seen = np.empty(0, np.int64)
        self._sums: dict[int, Floats] = {}
        self._means: dict[int, tuple[Floats, int]] = {}
        self._contributions: list[Prototypes] = []
        """What was new in each mission, if the head reads that."""
        self._residuals: list[Residuals] = []
        self._scatter = ScatterSum(self._embeddings.shape[1])

    def learn(self, plan: Plan, missions: list[int]) -> Prototypes:
        """Learn from just these missions. It is quick if they begin with those of the last call."""
        if missions[: len(self._missions)] != self._missions:
            self._forget()
        added, head = missions[len(self._missions) :], plan.plugins.head.kind
        self._missions = list(missions)
        is_by_mission = head.reads_contributions or head.reads_residuals
        groups = [[number] for number in added] if is_by_mission else [added] * bool(added)
        parts = [
            self._first_seen(np.concatenate([plan.missions[at].rows for at in each]))
            for each in groups
        ]
        for rows in parts if is_by_mission else ():
            self._contributions.append(
                Prototypes.of_examples(self._labels[rows], self._embeddings[rows])
            )
            if head.reads_residuals and len(rows):
                self._residuals.append(
                    Residuals.of_examples(self._labels[rows], self._embeddings[rows])
                )
        if parts:
            self._add_up(np.concatenate(parts), head.reads_scatter)
        table = Prototypes.of_rows(self._means, self._embeddings.shape[1])
        if columns := [(at.classes, at.means, at.counts) for at in self._contributions]:
            classes, batch_means, counts = map(np.concatenate, zip(*columns, strict=True))
            table = replace(table, contributions=Prototypes(classes, batch_means, counts))
        scatter = self._scatter.total() if head.reads_scatter else None
        return replace(table, residuals=tuple(self._residuals), scatter=scatter)

    def _first_seen(self, rows: Integers) -> Integers:
        examples, firsts = np.unique(self._examples[rows], return_index=True)
        places = self._seen.searchsorted(examples)
        is_new = np.append(self._seen, -1)[places] != examples
        self._seen = np.insert(self._seen, places[is_new], examples[is_new])
        first: Integers = rows[np.sort(firsts[is_new])]
        return first

    def _add_up(self, rows: Integers, with_scatter: bool) -> None:
        rows = rows[self._labels[rows].argsort(kind="stable")]
        labels, starts = np.unique(self._labels[rows], return_index=True)
        for label, own in zip(labels.tolist(), np.split(rows, starts[1:]), strict=False):
            total = self._sums.get(label, np.zeros(1))
            for start in range(0, len(own), _ROWS_AT_ONCE):
                total = total + self._embeddings[own[start : start + _ROWS_AT_ONCE]].sum(
                    0, np.float64
                )
            mean, count = self._means.get(label, (total, 0))
            if with_scatter:
                self._scatter.add(contrasts(examples := self._embeddings[own]), len(own) - 1)
                self._scatter.join(mean, count, examples.mean(axis=0, dtype=np.float64), len(own))
            count += len(own)
            self._sums[label], self._means[label] = total, (total / count, count)


class References:
    """These are the pooled and isolated references, which are worked out once for each time."""

    def __init__(self, plan: Plan, dataset: Dataset, vectors: Floats, space: Space) -> None:
        """Set up. `vectors` has every row's vector, in the space in which the peers work."""
        self._plan, self._dataset, self.vectors, self.space = plan, dataset, vectors, space
        self.field_classes = dataset.field_classes
        self._is_earlier = plan.scenario.began_with in EARLIER
        """Such a run keeps its loss, and its references only `fit`."""
        self.dimension = space.dimension(vectors.shape[1])
        self._scores: dict[tuple[int, ...], ReferenceScores] = {}
        self._new_means = partial(_PlainMeans, dataset.labels, dataset.example_numbers(), vectors)
        self._pooled = self._new_means()
        self._alone: defaultdict[int, _PlainMeans] = defaultdict(self._new_means)
        self._hits_alone: dict[int, tuple[list[int], Floats]] = {}
        """This holds each isolated client's missions, and what they let it classify."""
        stops = (stop for each in plan.fault_schedule.stops.values() for stop in each)
        self._stop_edges_us = sorted(time_us for stop in stops for time_us in stop[:2])
        rows = dataset.distinct(dataset.training_rows(field=False))
        labels, examples = dataset.labels[rows], vectors[rows]
        self.base = Prototypes.of_examples(labels, examples)
        self.test_set = self._make_test_set(examples, labels)

    def _make_test_set(self, base_examples: Floats, base_labels: Integers) -> TestSet:
        plan, dataset, settings = self._plan, self._dataset, self._plan.scenario.evaluation
        first_seen_us = np.full(dataset.field_classes, np.inf)
        for mission in reversed(plan.missions):
            first_seen_us[dataset.labels[mission.rows]] = mission.time_us
        test = plan.test_rows[
            (dataset.labels[plan.test_rows] < dataset.field_classes) | settings.base
        ]
        embeddings = self.vectors[test, : self.dimension]
        competing = self.base if settings.base else self.of_missions([])
        known = embeddings, base_examples, base_labels, competing, self.space.moments
        setup = HeadSetup(
            *known, settings.cross_entropy, bool(plan.evals), plan.plugins.head.options
        )
        inputs = None
        if plan.learner.predict is not Learner.predict:
            inputs = dataset.inputs[test] if plan.learner.takes_images else embeddings
        domains = None if dataset.domains is None else dataset.domains[test]
        queries = Queries(plan.plugins.head.kind(setup), len(test), inputs, domains)
        kind = EarlierTestSet if self._is_earlier else TestSet
        return kind(
            queries,
            dataset.labels[test],
            first_seen_us,
            wants_loss=settings.cross_entropy,
            domains=len(dataset.domain_names),
        )

    def pooled(self, time_us: int) -> Prototypes:
        return self._pooled.learn(self._plan, list(range(self._missions_by(time_us))))

    def _done_by(self, time_us: int) -> tuple[int, ...]:
        """Count what has happened by a time. Times with equal counts have equal references."""
        return self._missions_by(time_us), bisect_right(self._stop_edges_us, time_us)

    def at(self, time_us: int) -> ReferenceScores:
        done = self._done_by(time_us)
        if done not in self._scores:
            pooled = self.pooled(time_us)
            counts = np.zeros(self._dataset.field_classes, dtype=np.int64)
            counts[pooled.classes] = pooled.counts
            score, isolated = self._pooled_score(pooled, time_us), self._isolated_accuracy(time_us)
            self._scores[done] = ReferenceScores(score, isolated, counts)
        return self._scores[done]

    def _pooled_score(self, pooled: Prototypes, time_us: int) -> Score:
        return self.score(pooled, time_us)

    def _hits_with(self, missions_of: dict[int, list[int]]) -> dict[int, Floats]:
        """Return what each of these clients classifies correctly, from these missions alone."""
        tables = {at: self._alone[at].learn(self._plan, own) for at, own in missions_of.items()}
        self.test_set.prepare(tables.values())
        return {client: self.test_set.mark_table(table).hits for client, table in tables.items()}

    @cached_property
    def _idle_hits(self) -> Floats:
        return self.test_set.mark_table(self.of_missions([])).hits

    def _left_out(self, time_us: int) -> set[int]:
        """Return the peers that don't count in isolated's accuracy at this time."""
        faults = self._plan.fault_schedule
        stopped = {peer for peer in faults.stops if not faults.is_running(peer, time_us)}
        return stopped | faults.unevaluated

    def _missions_by(self, time_us: int) -> int:
        return bisect_right(self._plan.missions, time_us, key=lambda mission: mission.time_us)

    def _isolated_accuracy(self, time_us: int) -> float:
        plan, fault_schedule = self._plan, self._plan.fault_schedule
        stopped = self._left_out(time_us)
        if not (running := plan.clients - len(stopped - {plan.aggregator})):
            return math.nan
        since_us = {
            peer: fault_schedule.remembers_from_us(peer, time_us) for peer in fault_schedule.stops
        }
        missions_of: dict[int, list[int]] = {}
        for number, (at_us, client, *_) in enumerate(plan.missions[: self._missions_by(time_us)]):
            if client not in stopped and at_us >= since_us.get(client, 0):
                missions_of.setdefault(client, []).append(number)
        changed = {
            client: missions
            for client, missions in missions_of.items()
            if client not in self._hits_alone or self._hits_alone[client][0] != missions
        }
        for client, own_hits in self._hits_with(changed).items():
            self._hits_alone[client] = missions_of[client], own_hits
        hits = self._idle_hits * (running - len(missions_of))
        hits += sum(self._hits_alone[client][1] for client in missions_of)
        return self.test_set.score(TestSums(hits / running), time_us).accuracy

    def score(self, table: Prototypes, time_us: int) -> Score:
        return self.test_set.score(self.test_set.mark_table(table), time_us, table.classes)

    def of_missions(self, numbers: list[int]) -> Prototypes:
        return self._new_means().learn(self._plan, numbers)


MOST_TRAINED_ALONE = 50
"""In gossip SGD, isolated's accuracy is the mean over at most this many evenly spaced clients."""
_MOST_POOLED_STEPS, _FEWEST_POOLED_TRAININGS = 5_000, 4
"""Pooled takes all the fleet's batches, up to so many steps or so many trainings a round."""


@dataclass
class _Trained:
    """This is a reference's learner, with the missions and the trainings that are behind it."""

    learner: GradientLearner
    missions: list[int]
    trainings: int


class TrainedReferences(References):
    """In gossip SGD, the references are the run's own model, trained with no protocol.

    Pooled trains for all the rounds until its next mission or the end, and then `fit`s. Isolated
    keeps pace with the fleet, and gets no step that a client doesn't. So at no time has the fleet
    trained for longer than either.
    """

    def __init__(
        self,
        plan: Plan,
        dataset: Dataset,
        vectors: Floats,
        space: Space,
        prepared: Any,
        device: str,
    ) -> None:
        super().__init__(plan, dataset, vectors, space)
        options, seed = plan.plugins.learner.options, derive_seed(plan.scenario.seed, "references")
        self._setup = LearnerSetup(
            0, seed, self.field_classes, self.dimension, 0, options, prepared, device, host_cache={}
        )
        self._is_wanted = bool(options.reference_epochs)
        self._trained: dict[int, _Trained] = {}
        self._pooled_address = plan.clients
        self._alone_until_us = FOREVER
        """Isolated is being trained up to this time."""
        self.has_diverged = False

    def _trainings_by(self, address: int, time_us: int) -> int:
        """Count the trainings that keep a reference level with the fleet until this time."""
        plan, options = self._plan, self._setup.options
        if self._is_earlier:
            return 0
        # An epoch of pooled's is one of every client's.
        if address != self._pooled_address or options.epochs:
            return plan.rounds_by(time_us)
        steps = max(1, plan.rounds_by(FOREVER) * options.steps)
        affordable = max(_FEWEST_POOLED_TRAININGS, _MOST_POOLED_STEPS // steps)
        return int(plan.rounds_by(time_us) * min(plan.clients, affordable))

    def _keeps_pace(self, time_us: int) -> bool:
        """Say whether isolated, at this time, has trained only for as long as the fleet."""
        return not self._is_earlier and time_us <= max(self._plan.regret_times_us, default=-1)

    def _done_by(self, time_us: int) -> tuple[int, ...]:
        rounds = self._plan.rounds_by(time_us) if self._keeps_pace(time_us) else -1
        return *super()._done_by(time_us), rounds

    def _observing(self, address: int, missions: list[int]) -> _Trained:
        """Return a learner of just these missions, which goes on from an earlier one if it can."""
        plan, dataset, trained = self._plan, self._dataset, self._trained.get(address)
        if (
            not (trained and trained.missions)
            or missions[: len(trained.missions)] != trained.missions
        ):
            setup = self._setup._replace(address=address)
            if address == self._pooled_address:
                setup = setup._replace(host_cache=None)
            start_us = plan.missions[missions[0]].time_us if missions else 0
            learner = cast(type[GradientLearner], plan.learner)(setup)
            trained = _Trained(learner, [], self._trainings_by(address, start_us))
        if added := [plan.missions[number].rows for number in missions[len(trained.missions) :]]:
            rows = np.concatenate(added)
            no_embeddings = np.empty((len(rows), 0))
            mission = Mission(
                dataset.labels[rows], dataset.ids[rows], no_embeddings, dataset.inputs[rows]
            )
            trained.learner.observe(mission, partial(self.of_missions, []))
        if not self._is_earlier:
            clients = plan.clients if address == self._pooled_address else 1
            trained.learner.repeat_schedule(plan.rounds_by(FOREVER), clients)
        trained.missions, self._trained[address] = missions, trained
        return trained

    def _train(self, missions_of: dict[int, list[int]], until_us: int) -> list[GradientLearner]:
        """Train a learner at each address on its missions, in turns, so that they share steps."""
        group = {address: self._observing(address, own) for address, own in missions_of.items()}
        due = {
            address: self._trainings_by(address, until_us) if own else 0
            for address, own in missions_of.items()
        }
        while behind := [each for address, each in group.items() if each.trainings < due[address]]:
            for each in behind:
                each.learner.train(each.learner.weights)
                each.learner.adopt()
                each.trainings += 1
        return [each.learner for each in group.values()]

    def _marks(self, learner: GradientLearner) -> TestSums:
        return self.test_set.mark(learner.predict(self.of_missions([]), self.test_set.queries))

    def _pooled_score(self, pooled: Prototypes, time_us: int) -> Score:
        if not self._is_wanted:
            return Score(math.nan, math.nan)
        count, missions = self._missions_by(time_us), self._plan.missions
        next_us = missions[count].time_us if count < len(missions) else FOREVER
        (learner,) = self._train({self._pooled_address: list(range(count))}, next_us)
        learner.fit()
        if learner.has_diverged():
            self.has_diverged = True
            return Score(math.nan, math.nan)
        return self.test_set.score(self._marks(learner), time_us, pooled.classes)

    def _isolated_accuracy(self, time_us: int) -> float:
        until_us = time_us if self._keeps_pace(time_us) else FOREVER
        if until_us != self._alone_until_us:
            self._alone_until_us, self._hits_alone = until_us, {}
        return super()._isolated_accuracy(time_us)

    def _hits_with(self, missions_of: dict[int, list[int]]) -> dict[int, Floats]:
        learners = self._train(missions_of, self._alone_until_us)
        if self._is_earlier:
            for learner in learners:
                learner.fit()
        hits = (self._marks(learner).hits for learner in learners)
        return dict(zip(missions_of, hits, strict=True))

    @cached_property
    def _idle_hits(self) -> Floats:
        return self._hits_with({-1: []})[-1]

    def _left_out(self, time_us: int) -> set[int]:
        clients, sample = self._plan.clients, self._plan.scenario.evaluation.sample
        if not self._is_wanted:
            return set(range(clients))
        trained = _evenly_spaced(range(clients), MOST_TRAINED_ALONE)
        if self._keeps_pace(time_us) and isinstance(sample, int):
            trained = _evenly_spaced(trained, sample)  # It then costs what testing the fleet does.
        return super()._left_out(time_us) | (set(range(clients)) - set(trained))


def _evenly_spaced(clients: Sequence[int], most: int) -> list[int]:
    count = min(len(clients), most)
    return [clients[place * len(clients) // count] for place in range(count)]


def on_classes(prototypes: Prototypes, classes: Integers) -> tuple[Floats, Integers]:
    """Return means and counts for all these sorted classes, with zeros for unknown ones."""
    if np.array_equal(classes, prototypes.classes):
        return prototypes.means, prototypes.counts
    means = np.zeros((len(classes), prototypes.means.shape[1]))
    counts = np.zeros(len(classes), dtype=np.int64)
    _, places, rows = np.intersect1d(classes, prototypes.classes, True, return_indices=True)
    means[places], counts[places] = prototypes.means[rows], prototypes.counts[rows]
    return means, counts


def measure_exactness(clients: list[Prototypes], pooled: Prototypes) -> Exactness:
    lengths = np.linalg.norm(pooled.means, axis=1)
    lengths[lengths == 0] = 1
    counts_agree, excess, error = bool(clients), 0, float(not clients)
    for prototypes in set(clients):  # Clients with equal tables have one object.
        means, counts = on_classes(prototypes, pooled.classes)
        counts_agree &= np.array_equal(counts, pooled.counts)
        counts_agree &= bool(counts.sum() == prototypes.counts.sum())
        excess = int((counts - pooled.counts).max(initial=excess))
        error = float((np.linalg.norm(means - pooled.means, axis=1) / lengths).max(initial=error))
    return Exactness(counts_agree, error <= TOLERANCE, excess, error)


_DOWN, _WIPE, _UP, _MISSION = range(4)


def reachable_missions(plan: Plan, end_us: int) -> dict[int, int]:
    """Return each peer's reach, as a bit for each of the plan's missions."""
    known = dict.fromkeys(plan.links, 0)
    linked: dict[int, set[int]] = {peer: set() for peer in plan.links}
    with_news: deque[int] = deque()
    queued: set[int] = set()

    def tell(peer: int, missions: int) -> None:
        if missions & ~known[peer]:
            known[peer] |= missions
            if peer not in queued:
                queued.add(peer)
                with_news.append(peer)

    def spread() -> None:
        while with_news:
            queued.remove(peer := with_news.popleft())
            for neighbour in linked[peer]:
                tell(neighbour, known[peer])

    for time_us, kind, peer, other in _changes(plan):
        if time_us > end_us:
            break
        if kind == _UP:
            linked[peer].add(other)
            tell(other, known[peer])
        elif kind == _MISSION:
            tell(peer, 1 << other)
        else:
            spread()  # Spreading can wait until something is about to be taken away.
            if kind == _DOWN:
                linked[peer].remove(other)
            else:
                known[peer] = 0
    spread()
    return known


def _changes(plan: Plan) -> list[tuple[int, int, int, int]]:
    changes = [(at, _MISSION, client, bit) for bit, (at, client, *_) in enumerate(plan.missions)]
    for source, links in plan.links.items():
        for target, link in links.items():
            for start_us, end_us in link.uptime:
                changes += [(start_us, _UP, source, target), (end_us, _DOWN, source, target)]
    for peer, stops in plan.fault_schedule.stops.items():
        changes += [(stop.start_us, _WIPE, peer, 0) for stop in stops if stop.loses_memory]
    return sorted(changes)


def describe_reach(
    plan: Plan,
    references: References,
    end_us: int,
    scores: dict[int, Score],
    prototypes: list[Prototypes],
) -> list[dict[str, Any]]:
    """Describe the clients that are running at the end, grouped by component and reach."""
    if not plan.plugins.give("means"):
        return []
    known = reachable_missions(plan, end_us)
    groups: dict[tuple[int, int], list[int]] = {}
    for number, peers in enumerate(plan.components):
        for client in sorted(peers & scores.keys()):
            groups.setdefault((number, known[client]), []).append(client)
    rows = []
    for (component, missions), clients in groups.items():
        bits = enumerate(reversed(f"{missions:b}"))
        best = references.of_missions([at for at, bit in bits if bit == "1"])
        exactness = measure_exactness([prototypes[client] for client in clients], best)
        rows.append(
            {
                "component": component,
                "clients": clients,
                "examples": int(best.counts.sum()),
                "best": references.score(best, end_us).accuracy,
                "accuracy": float(np.mean([scores[client].accuracy for client in clients])),
                "exact": exactness.counts and exactness.means,
                "exact_counts": exactness.counts,
            }
        )
    return sorted(rows, key=lambda row: (row["component"], -len(row["clients"]), -row["examples"]))
