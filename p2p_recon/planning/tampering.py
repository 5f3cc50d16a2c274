"""What faulty clients make of their missions, before any protocol has a say."""

from collections.abc import Callable

import numpy as np

from p2p_recon.basics.arrays import Floats
from p2p_recon.basics.errors import InputError
from p2p_recon.basics.streams import derive_seed
from p2p_recon.data.missions import MAX_OBSERVATIONS
from p2p_recon.planning.plan import Plan
from p2p_recon.planning.sightings import Sighting, Sightings


def tampered(sightings: Sightings, plan: Plan, classes: int, vectors: Floats) -> Sightings:
    """Faults act in the scenario's order. `vectors` are every row's, and set the noise's scale."""
    sightings, seed = dict(sightings), plan.scenario.seed
    for number, (fault, (start_us, end_us), spans_of, _) in enumerate(plan.outages.incidents):
        if fault.kind == "wrong_labels":
            change = _wrong_labels(fault.share or 0, classes)
        elif fault.kind == "noisy_vectors":
            change = _noisy_vectors((fault.factor or 0) * np.sqrt(vectors.var(axis=0).mean()))
        elif fault.kind == "inflated_counts":
            own = (each for client in spans_of for each in sightings.get(client, ()))
            if (fault.factor or 1) * sum(len(each.ids) for each in own) > MAX_OBSERVATIONS:
                cause = f"inflated_counts would pass the limit of {MAX_OBSERVATIONS:,} observations"
                raise InputError(cause, key="faults")
            change = _inflated_counts(fault.factor or 1)
        elif fault.kind == "other_backbone":
            change = _other_backbone
        else:
            continue
        for client in spans_of.keys() & sightings.keys():
            sightings[client] = [
                change(each, np.random.default_rng(derive_seed(seed, "fault", number, client, at)))
                if start_us <= each.time_us < end_us
                else each
                for at, each in enumerate(sightings[client])
            ]
    return sightings


_Change = Callable[[Sighting, np.random.Generator], Sighting]


def _wrong_labels(share: float, classes: int) -> _Change:
    """Each class is taken for the next, so the faulty clients agree with each other."""

    def change(seen: Sighting, luck: np.random.Generator) -> Sighting:
        return seen._replace(
            classes=(seen.classes + (luck.random(len(seen.ids)) < share)) % classes
        )

    return change


def _noisy_vectors(deviation: float) -> _Change:
    """The examples of a class share one offset, which their mean therefore keeps."""

    def change(seen: Sighting, luck: np.random.Generator) -> Sighting:
        present, rows = np.unique(seen.classes, return_inverse=True)
        offsets = luck.normal(0, deviation, (len(present), seen.inputs.shape[1]))
        return seen._replace(inputs=(seen.inputs + offsets[rows]).astype(np.float32))

    return change


def _inflated_counts(factor: float) -> _Change:
    """A count is a number of ids, so the client invents ids for copies of its examples."""

    def change(seen: Sighting, luck: np.random.Generator) -> Sighting:
        rows = np.resize(np.arange(len(seen.ids)), round(factor * len(seen.ids)))
        invented = luck.bit_generator.random_raw(len(rows) - len(seen.ids))
        ids = np.concatenate([seen.ids, invented])
        return seen._replace(classes=seen.classes[rows], ids=ids, inputs=seen.inputs[rows])

    return change


def _other_backbone(seen: Sighting, luck: np.random.Generator) -> Sighting:
    """As good a backbone, whose axes mean other things."""
    return seen._replace(inputs=np.roll(seen.inputs, 1, axis=1))
