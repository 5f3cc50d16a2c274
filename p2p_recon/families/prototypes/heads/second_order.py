"""The heads `lda` and `ridge`, which read class means, counts and one scatter matrix.

Both measure each feature in its deviation within classes, and solve with that matrix shrunk towards
a sphere. Its Cholesky factor is worked out once for each distinct matrix, whichever clients and
evaluations share it.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field
from scipy.linalg import lapack

from p2p_recon.core.arrays import Floats
from p2p_recon.core.classifier import Rule
from p2p_recon.core.errors import RunError
from p2p_recon.core.plugins import Traits, option
from p2p_recon.core.scoring import UNKNOWN, Answers
from p2p_recon.data.space import centre_of
from p2p_recon.families.prototypes.head import Directions, HeadSetup
from p2p_recon.families.prototypes.heads.covariance import (
    CovarianceHead,
    Scaling,
    ScalingOptions,
    logits_of,
)
from p2p_recon.families.prototypes.scatter import ScatterMatrix
from p2p_recon.families.prototypes.table import Prototypes

LEAST_SHRINKAGE, _EXAMPLES_A_DIMENSION = 0.01, 2
_MOST_REMEMBERED_BYTES, _ROUNDING = 512_000_000, 1e-12


def auto_shrinkage(dimension: int, freedom: int) -> float:
    """Return the sphere's share, which counts for two examples for each dimension."""
    weight = _EXAMPLES_A_DIMENSION * dimension
    return max(LEAST_SHRINKAGE, weight / (weight + freedom))


class _Factor(NamedTuple):
    """This is the Cholesky factor of the shrunk covariance of the scaled features."""

    upper: Floats
    share: float
    """This share of that covariance is the sphere's."""
    scales: Floats

    def solve(self, rows: Floats) -> Floats:
        """Multiply each scaled row by the inverse of the covariance."""
        solved: Floats = lapack.dpotrs(self.upper, rows.T)[0].T if len(rows) else rows
        return solved


def _of_length_one(rows: Floats) -> Floats:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    scaled: Floats = rows / np.where(lengths > 0, lengths, 1)
    return scaled


class _SecondOrderHead(CovarianceHead):
    """This linear head pools the field classes' scatter with that of any competing base classes."""

    traits, reads_scatter = Traits(needs=("scatter", "batch means")), True

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup._replace(queries=setup.queries[:0], examples=setup.examples[:0]))
        self._centre = centre_of(setup.queries)
        self._queries = (setup.queries - self._centre).astype(np.float32)
        self._dimension = dimension = setup.queries.shape[1]
        classes = (setup.examples[setup.labels == label] for label in setup.base.classes)
        base = ScatterMatrix.of_classes(classes, dimension)
        self._base_matrix, self._base_freedom = base.matrix(), base.freedom
        self._scaling = Scaling(setup)
        self._factors: dict[bytes, _Factor] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_factors": {}}

    def classify(self, field: Prototypes) -> Answers:
        if not len(field.classes) + len(self.setup.base.classes):
            return np.full(len(self._queries), UNKNOWN)
        logits = logits_of(self._queries, self.rule(field))
        return logits if self.setup.wants_logits else logits.classes[logits.values.argmax(axis=1)]

    def rule(self, field: Prototypes) -> Rule:
        return self._rule(*self._table_and_factor(field))

    def _directions(self, field: Prototypes) -> Directions | None:
        """Return each class's discriminant, as seen from the middle of the classes' means."""
        table, factor = self._table_and_factor(field)
        centre = centre_of(table.means)
        weights = factor.solve((table.means - centre) * factor.scales)
        return Directions(centre, _of_length_one(weights), factor.scales) if weights.any() else None

    def _table_and_factor(self, field: Prototypes) -> tuple[Prototypes, _Factor]:
        if field.scatter is None and len(field.classes):
            raise RunError("this head needs tables with their scatter, but a peer's had none")
        scatter = field.scatter or ScatterMatrix.of_classes([], self._dimension)
        found = self._factors.pop(scatter.key, None) or self._factorised(scatter)
        while len(self._factors) * found.upper.nbytes > _MOST_REMEMBERED_BYTES:
            del self._factors[next(iter(self._factors))]
        self._factors[scatter.key] = found
        table = self.setup.base.joined(field)
        return table, found._replace(scales=self._scaling.completed(found.scales, table.means))

    def _factorised(self, scatter: ScatterMatrix) -> _Factor:
        matrix, freedom = scatter.matrix(), scatter.freedom + self._base_freedom
        matrix = matrix + self._base_matrix if self._base_freedom else matrix
        covariance = matrix / max(1, freedom)
        scales = self._scaling.of_variances(covariance.diagonal())
        covariance = self._scaling.applied(covariance, scales)
        if freedom <= 0 or (variance := np.trace(covariance) / self._dimension) <= 0:
            return _Factor(np.eye(self._dimension), 0.0, scales)
        share = self._shrinkage(freedom, variance)
        shrunk = (1 - share) * covariance
        shrunk.flat[:: len(shrunk) + 1] += share * variance
        upper, failure = lapack.dpotrf(shrunk.T, clean=False, overwrite_a=True)
        if failure:  # Subtracting a patch that a codec has rounded can leave a negative variance.
            variances, axes = np.linalg.eigh(covariance)
            variances = (1 - share) * variances.clip(0) + max(share, _ROUNDING) * variance
            upper = np.linalg.qr(np.sqrt(variances)[:, None] * axes.T, mode="r")
        return _Factor(upper, share, scales)

    @abstractmethod
    def _shrinkage(self, freedom: int, variance: float) -> float: ...

    @abstractmethod
    def _rule(self, table: Prototypes, factor: _Factor) -> Rule: ...


class Lda(_SecondOrderHead):
    """This head is linear discriminant analysis, with every class equally likely."""

    @dataclass(frozen=True)
    class Options(ScalingOptions):
        shrinkage: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] = option(
            "auto", "The share of the covariance that is replaced by a sphere."
        )

    def _shrinkage(self, freedom: int, variance: float) -> float:
        given = self.setup.options.shrinkage
        return auto_shrinkage(self._dimension, freedom) if given == "auto" else float(given)

    def _rule(self, table: Prototypes, factor: _Factor) -> Rule:
        means = table.means - self._centre
        weights = factor.solve(means * factor.scales) * factor.scales
        return Rule.linear(table.classes, means, weights, self._centre)


class Ridge(_SecondOrderHead):
    """This head is ridge regression on one-hot labels, with weights of length 1 (Fed3R)."""

    @dataclass(frozen=True)
    class Options(ScalingOptions):
        penalty: Annotated[float, Field(gt=0, le=1e12)] | Literal["auto"] = option(
            "auto", "The λ that is added to the diagonal of the second moments."
        )

    def _shrinkage(self, freedom: int, variance: float) -> float:
        if (penalty := self.setup.options.penalty) == "auto":
            return auto_shrinkage(self._dimension, freedom)
        return float(penalty / (penalty + freedom * variance))

    def _rule(self, table: Prototypes, factor: _Factor) -> Rule:
        # The second moments are the scatter plus a term for each class, which is Woodbury's case.
        # The scatter is scaled to the counts, since it may be of other examples than the means are.
        counts = np.maximum(table.counts, 1)
        scale = max(1, counts.sum() - len(counts)) / (1 - factor.share)
        solved = factor.solve(means := table.means * factor.scales)
        weights = np.linalg.solve(solved @ means.T + np.diag(scale / counts), solved)
        weights = _of_length_one(weights) * factor.scales
        return Rule(table.classes, weights, weights @ self._centre, self._centre)
