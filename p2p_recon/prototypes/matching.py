"""Whether a task is from a domain that is known already: pFedDIL's rule, and a ρ for prototypes."""

from collections.abc import Mapping

import numpy as np

from p2p_recon.basics.arrays import Floats, Integers
from p2p_recon.prototypes.means import Prototypes


def selected(matches: Mapping[int, float], threshold: float) -> int | None:
    """The best match, or None to add one. Rounding can make a ρ of 1, so λ = 1 always adds."""
    best = max(matches, key=matches.__getitem__, default=None)
    return best if best is not None and threshold <= matches[best] and threshold < 1 else None


def overlap(labels: Integers, embeddings: Floats, known: Prototypes) -> float:
    """Twice the share of examples that lie nearer their class's known prototype than their own.

    For Gaussians that is the overlap of the two densities: about 1 in one domain, and towards 0 as
    they part. An example's own prototype leaves it out, and each squared distance is less what the
    noise of its mean adds. It is 0 if no known class has two examples.
    """
    own = Prototypes.of_examples(labels, embeddings)
    rows = own.classes.searchsorted(labels)
    is_judged = (own.counts[rows] > 1) & np.isin(labels, known.classes)
    if not is_judged.any():
        return 0.0
    examples, rows, theirs = (
        embeddings[is_judged],
        rows[is_judged],
        known.classes.searchsorted(labels[is_judged]),
    )
    counts, to_own = own.counts[rows], np.square(examples - own.means[rows]).sum(axis=1)
    spread = (to_own * counts / (counts - 1)).mean()
    to_own = to_own * np.square(counts / (counts - 1)) - spread / (counts - 1)
    to_theirs = (
        np.square(examples - known.means[theirs]).sum(axis=1) - spread / known.counts[theirs]
    )
    return min(1.0, 2 * float(np.mean(to_theirs <= to_own)))
