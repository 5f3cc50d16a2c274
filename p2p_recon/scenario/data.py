"""The keys of `data`: the source, and how it is split."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from p2p_recon.scenario.backbone import CONV4_STRIDE, MAX_SIDE
from p2p_recon.scenario.fields import Fraction, KeyProblemError, Section

DOMAIN_SOURCES = ("digits", "office31", "domainnet")
NAMED_SOURCES = ("glyphs", "omniglot", "mini-imagenet", *DOMAIN_SOURCES)
MAX_STAGES = 100
TEST_SHARE = 0.2


def as_sequence(given: object) -> tuple[str, ...]:
    """Of domains' names. YAML reads a year as a number."""
    if not isinstance(given, list | tuple) or not 0 < len(given) <= MAX_STAGES:
        raise ValueError(f"must be a list of 1 to {MAX_STAGES} domains, such as [mnist, svhn]")
    if not all(type(name) in (str, int) for name in given):
        raise ValueError("must hold names; put one that YAML reads as anything else in quotes")
    return tuple(map(str, given))


def _as_domains(given: object) -> object:
    return given if given is None or given == "all" else as_sequence(given)


class Data(Section):
    source: str = Field(
        default="glyphs",
        min_length=1,
        description="`glyphs` (rendered), `omniglot`, `mini-imagenet`, or the path of an `.npz` "
        "of embeddings. With [domains](domains.md#data), also `digits`, `office31`, `domainnet`, "
        "or a folder or zip of images.",
    )
    domains: Annotated[tuple[str, ...] | Literal["all"] | None, BeforeValidator(_as_domains)] = (
        Field(
            default=None,
            description="The [domains](domains.md) that clients meet, in order, or `all`. With "
            "`null` they meet new classes instead.",
        )
    )
    base_classes: int = Field(
        default=20,
        ge=0,
        description="Of a path: the first classes in sorted order, known from the start.",
    )
    test_per_class: int = Field(
        default=20, ge=0, description="Of a path: the last rows of each class, kept for testing."
    )
    test_share: Annotated[Fraction, Field(lt=1)] | None = Field(
        default=None,
        description="With domains: the last share of each class, in place of `test_per_class`. It "
        "is 20% if neither is given.",
    )
    field_classes: int | None = Field(
        default=None, ge=1, description="Use only the first so many field classes; `null` uses all."
    )
    field_examples: int | None = Field(
        default=None, ge=1, description="Likewise, of each field class's training examples."
    )
    test_examples: int | None = Field(
        default=None, ge=1, description="Likewise, of every class's test examples."
    )
    split: Literal["halves", "standard"] = Field(
        default="halves",
        description="Of mini-ImageNet. `standard` has its train classes for base, and its test "
        "classes for field.",
    )
    image_size: int | None = Field(
        default=None,
        ge=CONV4_STRIDE,
        le=MAX_SIDE,
        description="The side in pixels; `null` is 84 for mini-ImageNet, 28 for Omniglot, 32 for "
        "digits, and 128 for folders of domains.",
    )
    hold_out: int = Field(
        default=0,
        ge=0,
        description="For [tuning](data.md#tuning): so many base classes stand in for the field.",
    )
    validation: Annotated[Fraction, Field(lt=1)] = Field(
        default=0.0,
        description="For tuning with domains: this share of the training examples stands in for "
        "the test examples.",
    )

    @model_validator(mode="after")
    def _check_source_has_keys(self) -> Self:
        if self.split != "halves" and self.source != "mini-imagenet":
            raise KeyProblemError("split", "only mini-imagenet has two splits")
        if self.domains is None:
            for key in ("test_share", "validation"):
                if getattr(self, key):
                    raise KeyProblemError(key, "applies only with data.domains")
            if self.source in DOMAIN_SOURCES:
                raise KeyProblemError("domains", f"can't be null for {self.source}")
        elif self.source in ("omniglot", "mini-imagenet"):
            others = ", ".join(("glyphs", *DOMAIN_SOURCES))
            raise KeyProblemError("source", f"has no domains; try {others} or a folder")
        elif self.hold_out:
            raise KeyProblemError("hold_out", "domains have no base classes; use data.validation")
        is_resized = self.source in ("mini-imagenet", "omniglot") or self.domains is not None
        is_fixed = self.source == "glyphs" or self.source.lower().endswith(".npz")
        if self.image_size and (is_fixed or not is_resized):
            raise KeyProblemError("image_size", f"{self.source} can't be resized")
        return self
