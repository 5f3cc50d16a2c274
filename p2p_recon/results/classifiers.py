"""classifiers.safetensors: what `predict` needs beside the prototypes."""

import numpy as np

from p2p_recon.basics.arrays import Integers
from p2p_recon.basics.cache import Arrays
from p2p_recon.prototypes.rule import Rule, nearest_distances
from p2p_recon.results.outcome import Outcome

_MOST_CALIBRATING = 10_000


def classifier_arrays(outcome: Outcome, clients: Integers) -> Arrays:
    """Clients with one table have one rule. The nearest mean's follows from the prototypes."""
    references, dataset = outcome.references, outcome.dataset
    base, dimension = references.base, references.dimension
    tested = np.flatnonzero(dataset.is_test & (dataset.labels >= dataset.field_classes))
    queries = references.vectors[tested[:: 1 + len(tested) // _MOST_CALIBRATING], :dimension]
    means = base.means[:, :dimension]
    distances = nearest_distances(queries, means) if len(tested) else np.empty(0)
    arrays: Arrays = {"base_distances": np.sort(distances).astype(np.float32)}
    tables = [outcome.client_prototypes[client] for client in clients]
    if outcome.plan.scenario.head == "nearest-mean" and tables[0]._by_domain is None:
        return arrays

    number_of = {table: number for number, table in enumerate(dict.fromkeys(tables))}
    arrays["rule_of"] = np.array([number_of[table] for table in tables])
    stored = np.append(outcome.pooled.classes, base.classes)
    for table, number in number_of.items():
        rule = references.exam.head.rule(table._by_domain or table)
        labels = rule.classes % len(dataset.class_names)
        rows = np.isin(labels, stored)  # A wrong label can be one that nobody has seen.
        arrays |= {
            f"{number}.classes": stored.searchsorted(labels[rows]),
            f"{number}.weights": np.ascontiguousarray(rule.weights[rows], np.float32),
            f"{number}.biases": rule.biases[rows].astype(np.float64),
            "centre": np.ascontiguousarray(rule.centre),
        }
    return arrays


def stored_rule(arrays: Arrays, row: int) -> Rule | None:
    """Its classes number prototypes.npz's `classes` and then its `base_classes`."""
    if "rule_of" not in arrays:
        return None
    number = arrays["rule_of"][row]
    classes, weights, biases = (arrays[f"{number}.{part}"] for part in Rule._fields[:3])
    return Rule(classes, weights, biases, arrays["centre"])
