"""The auxiliary head: the chance that an input is from its model's task, and not a decoy.

It is a `Classifier` with one row. It has no weights of its own if it shares the model's layers.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from torch.nn import functional

from p2p_recon.basics.arrays import Floats
from p2p_recon.gradient.classifier import Classifier

MOST_FITTED = 500
_ITERATIONS = 30
_DOUBT = -2.0
"""The logit of a head with no example, so that its model speaks only where no other claims to."""


def new_head(like: Classifier) -> Classifier:
    """The same for every client, so that all pull the shared layers one way."""
    row = np.random.default_rng(0).uniform(-1, 1, (1, width := like.head.shape[1])) / width**0.5
    return Classifier({}, np.zeros(1, np.int64), row.astype(np.float32), np.zeros(1, np.int64))


def binary_loss(own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """From logits. The two sides count the same, whatever their sizes."""
    return (functional.softplus(-own).mean() + functional.softplus(other).mean()) / 2


def doubtful(head: Classifier) -> Classifier:
    row = np.zeros_like(head.head)
    row[0, -1] = _DOUBT
    return replace(head, head=row)


def refitted(head: Classifier, own: Floats, decoys: Floats) -> Classifier:
    """Logistic regression on features, with a penalty that fades as examples grow."""
    signed = np.pad(np.vstack([own, decoys]), ((0, 0), (0, 1)), constant_values=1).astype(float)
    signed[len(own) :] *= -1
    penalty = np.append(np.full(own.shape[1], 1 / len(own)), 0)

    def loss_and_slope(row: Floats) -> tuple[float, Floats]:
        margins = signed @ row
        loss = float(penalty @ np.square(row) - log_expit(margins).mean())
        return loss, 2 * penalty * row - expit(-margins) @ signed / len(signed)

    start, options = head.head[0].astype(float), {"maxiter": _ITERATIONS}
    found = minimize(loss_and_slope, start, method="L-BFGS-B", jac=True, options=options)  # type: ignore[call-overload]
    return replace(head, head=found.x[None].astype(np.float32))
