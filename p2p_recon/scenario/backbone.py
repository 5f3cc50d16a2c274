"""The keys of `backbone`: the network, and how it is pretrained."""

import re
from typing import Annotated, Any, Literal, Self

import xxhash
from pydantic import Field, field_validator, model_validator

from p2p_recon.basics.errors import suggest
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
