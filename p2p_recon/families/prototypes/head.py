"""The `Head` interface, which classifies with a table of prototypes."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.classifier import Rule
from p2p_recon.core.plugins import Plugin, name_of
from p2p_recon.core.scoring import Answers, Queries
from p2p_recon.data.space import Moments
from p2p_recon.families.prototypes.distances import Directions
from p2p_recon.families.prototypes.table import Prototypes


class HeadSetup(NamedTuple):
    """This holds what a head knows before deployment."""

    queries: Floats
    """These are the test set's embeddings, one per row."""
    examples: Floats
    """These are the base classes' training embeddings, of which there may be none."""
    labels: Integers
    """These are the classes of `examples`."""
    base: Prototypes
    """These are the base classes' prototypes, which compete with the field classes'."""
    moments: Moments | None = None
    """This is set if the examples and the tables carry second moments. The queries never do."""
    wants_logits: bool = False
    changes_little: bool = False
    """If true, tables are evaluated so often that few rows change in between."""
    options: Any = None


class Head(Plugin):
    """A head assigns each test embedding to a class, given a table of prototypes.

    One head serves every client and both references, so it keeps nothing of any table.
    """

    setup: HeadSetup
    reads_contributions: ClassVar[bool] = False
    """If true, tables come with their `contributions` wherever a protocol keeps those."""
    reads_residuals: ClassVar[bool] = False
    """If true, the references' tables come with their `residuals`."""
    reads_scatter: ClassVar[bool] = False
    """If true, protocols with the trait `scatter` share that matrix, and tables come with it."""
    has_plain_rule: ClassVar[bool] = False
    """If true, the nearest prototype wins, so a run needs to store no `rule`."""

    @abstractmethod
    def classify(self, field: Prototypes) -> Answers:
        """Classify `setup.queries`, given what a client knows of the field classes."""

    def rule(self, field: Prototypes) -> Rule | None:
        """Return the same classifier in a form that a run can store, which `predict` needs."""
        return None

    def _directions(self, field: Prototypes) -> Directions | None:
        """Return what tells unknown inputs better than the distance to a prototype, if anything."""
        return None

    def prepare(self, tables: Collection[Prototypes]) -> None:
        """Do at once any work that classifying with each of these tables would repeat."""

    @classmethod
    def conflicts(cls, scenario: Any) -> Iterator[tuple[str, str]]:
        """Give each scenario key that it can't work with, and the reason."""
        gossip, is_private, name = scenario.gossip, scenario.privacy.is_on, name_of(scenario.head)
        if is_private and gossip.variance:
            cause = "can't be used with privacy, since it tells more than a mean does"
            yield "gossip.variance", cause
        for key, is_set, reason in (
            ("privacy", is_private, "it doesn't cover the scatter matrix"),
            ("gossip.variance", gossip.variance, "the scatter matrix has the variances"),
            ("gossip.merge", gossip.merge == "robust", "the scatter matrix isn't robust"),
        ):
            if is_set and cls.reads_scatter:
                yield key, f"can't be used with the head {name}, since {reason}"

    @classmethod
    def data_problem(cls, base_labels: Integers, dimension: int) -> str | None:
        """Say why the head can't work with these base examples, if it can't."""
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class HeadQueries(Queries):
    """These are the test examples, with the head that can classify them."""

    head: Head

    def classify(self, table: Prototypes) -> Answers:
        """Return what the scenario's head answers with this table."""
        return self.checked(self.head.classify(table), self.head, "classify")
