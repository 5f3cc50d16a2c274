"""From an outcome, which holds the whole simulation, to the record that outlives it."""

import json
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from p2p_recon.core.arrays import Arrays, Floats, Integers
from p2p_recon.core.classifier import (
    MAX_CLASSIFIER_NUMBERS,
    Classifier,
    PackedClassifier,
    within_cap,
)
from p2p_recon.core.learner import Learner
from p2p_recon.core.scoring import Directions, Rule
from p2p_recon.core.units import FOREVER, SECOND_US, format_bytes
from p2p_recon.core.workload import TensorType
from p2p_recon.data.examples import MAX_STORED_BYTES, read_examples
from p2p_recon.engine.plan import Plan
from p2p_recon.families.domains.stages import DomainRow, Eval
from p2p_recon.families.prototypes.table import Prototypes, Scaling, nearest_distances
from p2p_recon.families.references import on_classes
from p2p_recon.network.topology import dump_graph
from p2p_recon.results.record import (
    BACKBONE,
    CLASSIFIERS,
    INPUTS,
    MAX_STORED_NUMBERS,
    MESSAGES,
    PROJECTION,
    TRACE_FORMAT,
    Columns,
    Record,
    is_in_job_copy,
)
from p2p_recon.runner.outcome import Outcome, as_columns
from p2p_recon.scenario.data import SOURCE_KEY, InMemory
from p2p_recon.scenario.loading import dump_scenario, input_files, replace_key
from p2p_recon.scenario.topology import TopologySettings

_MOST_CALIBRATING, _MOST_EACH = 10_000, 2_000
"""So many test examples set the threshold of unknown: for a run, or for each client's own head."""


def classifier_arrays(outcome: Outcome, prototypes: Columns) -> Arrays:
    """Return classifiers.safetensors, which `StoredClassifiers` reads."""
    dataset = outcome.dataset
    found = within_cap(
        {at: each for host in outcome.hosts for at, each in host.classifiers.items()}
    )
    packed = {client: each for client, each in sorted(found.items()) if each}
    has_base = outcome.plan.scenario.evaluation.base
    about = {
        "classes": dataset.class_names.tolist(),
        "competing": len(dataset.class_names) if has_base else dataset.field_classes,
        "width": None if len(outcome.input_shape) > 1 else dataset.inputs.shape[1],
        "model_input": dataset.inputs.shape[1:],
        "tensors": dataset.tensors,
        "takes_pixels": outcome.plan.takes_pixels,
        "models": {client: each.layout for client, each in packed.items()},
    }
    arrays: Arrays = {"about": np.frombuffer(json.dumps(about).encode(), np.uint8)}
    if scaling := outcome.references.space.scaling:
        arrays |= {f"scaling.{name}": each for name, each in scaling._asdict().items()}
    if prototypes and not packed:
        return arrays | _rule_arrays(outcome, prototypes["clients"])
    parts = {name: part for each in packed.values() for name, part in each.parts.items()}
    return arrays | {
        f"{name}/{key}": np.asarray(array, order="C")
        for name, part in parts.items()
        for key, array in part.items()
    }


def _rule_arrays(outcome: Outcome, clients: Integers) -> Arrays:
    """Clients with one table have one rule. The nearest mean's follows from the prototypes."""
    references, dataset = outcome.references, outcome.dataset
    base, dimension = references.base, references.dimension
    tested = np.flatnonzero(dataset.is_test & (dataset.labels >= dataset.field_classes))
    queries = references.vectors[tested[:: 1 + len(tested) // _MOST_CALIBRATING], :dimension]
    means = base.means[:, :dimension]
    distances = nearest_distances(queries, means) if len(tested) else np.empty(0)
    arrays: Arrays = {"base_distances": np.sort(distances).astype(np.float32)}
    tables = [outcome.client_prototypes[client] for client in clients]
    is_built_in_prediction = outcome.plan.learner.predict.__module__.startswith("p2p_recon.")
    is_plain = outcome.plan.learner.predict is Learner.predict
    if outcome.plan.scenario.head == "nearest-mean" and is_plain:
        return arrays

    distinct = list(dict.fromkeys(tables))
    size = sum(base.means.size + (each.clusters or each).means.size for each in distinct)
    size *= 1 + references.test_set.head.reads_scatter  # Those heads also store directions.
    sample = distinct[:: max(1, math.ceil(size / MAX_CLASSIFIER_NUMBERS))]
    number_of = {table: number for number, table in enumerate(sample)}
    arrays["rule_of"] = np.array([number_of.get(table, -1) for table in tables])
    stored = np.append(outcome.pooled.classes, base.classes)
    for table, number in number_of.items():
        rule = references.test_set.head.rule(table.clusters or table)
        if rule is None or not is_built_in_prediction:
            return {"has_no_rule": np.ones(1, np.bool_)}
        labels = rule.classes % len(dataset.class_names)
        rows = np.isin(labels, stored)  # A wrong label can be one that nobody has seen.
        arrays |= {
            f"{number}.classes": stored.searchsorted(labels[rows]),
            f"{number}.weights": np.ascontiguousarray(rule.weights[rows], np.float32),
            f"{number}.biases": rule.biases[rows].astype(np.float64),
            "centre": np.ascontiguousarray(rule.centre),
        }
        if directions := references.test_set.head._directions(table):
            arrays |= _direction_arrays(outcome, table, directions, number)
    return arrays


def _direction_arrays(
    outcome: Outcome, table: Prototypes, found: Directions, number: int
) -> Arrays:
    """Store directions, with their distances from test examples of the classes that are known."""
    dataset, references = outcome.dataset, outcome.references
    known = references.test_set.head.setup.base.classes
    if not outcome.plan.scenario.privacy.is_on:  # Each distance is made from one example.
        known = np.append(table.classes, known)
    tested = np.flatnonzero(dataset.is_test & np.isin(dataset.labels, known))
    found = Directions(*(np.ascontiguousarray(each, np.float32) for each in found))
    distances = found.distances(references.vectors[tested[:: 1 + len(tested) // _MOST_EACH]])
    parts = found._asdict() | {"distances": np.sort(distances).astype(np.float32)}
    return {f"{number}.directions.{name}": each for name, each in parts.items()}


class StoredClassifiers:
    """The contents of classifiers.safetensors. An older run has no `about`, or no arrays at all."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.about = json.loads(arrays["about"].tobytes()) if "about" in arrays else {}
        self.classes: list[Any] = self.about.get("classes", [])
        """These are the names of all the data's classes, by number."""
        self.models = {int(at): each for at, each in self.about.get("models", {}).items()}
        """Each stored client of a learner with models has its `PackedClassifier.layout` here."""

    @property
    def tensors(self) -> TensorType | None:
        stored = self.about.get("tensors")
        return TensorType(tuple(stored[0]), stored[1]) if stored else None

    @property
    def scaling(self) -> Scaling | None:
        if "scaling.centre" not in self.arrays:
            return None
        return Scaling(*(self.arrays[f"scaling.{name}"] for name in Scaling._fields))

    def classifier(self, client: int) -> Classifier:
        parts: dict[str, Arrays] = {}
        for path, array in self.arrays.items():
            name, _, key = path.partition("/")
            parts.setdefault(name, {})[key] = array
        return PackedClassifier(self.models[client], parts).unpacked()

    def has_rule(self, row: int) -> bool:
        """Tell whether a row of prototypes.npz has a rule here, or needs none."""
        is_left_out = "rule_of" in self.arrays and self.arrays["rule_of"][row] < 0
        return not (is_left_out or "has_no_rule" in self.arrays)

    def rule(self, row: int) -> Rule | None:
        """Return a rule whose classes number prototypes.npz's `classes`, then `base_classes`."""
        if "rule_of" not in self.arrays:
            return None
        number = self.arrays["rule_of"][row]
        classes, weights, biases = (self.arrays[f"{number}.{part}"] for part in Rule._fields[:3])
        return Rule(classes, weights, biases, self.arrays["centre"])

    def directions(self, row: int) -> tuple[Directions, Floats] | None:
        """Return a row's directions, if its head has any, and its test examples' distances."""
        stem = f"{self.arrays['rule_of'][row]}.directions" if "rule_of" in self.arrays else ""
        if f"{stem}.units" not in self.arrays:
            return None
        names = (f"{stem}.{part}" for part in Directions._fields)
        parts = [self.arrays[name] for name in names if name in self.arrays]
        return Directions(*parts), self.arrays[f"{stem}.distances"]


class StoredScenario(NamedTuple):
    """This holds scenario.yaml, and the inputs to go beside it, by their paths in the folder."""

    text: str
    inputs: dict[str, bytes | Path]
    notes: tuple[str, ...] = ()


def make_record(
    outcome: Outcome, scenario: StoredScenario, digests: dict[str, str], started: float
) -> Record:
    attachments = dict(scenario.inputs)
    if outcome.weights is not None:
        attachments[BACKBONE] = safetensors.numpy.save(outcome.weights)
    if (projection := outcome.references.space.projection) is not None:
        attachments[PROJECTION] = safetensors.numpy.save(projection._asdict())
    prototypes = _prototypes(outcome) if outcome.plan.plugins.give("means") else {}
    attachments[CLASSIFIERS] = safetensors.numpy.save(classifier_arrays(outcome, prototypes))
    if outcome.plan.scenario.privacy.is_on:
        # Whoever knew all rows but one could try guesses of that one against the hash.
        digests = {key: each for key, each in digests.items() if key != SOURCE_KEY}
    stored: dict[str, Any] = {"digests": digests, "inputs": sorted(scenario.inputs)}
    stored |= {"has_clients_table": True, "trace": None}
    knowledge: Columns = {}
    if outcome.spool:
        attachments[MESSAGES], count, knowledge = outcome.spool.finish(outcome.dataset.class_names)
        settings = outcome.plan.scenario.evaluation
        limits = settings.trace_clients, settings.trace_from_us or None, settings.trace_until_us
        is_limited = any(each is not None for each in limits)
        stored["trace"] = {"format": TRACE_FORMAT, "messages": count, "is_limited": is_limited}
    record = Record(
        scenario_text=scenario.text,
        summary=outcome.summary() | stored,
        metrics=outcome.ascent.columns(),
        observations=_observations(outcome),
        links=_links(outcome),
        faults=_faults(outcome.plan),
        rounds=as_columns(Eval._fields, outcome.evals) if outcome.evals else {},
        domains=as_columns(DomainRow._fields, outcome.stages.rows()) if outcome.stages else {},
        prototypes=prototypes,
        spread=_spread(outcome),
        graph=outcome.plan.topology.numbered_graph(),
        attachments=attachments,
        clients=outcome.ascent.client_columns(),
        knowledge=knowledge,
        spool=outcome.spool,
    )
    record.summary["seconds"]["total"] = round(time.monotonic() - started, 3)
    return record


def scenario_to_store(plan: Plan, sources: dict[str, bytes]) -> StoredScenario:
    """Gather the scenario and the plug-ins' `sources`. Large data is copied only if need be."""
    scenario = plan.scenario
    inputs: dict[str, bytes | Path] = {f"{INPUTS}/{at}": each for at, each in sources.items()}
    for key, path in input_files(scenario).items():
        if key == SOURCE_KEY and scenario.privacy.is_on:
            continue
        if key == "topology.file" or is_in_job_copy(path):
            if (name := f"{INPUTS}/{path.name}") in inputs:
                name = f"{INPUTS}/{key}/{path.name}"
            inputs[name] = path.read_bytes() if key == "topology.file" else path
            scenario = replace_key(scenario, key, name)
    if scenario.topology.links is not None:
        name = f"{INPUTS}/topology.json"
        inputs[name] = dump_graph(plan.given.numbered_graph()).encode()
        scenario = scenario.model_copy(
            update={
                "topology": TopologySettings(file=name, per_contact=scenario.topology.per_contact)
            }
        )
    notes: tuple[str, ...] = ()
    if isinstance(scenario.data.source, InMemory):
        examples = read_examples(scenario.data)
        if not scenario.privacy.is_on and (content := examples.as_npz(scenario.data)):
            inputs[name := f"{INPUTS}/data.npz"] = content
            scenario = replace_key(scenario, SOURCE_KEY, name)
        else:
            cause = f"is over {format_bytes(MAX_STORED_BYTES)}"
            cause = "has a random transform" if examples.random else cause
            cause = "is private" if scenario.privacy.is_on else cause
            notes = (
                f"the data {cause}, so a run folder has no copy; to repeat the run, give the same "
                "data again as data.source",
            )
    return StoredScenario(dump_scenario(scenario), inputs, notes)


def _observations(outcome: Outcome) -> Columns:
    dataset, missions = outcome.dataset, outcome.plan.missions
    sizes = [len(mission.rows) for mission in missions]
    rows = np.concatenate([np.empty(0, np.int64), *(mission.rows for mission in missions)])
    return {
        "time": np.repeat([mission.time_us / SECOND_US for mission in missions], sizes),
        "client": np.repeat([mission.client for mission in missions], sizes),
        "class": dataset.class_names[dataset.labels[rows]],
        "example": dataset.names[rows],
    }


def _links(outcome: Outcome) -> Columns:
    traffic = outcome.traffic
    counts = traffic.messages_sent_on, traffic.bytes_sent_on, traffic.bytes_delivered_on
    rows = (
        (source, target, *(count[source, target] for count in counts))
        for source, links in outcome.plan.links.items()
        for target in links
    )
    return as_columns(("source", "target", "messages_sent", "bytes_sent", "bytes_delivered"), rows)


def _faults(plan: Plan) -> Columns:
    rows = []
    for number, (fault, whole, spans_of, side_of) in enumerate(plan.fault_schedule.faults):
        last_side = max(side_of.values(), default=math.nan) + 1
        for peer in plan.links if side_of else spans_of:
            side = side_of.get(peer, last_side)
            for start_us, end_us in spans_of.get(peer, [whole]):
                end = math.nan if end_us == FOREVER else end_us / SECOND_US
                rows.append((number, fault.kind, peer, start_us / SECOND_US, end, float(side)))
    return as_columns(("fault", "kind", "client", "start", "end", "side"), rows)


def _prototypes(outcome: Outcome) -> Columns:
    everyone, pooled, base = outcome.client_prototypes, outcome.pooled, outcome.references.base
    tables = 1 + len(outcome.dataset.domain_names) * (everyone[0].clusters is not None)
    stride = max(1, math.ceil(len(everyone) * tables * pooled.means.size / MAX_STORED_NUMBERS))
    clients = np.arange(0, len(everyone), stride)
    means = np.empty((len(clients), *pooled.means.shape), dtype=np.float32)
    counts = np.empty(means.shape[:2], dtype=np.int64)
    for row, client in enumerate(clients):
        means[row], counts[row] = on_classes(everyone[client], pooled.classes)
    names = outcome.dataset.class_names
    table = {
        "clients": clients,
        "classes": names[pooled.classes],
        "means": means,
        "counts": counts,
        "base_classes": names[base.classes],
        "base_means": base.means.astype(np.float32),
        "base_counts": base.counts,
    }
    if everyone[0].clusters is not None:
        table |= _by_domain(outcome, [everyone[client].clusters or pooled for client in clients])
    if moments := outcome.references.space.moments:
        for part in ("", "base_"):
            table[f"{part}means"], variances = moments.split(table[f"{part}means"])
            variances[table[f"{part}counts"] == 0] = 0
            table[f"{part}variances"] = variances.astype(np.float32)
    space = outcome.references.space
    return (
        _in_users_units(table, space.scaling) if space.scaling and not space.projection else table
    )


def _in_users_units(table: Columns, scaling: Scaling) -> Columns:
    for name in table:
        if name.endswith("means"):
            is_known = table[name.replace("means", "counts")][..., None] > 0
            table[name] = np.where(is_known, scaling.undone(table[name]), np.float32(0))
        elif name.endswith("variances"):
            table[name] = (table[name] * np.square(scaling.deviation)).astype(np.float32)
    return table


def _by_domain(outcome: Outcome, tables: list[Prototypes]) -> Columns:
    names, classes = outcome.dataset.domain_names, outcome.pooled.classes
    cells = (outcome.dataset.field_classes * np.arange(len(names))[:, None] + classes).ravel()
    means, counts = zip(*(on_classes(table, cells) for table in tables), strict=True)
    shape = len(tables), len(names), len(classes)
    return {
        "domains": np.array(names),
        "domain_means": np.array(means, np.float32).reshape(*shape, outcome.pooled.means.shape[1]),
        "domain_counts": np.reshape(counts, shape),
    }


def _spread(outcome: Outcome) -> Columns:
    times, known, held = (np.array(each) for each in zip(*outcome.ascent.spread, strict=True))
    classes = outcome.pooled.classes
    return {
        "times": times,
        "classes": outcome.dataset.class_names[classes],
        "known": known[:, classes].astype(np.float32),
        "held": held[:, classes].astype(np.float32),
    }
