"""The class of peer that a learner and a protocol make, and the keys that can't go together."""

import importlib
from collections.abc import Iterator

from p2p_recon.data.dataset import Dataset
from p2p_recon.errors import InputError
from p2p_recon.gossip.peer import Peer
from p2p_recon.scenario.learner import METHODS
from p2p_recon.scenario.schema import Scenario

_PEERS = {
    ("stored", "central"): "gossip.stored:StoringClient",
    ("stored", "ledger"): "gossip.stored:StoringLedger",
    ("stored", "flood"): "gossip.stored:StoringFlood",
    ("squared-step", "central"): "gossip.squared_step:SquaredStepClient",
    ("icarl", "central"): "gradient.icarl:IcarlClient",
    ("lower", "central"): "gradient.lower:LowerClient",
    ("upper", "isolated"): "gradient.upper:UpperPeer",
    ("oml", "isolated"): "gradient.oml:OmlPeer",
}
"""By name, since some of them import torch."""


def peer_class(scenario: Scenario, protocol: type[Peer]) -> type[Peer]:
    learner, name = scenario.learner.name, scenario.gossip.protocol_name
    if learner != "prototypes":
        if (learner, name) not in _PEERS:
            carriers = " or ".join(METHODS[learner].protocols)
            cause = f"is {name}, but the learner {learner} needs {carriers}"
            raise InputError(cause, key="gossip.protocol")
        module, _, kind = _PEERS[learner, name].partition(":")
        protocol = getattr(importlib.import_module(f"p2p_recon.{module}"), kind)
    for key, cause in _conflicts(scenario, protocol):
        raise InputError(cause, key=key)
    return protocol


def _conflicts(scenario: Scenario, peer: type[Peer]) -> Iterator[tuple[str, str]]:
    """Each key at fault, and why."""
    learner, gossip, backbone = scenario.learner.name, scenario.gossip, scenario.backbone
    if scenario.head == "scatter" and not (learner == "prototypes" and peer.keeps_contributions):
        yield "head", "scatter needs the contributions, which prototypes over ledger or flood keep"
    if scenario.head == "class-variance" and not gossip.variance:
        yield "gossip.variance", "the head class-variance needs it to be true"
    if scenario.head == "class-variance" and not peer.keeps_means:
        yield "head", f"class-variance is for prototypes, and {learner} keeps none"
    for key in ("variance", "projection"):
        if getattr(gossip, key) and not peer.keeps_means:
            yield f"gossip.{key}", f"is for prototypes, and {learner} keeps none"
    if learner == "oml" and scenario.evaluation.base:
        yield "evaluation.base", "must be false, since oml has no outputs for base classes"
    if peer.takes_images:
        at, recipe = "backbone.pretraining", backbone.pretraining
        if recipe.loss != "classification":
            yield f"{at}.loss", f"{learner} starts from a head, which only classification leaves"
        if recipe.crop and backbone.name == "conv4" and not backbone.pooled:
            yield f"{at}.crop", f"leaves a head that {learner} can use only with backbone.pooled"
        if recipe.first_classes:
            yield f"{at}.first_classes", f"{learner} needs a head for every base class"


def check_data(scenario: Scenario, peer: type[Peer], dataset: Dataset) -> None:
    """The checks that need the data, but no backbone."""
    if peer.takes_images and not dataset.has_images:
        cause = f"{scenario.learner.name} trains on images, and {dataset.title} holds embeddings"
        raise InputError(cause, key="learner.name")
    first = scenario.backbone.pretraining.first_classes
    if dataset.has_images and first and first > dataset.base_classes:
        cause = f"is {first}, but {dataset.title} has {dataset.base_classes} base classes"
        raise InputError(cause, key="backbone.pretraining.first_classes")
