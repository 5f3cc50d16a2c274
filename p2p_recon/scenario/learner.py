"""The keys of `learner`: what a client does with the examples that it sees."""

from typing import Literal, NamedTuple, TypeAlias

from pydantic import Field

from p2p_recon.scenario.fields import Duration, Section, typed

HeadName: TypeAlias = Literal[
    "nearest-mean", "cosine", "shared-covariance", "scatter", "class-variance"
]

OML_RATE, OML_OUTPUTS = 0.03, 1000


class Method(NamedTuple):
    protocols: tuple[str, ...] = ()
    """Those that can carry it, with its default first. Empty for any."""
    loss: str | None = None
    """The pretraining that it has by default."""
    keys: tuple[str, ...] = ()
    """Those of `learner` that it reads."""


_TRAINING = ("epochs", "batch", "learning_rate", "weight_decay", "training_time_us", "wait_us")
METHODS = {
    "prototypes": Method(),
    "stored": Method(("central", "ledger", "flood")),
    "squared-step": Method(("central",)),
    "icarl": Method(("central",), "classification", (*_TRAINING, "exemplars", "server_steps")),
    "lower": Method(("central",), "classification", _TRAINING),
    "upper": Method(("isolated",), "classification"),
    "oml": Method(("isolated",), "oml", ("learning_rate",)),
}


class Learner(Section):
    name: Literal["prototypes", "stored", "squared-step", "icarl", "lower", "upper", "oml"] = Field(
        default="prototypes",
        description="One of the [learners](learners.md). The others are its baselines.",
    )
    epochs: int | None = Field(
        default=None,
        ge=1,
        le=10_000,
        description="Of a client on a mission; `null` is 30 for `icarl`, 50 for `lower`.",
    )
    batch: int = Field(default=64, ge=2, le=65_536, description="Images in a step of SGD.")
    learning_rate: float | None = Field(
        default=None, gt=0, le=10, description="SGD's; `null` is 0.01, or 0.03 for `oml`."
    )
    weight_decay: float = Field(default=1e-3, ge=0, le=1, description="The L2 penalty.")
    exemplars: int = Field(
        default=4000, ge=1, description="Images that `icarl` keeps, shared evenly among classes."
    )
    server_steps: int = Field(
        default=50, ge=0, le=10**6, description="Of `icarl`'s aggregator, after each average."
    )
    training_time_us: Duration = Field(
        default=typed("0s"),
        alias="training_time",
        description="The simulated time from a mission until its weights are ready to send.",
    )
    wait_us: Duration = Field(
        default=typed("30s"),
        alias="wait",
        description="How long after one client's weights the aggregator waits for the others'.",
    )
