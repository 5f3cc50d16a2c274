"""The keys of `backbone`: the network, and how it is pretrained."""

import re
from typing import Annotated, Any, Literal, Self

import xxhash
from pydantic import BeforeValidator, Field, field_validator, model_validator

from p2p_recon.core.errors import suggest
from p2p_recon.scenario.fields import Fraction, KeyProblemError, Section, Seed

CONV4_WIDTH, CONV4_STRIDE = 64, 16
CONV3_WIDTH, RESNET_WIDTH = 128, 512
TIMM, TORCHVISION, PYTHON = "timm/", "torchvision/", "python:"
PRETRAINED_SIDE = 224
_USUAL_PRETRAINED_WIDTH = 2048
_OURS = ("conv4", "conv3", "resnet18")
MAX_SIDE = 1024
HEAD = "head."
"""Before the names of the linear head's weights, which a classification loss leaves."""


class Pretraining(Section):
    loss: Literal["prototypical", "classification", "oml"] = Field(
        default="prototypical",
        description="The paper's; a linear head's over all base classes, which learns "
        "mini-ImageNet far sooner; or [OML's](learners.md#oml).",
    )
    episodes: int = Field(
        default=300,
        ge=0,
        le=10**7,
        description="Steps of the optimiser. More give a better backbone; 0 keeps random weights.",
    )
    classes: int = Field(default=20, ge=2, description="Base classes in an episode.")
    min_shots: int = Field(
        default=1, ge=1, description="Least support examples a class, and least query examples."
    )
    max_shots: int = Field(
        default=5,
        ge=1,
        description="Most of each. Equal to `min_shots`, k-shot augmentation is off.",
    )
    batch: int | None = Field(
        default=None,
        ge=2,
        le=65_536,
        description="With `classification`: a step takes so many shuffled images, not an episode.",
    )
    first_classes: int | None = Field(
        default=None, ge=2, description="Pretrain on only so many base classes; `null` takes all."
    )
    augment: Literal["none", "photos", "drawings"] = Field(
        default="none",
        description="`photos` are cropped and mirrored; `drawings` are turned, sheared and moved.",
    )
    crop: int | None = Field(
        default=None,
        ge=CONV4_STRIDE,
        le=MAX_SIDE,
        description="The side of the augmented images. Smaller ones train faster.",
    )
    dropout: Annotated[Fraction, Field(lt=1)] = Field(
        default=0.2, description="Dropout on the embedding."
    )
    optimiser: Literal["adam", "sgd"] = Field(
        default="adam", description="`sgd` has Nesterov momentum of 0.9."
    )
    learning_rate: float = Field(default=1e-3, gt=0, le=1, description="The highest rate.")
    weight_decay: float = Field(default=0.0, ge=0, le=1, description="The L2 penalty.")
    schedule: Literal["halves", "tenths", "cosine"] = Field(
        default="halves",
        description="The rate falls in steps, or warms up and then falls along a cosine to 0.",
    )
    halve_every: int = Field(
        default=2000, ge=1, description="Episodes between falls, by `halves` or by `tenths`."
    )
    seed: Seed = Field(
        default=0, description="Apart from the run's seed, so that runs share a backbone."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_shots < self.min_shots:
            raise KeyProblemError(
                "max_shots", f"{self.max_shots} is less than min_shots, {self.min_shots}"
            )
        if self.batch and self.loss != "classification":
            raise KeyProblemError("batch", f"the {self.loss} loss needs episodes; leave it out")
        if self.crop and self.augment == "none":
            raise KeyProblemError("crop", "needs augment: photos or drawings")
        return self


class Backbone(Section):
    name: str = Field(
        default="conv4",
        description="`conv4`, `conv3` or `resnet18`, from random weights; or a frozen, "
        "[pretrained](data.md#backbones) `torchvision/NAME`, `timm/NAME` or Hugging Face "
        "`OWNER/NAME`. Unused with an `.npz` source.",
    )
    weights: str | None = Field(
        default=None,
        min_length=1,
        description="A `.safetensors` file for that network, in place of pretraining or of the "
        "download. For a Hugging Face model, its folder.",
    )
    preprocessing: Literal["library", "square"] = Field(
        default="library",
        description="Of a pretrained model. `library` [resizes and crops](data.md#preprocessing) "
        "as its own library does; `square` takes each image's middle square.",
    )
    module: Any = Field(
        default=None, exclude=True, description="From Python: any `nn.Module`, in place of a name."
    )
    last_channels: int = Field(
        default=CONV4_WIDTH, ge=1, le=4096, description="Of conv4's fourth block."
    )
    pooled: bool = Field(
        default=False, description="Average conv4's last map, for one number a channel."
    )
    pretraining: Pretraining = Pretraining()

    @model_validator(mode="before")
    @classmethod
    def _name_the_module(cls, given: Any) -> Any:
        if not isinstance(given, dict) or (module := given.get("module")) is None:
            return given
        if not hasattr(module, "state_dict") or isinstance(module, type):
            raise KeyProblemError("module", "must be an instance of nn.Module, given from Python")
        return given | {"name": f"{PYTHON}{type(module).__name__}-{_digest_of(module)}"}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in _OURS and not re.fullmatch(rf"\w[\w.-]*/\w[\w.-]*|{PYTHON}.+", name):
            others = f"{TORCHVISION}resnet50", f"{TIMM}resnet18.a1_in1k", "facebook/dinov2-small"
            hint = suggest(name, (*_OURS, *others))
            saved = ", or any such OWNER/NAME. A saved model's path goes in backbone.weights" * (
                "/" in name
            )
            raise ValueError(f"must be a backbone's name; {hint}{saved}")
        return name

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name != "conv4" and self.last_channels != CONV4_WIDTH:
            raise KeyProblemError("last_channels", f"is conv4's, and not {self.name}'s")
        return self

    @property
    def is_frozen(self) -> bool:
        return self.name not in _OURS

    @property
    def is_from_library(self) -> bool:
        """Whether torchvision, timm or transformers has it."""
        return self.is_frozen and not self.name.startswith(PYTHON)

    @property
    def is_pretrained_here(self) -> bool:
        return not self.is_frozen and self.weights is None

    def dimension(self, side: int) -> int:
        """Of a square image's embedding. For a frozen one it is a guess, to spare loading it."""
        if self.name != "conv4":
            return {"conv3": CONV3_WIDTH, "resnet18": RESNET_WIDTH}.get(
                self.name, _USUAL_PRETRAINED_WIDTH
            )
        return self.last_channels * (1 if self.pooled else (side // CONV4_STRIDE) ** 2)


def _digest_of(module: Any) -> str:
    """Of its layers and weights, so that a sweep or a checkpoint can tell it from another."""
    hasher = xxhash.xxh3_64(re.sub(r" at 0x\w+", "", repr(module)).encode())
    for tensor in module.state_dict().values():
        if hasattr(tensor, "numpy"):
            hasher.update(tensor.detach().cpu().float().numpy().tobytes())
    return hasher.hexdigest()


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
