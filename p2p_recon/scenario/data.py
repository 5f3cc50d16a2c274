"""The keys of `backbone` and `data`: the network, its pretraining, and the data set."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

import xxhash
from pydantic import (
    BeforeValidator,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    PlainValidator,
    field_validator,
    model_validator,
)

from p2p_recon.core.errors import suggest
from p2p_recon.core.registry import PretrainingLoss
from p2p_recon.core.tasks import TASKS, LearningTask
from p2p_recon.migrations.earlier_images import PerImage
from p2p_recon.scenario.fields import Fraction, KeyProblemError, Section, Seed, as_list
from p2p_recon.scenario.formats import TEXT_TABLES, Format, format_by_name
from p2p_recon.scenario.in_memory import PYTHON as PYTHON
from p2p_recon.scenario.in_memory import InMemory as InMemory
from p2p_recon.scenario.in_memory import as_source as as_source
from p2p_recon.scenario.peeking import implied_by_source

CONV4_WIDTH, CONV4_STRIDE = 64, 16
CONV3_WIDTH = 128
TIMM, TORCHVISION = "timm/", "torchvision/"
PRETRAINED_SIDE = 224
_WIDTHS, _USUAL_PRETRAINED_WIDTH = {"conv3": CONV3_WIDTH, "resnet18": 512}, 2048
_OURS = ("conv4", *_WIDTHS)
MAX_SIDE = 1024
HEAD = "head."
"""This prefixes the names of the linear head's weights, which a classification loss leaves."""


class Pretraining(Section):
    loss: PretrainingLoss = "prototypical"
    """The pretraining loss. `prototypical` is that of Federated Reconnaissance. `classification`
    trains a linear head over all base classes, and learns mini-ImageNet far sooner. `oml`
    meta-trains for [OML](learners.md#oml).
    """
    episodes: int = Field(default=300, ge=0, le=10**7)
    """The number of optimiser steps. More give a better backbone; 0 keeps random weights."""
    classes: int = Field(default=20, ge=2)
    """The base classes per episode."""
    min_shots: int = Field(default=1, ge=1)
    """The fewest support examples, and query examples, per class in an episode."""
    max_shots: int = Field(default=5, ge=1)
    """The most support examples, and query examples, per class. Setting it to `min_shots` turns
    k-shot augmentation off.
    """
    batch: int | None = Field(default=None, ge=2, le=65_536)
    """With the `classification` loss, each step takes this many shuffled images in place of an
    episode.
    """
    first_classes: int | None = Field(default=None, ge=2)
    """Pretraining uses only this many of the base classes; `null` uses all."""
    augment: Literal["none", "photos", "drawings"] = "none"
    """The image augmentation. `photos` crops and mirrors; `drawings` turns, shears and moves."""
    crop: int | None = Field(default=None, ge=CONV4_STRIDE, le=MAX_SIDE)
    """The side of the augmented images, in pixels. Smaller ones train faster."""
    dropout: Annotated[Fraction, Field(lt=1)] = 0.2
    """The dropout rate on the embedding."""
    optimiser: Literal["adam", "sgd"] = "adam"
    """The optimiser. `sgd` has Nesterov momentum of 0.9."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """The peak learning rate."""
    weight_decay: float = Field(default=0.0, ge=0, le=1)
    """The L2 penalty."""
    schedule: Literal["halves", "tenths", "cosine"] = "halves"
    """The learning rate falls in steps with `halves` or `tenths`. With `cosine` it warms up and
    then falls to 0.
    """
    halve_every: int = Field(default=2000, ge=1)
    """The episodes between falls of the learning rate, with the schedule `halves` or `tenths`."""
    seed: Seed = 0
    """The seed of pretraining. It is separate from the run's, so that runs share a backbone."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_shots < self.min_shots:
            cause = f"{self.max_shots} is less than min_shots, {self.min_shots}"
            raise KeyProblemError("max_shots", cause)
        if self.batch and self.loss != "classification":
            raise KeyProblemError("batch", f"the {self.loss} loss needs episodes; leave it out")
        if self.crop and self.augment == "none":
            raise KeyProblemError("crop", "needs augment: photos or drawings")
        return self


class Backbone(Section):
    name: str = "conv4"
    """The network that embeds images: `conv4`, `conv3` or `resnet18`, from random weights; or a
    frozen, [pretrained](data.md#backbones) `torchvision/NAME`, `timm/NAME` or Hugging Face
    `OWNER/NAME`. It is unused with an `.npz` source.
    """
    weights: str | None = Field(default=None, min_length=1)
    """A `.safetensors` file of the backbone's weights, in place of pretraining or a download. For a
    Hugging Face model, give its folder.
    """
    preprocessing: Literal["library", "square"] = "library"  # Only stored runs have `square`.
    module: Any = Field(default=None, exclude=True)
    """Any `nn.Module`, given from Python in place of a name."""
    last_channels: int = Field(default=CONV4_WIDTH, ge=1, le=4096)
    """The number of channels in conv4's fourth block."""
    pooled: bool = False
    """Whether conv4's last feature map is averaged to one number per channel."""
    pretraining: Pretraining = Pretraining()

    @model_validator(mode="before")
    @classmethod
    def _name_the_module(cls, given: Any) -> Any:
        if not isinstance(given, dict) or (module := given.get("module")) is None:
            return given
        if not hasattr(module, "state_dict") or isinstance(module, type):
            raise KeyProblemError("module", "must be an instance of nn.Module, given from Python")
        return given | {"name": name_of_code(module)}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in _OURS and not re.fullmatch(rf"\w[\w.-]*/\w[\w.-]*|{PYTHON}.+", name):
            others = f"{TORCHVISION}resnet50", f"{TIMM}resnet18.a1_in1k", "facebook/dinov2-small"
            hint = suggest(name, (*_OURS, *others))
            if "/" in name:
                hint += ", or any such OWNER/NAME. A saved model's path goes in backbone.weights"
            raise ValueError(f"must be a backbone's name; {hint}")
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
        return self.is_frozen and not self.name.startswith(PYTHON)

    @property
    def is_pretrained_here(self) -> bool:
        return not self.is_frozen and self.weights is None

    def dimension(self, side: int) -> int:
        """Return an embedding's length. For a frozen backbone this guesses, to spare loading it."""
        if self.name != "conv4":
            return _WIDTHS.get(self.name, _USUAL_PRETRAINED_WIDTH)
        return self.last_channels * (1 if self.pooled else (side // CONV4_STRIDE) ** 2)


def holds_code(given: object) -> bool:
    """Say whether a key's value is an object from Python, or a list that has one."""
    return any(map(callable, as_list(given)))


def name_of_code(given: Any) -> Any:
    """Return what a stored scenario calls a model, a loss or an optimiser, or a list of them."""
    if isinstance(given, list | tuple):
        return list(map(name_of_code, given))
    if given is None or isinstance(given, str):
        return given
    if isinstance(given, type) or not hasattr(given, "state_dict"):
        return PYTHON + getattr(given, "__qualname__", type(given).__name__)
    # Sweeps and checkpoints tell modules apart by a hash of their layers and weights.
    hasher = xxhash.xxh3_64(re.sub(r" at 0x\w+", "", repr(given)).encode())
    for tensor in given.state_dict().values():
        if hasattr(tensor, "numpy") and not hasattr(tensor, "materialize"):  # It may be lazy.
            hasher.update(tensor.detach().cpu().float().numpy().tobytes())
    return f"{PYTHON}{type(given).__name__}-{hasher.hexdigest()}"


def code(*names: str | None, may_be_a_list: bool = False) -> GetPydanticSchema:
    """Annotate a key that takes one of these names, `module:callable`, or the callable itself."""

    def check(given: Any) -> Any:
        if not isinstance(given, list | tuple):
            return check_one(given)
        if not may_be_a_list:
            raise ValueError("can't be a list here, since all of this learner's clients have one")
        if not given:
            raise ValueError("can't be an empty list")
        return list(map(check_one, given))

    def check_one(given: Any) -> Any:
        if callable(given) or given in names or (isinstance(given, str) and ":" in given):
            return given
        hint = suggest(str(given), filter(None, names))
        raise ValueError(f"must be module:callable, or a name; {hint}")

    kind: Any = Annotated[Any, PlainValidator(check), PlainSerializer(name_of_code)]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(kind))


SOURCE_KEY = "data.source"
DOMAIN_SOURCES = ("digits", "office31", "domainnet")
SOURCES_WITH_BASE_CLASSES = ("glyphs", "omniglot", "mini-imagenet")
NAMED_SOURCES = (*SOURCES_WITH_BASE_CLASSES, *DOMAIN_SOURCES, "cifar100", "spambase")
MAX_STAGES = 100
TEST_SHARE = 0.2


def _check_source(given: Any) -> Any:
    held = getattr(source := as_source(given), "given", None)
    items = held.values() if isinstance(held, dict) else held if isinstance(held, list) else [0]
    if not (isinstance(source, str) and source) or all(isinstance(each, str) for each in items):
        raise ValueError("must be a name or a path; from Python, it may be the data itself")
    return source


def names_images(source: str) -> bool:
    """Say whether a source may be the path of a user's image files."""
    is_rows = source.startswith(PYTHON) or format_by_name(source)
    return source not in NAMED_SOURCES and not is_rows


def as_sequence(given: object) -> tuple[str, ...]:
    """Check a list of domains' names and make them text, since YAML reads a year as a number."""
    if not isinstance(given, list | tuple) or not 0 < len(given) <= MAX_STAGES:
        raise ValueError(f"must be a list of 1 to {MAX_STAGES} domains, such as [mnist, svhn]")
    if not all(type(name) in (str, int) for name in given):
        raise ValueError("must hold names; put one that YAML reads as anything else in quotes")
    return tuple(map(str, given))


def _as_domains(given: object) -> object:
    return given if given is None or given == "all" else as_sequence(given)


def _as_columns(given: object) -> object:
    """Our YAML reader leaves `true` and `false` as text."""
    word = str(given).lower()
    return word == "true" or as_list(None if word == "false" else given)


ColumnName = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
"""YAML reads a column's number as an integer."""


def _one_or_several(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return given
    if len(set(map(str, given))) < len(given):
        raise ValueError("names a column twice")
    return tuple(given) if len(given) > 1 else next(iter(given), None)


class Data(Section):
    # No key sets these. `EarlierData` has their values in earlier versions.
    trains_on_val: ClassVar[bool] = False
    tests_each_client: ClassVar[bool] = True
    follows_frames_in_pairs: ClassVar[bool] = True
    redraws: ClassVar[bool] = True
    doubts_fractional_labels: ClassVar[bool] = True

    source: Annotated[str, PlainValidator(_check_source), PlainSerializer(str)] = "glyphs"
    """`glyphs` (rendered letters), `omniglot`, `mini-imagenet`, `cifar100`, `spambase`, or a path.
    A path is [your images](own-data.md) in a folder, a zip or a CSV file, or [your arrays or
    table](own-arrays.md) in [a file](data-files.md): `.npz`, CSV, Parquet, ARFF, LIBSVM or LEAF's
    JSON. From Python it may be the data itself. With [domains](domains.md#data), it may also be
    `digits`, `office31` or `domainnet`.
    """
    task: Literal["classification", "regression", "multi-label"] = "classification"
    """What is [to be predicted](tasks.md): a class, one or more numbers, or a set of labels."""
    format: Literal["auto", Format] = "auto"
    """The [format](data-files.md) of your file of rows. `auto` goes by its name and first lines."""
    header: bool | Literal["auto"] = "auto"
    """Whether a text table's first row [names its columns](data-files.md#tables-with-no-header).
    `auto` looks, and asks if the row could be either.
    """
    categories: Annotated[tuple[ColumnName, ...] | bool, BeforeValidator(_as_columns)] = ()
    """The columns of a table that hold [categories](data-files.md#categories), which are one-hot
    encoded. `true` takes every column of text.
    """
    missing: Literal["refuse", "drop", "mean", "median"] = "refuse"
    """What is done about a [missing cell](data-files.md#missing-cells). `drop` leaves its row out.
    `mean` and `median` fill it from the training rows.
    """
    inputs: Literal["auto", "vectors", "images", "tensors"] = "auto"
    """Whether your arrays are flattened to vectors, read as images, or given to your model as they
    are. `auto` [looks](own-arrays.md#inputs).
    """
    label_column: Annotated[
        ColumnName | tuple[ColumnName, ...] | None, BeforeValidator(_one_or_several)
    ] = None
    """The column of a table, or the array, that holds the labels. `null` takes one called `label`,
    `labels`, `class`, `target`, `targets` or `y`. Several [targets](tasks.md) are given as a list.
    """
    ignore_columns: Annotated[tuple[ColumnName, ...], BeforeValidator(as_list)] = ()
    """The columns of a table, or the arrays, to leave out."""
    id_column: ColumnName | None = None
    """The column of a table, or the array, whose equal values mark [one
    example](own-arrays.md#examples). With `null`, each row is an example of its own.
    """
    features: Literal["auto", "all"] = "auto"
    """`auto` leaves [row numbers and ids](own-arrays.md#features) out of a table's features, and
    `all` keeps them.
    """
    standardise: bool | Literal["auto"] = "auto"
    """Whether your features get a mean of 0 and a deviation of 1 before peers see them. `auto` does
    that for [mixed units](own-arrays.md#units). Gossip SGD has its own option.
    """
    resplit: bool = False
    """Whether the field classes' test examples are [drawn anew](own-arrays.md#the-split) for each
    `seed`.
    """
    domains: Annotated[tuple[str, ...] | Literal["all"] | None, BeforeValidator(_as_domains)] = None
    """The [domains](domains.md) that clients meet, in order, or `all`. With `null` they meet new
    classes instead.
    """
    base_classes: int = Field(default=20, ge=0)
    """With your own data, this many classes, the first in sorted order, are known from the start.
    """
    test_per_class: int = Field(default=20, ge=0)
    """With your own data, this many examples at the end of each class are kept for testing."""
    test_share: Annotated[Fraction, Field(lt=1)] | None = None
    """With your own data, this share at the end of each class is kept for testing, in place of
    `test_per_class`. With domains it is 20% if neither is given.
    """
    unreadable: Literal["refuse", "skip"] = "refuse"
    """Whether an unreadable image in your own data ends the run, or is named and left out."""
    ids: Literal["auto", "content", "perceptual"] = "auto"
    """With `content`, equal inputs are one example. `auto` is that for image files, while each row
    of an array or a table is its own. With [`perceptual`](own-data.md#copies), a resized or
    recompressed image is a copy too.
    """
    field_classes: int | None = Field(default=None, ge=1)
    """The run uses only this many field classes, from the first; `null` uses all."""
    field_examples: int | None = Field(default=None, ge=1)
    """The run uses only this many training examples per field class, from the first; `null` uses
    all.
    """
    test_examples: int | None = Field(default=None, ge=1)
    """The run uses only this many test examples per class, from the first; `null` uses all."""
    split: Literal["halves", "standard"] = "halves"
    """How mini-ImageNet's classes are split. `standard` takes its train classes as base classes,
    and its test classes as field classes.
    """
    image_size: int | None = Field(default=None, ge=CONV4_STRIDE, le=MAX_SIDE)
    """The side of an image in pixels. `null` is a pretrained model's own size; or else 84, but 28
    for Omniglot, 32 for digits, 128 for folders of domains, and 224 for a module from Python.
    """
    white_level: Annotated[float, Field(gt=0)] | PerImage | None = None
    """The level that is white in grey images of [over 8 bits](own-data.md#images); `null` is 65535,
    or 1 for floats.
    """
    hold_out: int = Field(default=0, ge=0)
    """For [tuning](data.md#tuning), this many base classes stand in for the field classes."""
    validation: Annotated[Fraction, Field(lt=1)] = 0.0
    """This share of the training examples is kept as [validation rows](results.md#validation-rows).
    With domains, it stands in for the test examples.
    """

    @model_validator(mode="after")
    def _check_the_task(self) -> Self:
        if self.learning_task is None:
            if len(self.label_columns) > 1:
                cause = "lists several columns, so set data.task to regression or multi-label"
                raise KeyProblemError("label_column", cause)
            return self
        if self.source in NAMED_SOURCES:
            cause = f"{self.task} needs your own data.source, since {self.source} has only classes"
            raise KeyProblemError("task", cause)
        for key in ("domains", "field_classes", "hold_out"):
            if getattr(self, key):
                raise KeyProblemError(key, f"is for classification, and data.task is {self.task}")
        if self.base_classes and "base_classes" in self.model_fields_set:
            raise KeyProblemError("base_classes", f"must be 0, since data.task is {self.task}")
        return self

    @model_validator(mode="after")
    def _check_source_has_keys(self) -> Self:
        if self.split != "halves" and self.source != "mini-imagenet":
            raise KeyProblemError("split", "only mini-imagenet has two splits")
        if self.domains is None:
            if self.test_share and self.source in SOURCES_WITH_BASE_CLASSES:
                raise KeyProblemError("test_share", "applies only to a path, or with data.domains")
            if self.source in DOMAIN_SOURCES:
                raise KeyProblemError("domains", f"can't be null for {self.source}")
        elif self.source in ("omniglot", "mini-imagenet", "cifar100", "spambase"):
            others = ", ".join(("glyphs", *DOMAIN_SOURCES))
            raise KeyProblemError("source", f"has no domains; try {others} or a folder")
        elif self.hold_out:
            raise KeyProblemError("hold_out", "domains have no base classes; use data.validation")
        is_own_images = not (self.domains or self.has_rows or self.source in NAMED_SOURCES)
        if self.ids == "perceptual" and not is_own_images:
            raise KeyProblemError("ids", "perceptual is for your own images, without domains")
        if self.id_column and self.ids != "auto":
            raise KeyProblemError("id_column", f"can't be given beside data.ids: {self.ids}")
        if self.image_size and (self.source == "glyphs" or self.has_embeddings):
            raise KeyProblemError("image_size", f"{self.source} can't be resized")
        return self

    @property
    def learning_task(self) -> LearningTask | None:
        """Return the task, unless it is classification, which has no targets."""
        return TASKS.get(self.task)

    @property
    def label_columns(self) -> tuple[str, ...]:
        given = self.label_column
        return (given,) if isinstance(given, str) else given or ()

    @property
    def has_rows(self) -> bool:
        """Whether the source is a user's arrays or table of features."""
        if self.format != "auto":
            return self.source not in NAMED_SOURCES
        if not self.source.lower().endswith(TEXT_TABLES):
            return self.source not in NAMED_SOURCES and not names_images(self.source)
        return bool(self.label_column) if self.inputs == "auto" else self.inputs != "images"

    @property
    def has_embeddings(self) -> bool:
        """Whether the source holds vectors or tensors, and so no images for a backbone."""
        if isinstance(self.source, InMemory) and self.inputs == "auto":
            return implied_by_source(self.source)["data.inputs"] == "vectors"
        return self.source == "spambase" or (self.has_rows and self.inputs != "images")

    @property
    def kind_of_inputs(self) -> str:
        if self.inputs == "tensors":
            return self.inputs
        return "vectors" if self.has_embeddings else "images"

    @property
    def has_image_files(self) -> bool:
        """Whether the images come in any size, as a user's do."""
        is_users = names_images(self.source) and not self.has_rows
        return is_users or self.source in ("office31", "domainnet")

    @property
    def is_table(self) -> bool:
        """Whether the source is a table that lists image files."""
        is_listed = self.source.lower().endswith(TEXT_TABLES) and not self.has_rows
        return self.domains is None and is_listed
