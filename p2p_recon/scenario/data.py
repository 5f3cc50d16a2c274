"""The keys of `data`: the source, and how it is split."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from p2p_recon.scenario.backbone import CONV4_STRIDE, MAX_SIDE
from p2p_recon.scenario.fields import Fraction, KeyProblemError, Section

SOURCE_KEY = "data.source"
DOMAIN_SOURCES = ("digits", "office31", "domainnet")
NAMED_SOURCES = ("glyphs", "omniglot", "mini-imagenet", *DOMAIN_SOURCES)
MAX_STAGES = 100
TEST_SHARE = 0.2


def names_images(source: str) -> bool:
    """Whether a source is the path of a user's images."""
    return source not in NAMED_SOURCES and not source.lower().endswith(".npz")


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
        description="`glyphs` (rendered), `omniglot`, `mini-imagenet`, or a path: "
        "[your images](own-data.md), in a folder, a zip or a CSV file, or an `.npz` of embeddings. "
        "With [domains](domains.md#data), also `digits`, `office31` or `domainnet`.",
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
        description="Of a path: the last share of each class, in place of `test_per_class`. With "
        "domains it is 20% if neither is given.",
    )
    unreadable: Literal["refuse", "skip"] = Field(
        default="refuse",
        description="Of a path: whether an image that can't be read ends the run, or is named "
        "and left out.",
    )
    ids: Literal["content", "perceptual"] = Field(
        default="content",
        description="Of your images. With [`perceptual`](own-data.md#copies), a resized or "
        "recompressed copy is the same example too.",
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
        description="The side in pixels. `null` is a pretrained model's own; or else 84, but 28 "
        "for Omniglot, 32 for digits, 128 for folders of domains, and 224 for a module from "
        "Python.",
    )
    white_level: Annotated[float, Field(gt=0)] | Literal["per-image"] | None = Field(
        default=None,
        description="The level that is white in grey images of [over 8 bits](own-data.md#images); "
        "`null` is 65535, or 1 for floats.",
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
            if self.validation:
                raise KeyProblemError("validation", "applies only with data.domains")
            if self.test_share and self.source in NAMED_SOURCES:
                raise KeyProblemError("test_share", "applies only to a path, or with data.domains")
            if self.source in DOMAIN_SOURCES:
                raise KeyProblemError("domains", f"can't be null for {self.source}")
        elif self.source in ("omniglot", "mini-imagenet"):
            others = ", ".join(("glyphs", *DOMAIN_SOURCES))
            raise KeyProblemError("source", f"has no domains; try {others} or a folder")
        elif self.hold_out:
            raise KeyProblemError("hold_out", "domains have no base classes; use data.validation")
        if self.ids == "perceptual" and (self.domains or not names_images(self.source)):
            raise KeyProblemError("ids", "perceptual is for your own images, without domains")
        if self.image_size and (self.source == "glyphs" or self.has_embeddings):
            raise KeyProblemError("image_size", f"{self.source} can't be resized")
        return self

    @property
    def has_embeddings(self) -> bool:
        return self.source.lower().endswith(".npz")

    @property
    def has_image_files(self) -> bool:
        """Whether the images come in any size, as a user's do."""
        return names_images(self.source) or self.source in ("office31", "domainnet")

    @property
    def is_table(self) -> bool:
        return self.domains is None and self.source.lower().endswith((".csv", ".tsv", ".txt"))
