"""The class of peer that a learner and a protocol make, and the keys that can't go together."""

import importlib
from collections.abc import Iterator

from p2p_recon.basics.errors import InputError
from p2p_recon.data.dataset import Dataset
from p2p_recon.gossip.log.peer import LogPeer
from p2p_recon.gossip.peer import Peer
from p2p_recon.scenario.learner import METHODS
from p2p_recon.scenario.schema import Scenario


def peer_class(scenario: Scenario, protocol: type[Peer]) -> type[Peer]:
    learner, name = scenario.learner.name, scenario.gossip.protocol_name
    if peers := METHODS[learner].peers:
        if name not in peers:
            cause = f"is {name}, but the learner {learner} needs {' or '.join(peers)}"
            raise InputError(cause, key="gossip.protocol")
        module, _, kind = peers[name].partition(":")  # By name, since some of them import torch.
        protocol = getattr(importlib.import_module(f"p2p_recon.{module}"), kind)
    for key, cause in _conflicts(scenario, protocol):
        raise InputError(cause, key=key)
    return protocol


def _conflicts(scenario: Scenario, peer: type[Peer]) -> Iterator[tuple[str, str]]:
    """Each key at fault, and why."""
    learner, gossip, backbone = scenario.learner.name, scenario.gossip, scenario.backbone
    meets, in_domains = METHODS[learner].meets, scenario.missions.mode == "domains"
    if meets == "domains" and not in_domains:
        yield "missions.mode", f"must be domains, or be left out, for {learner}"
    if meets == "classes" and in_domains:
        yield "learner.name", f"{learner} needs base classes, and domains have none; try fedavg"
    if in_domains and scenario.data.domains is None:
        yield "data.domains", "must name the domains, or be all, with missions.mode: domains"
    if scenario.data.domains is not None and not in_domains:
        yield "missions.mode", "must be domains, or be left out, when the data has domains"
    if meets == "classes" and backbone.is_frozen:
        yield "backbone.name", f"{learner} trains its backbone, and {backbone.name} stays frozen"
    if meets == "classes" and learner != "oml" and backbone.weights is not None:
        yield "backbone.weights", f"{learner} starts from a head, which only pretraining leaves"
    is_timed = in_domains and "training_time_us" in METHODS[learner].keys
    if is_timed and scenario.learner.training_time_us >= scenario.missions.every_us:
        yield "learner.training_time", "must be less than missions.every, the length of a round"
    if in_domains and gossip.projection is not None:
        yield "gossip.projection", "is fitted on base classes, and domains have none"
    if learner == "domain-prototypes" and gossip.variance:
        yield "gossip.variance", f"{learner} carries no variance"
    if scenario.head == "own-covariance" and meets != "domains":
        yield "head", "own-covariance needs the learner domain-prototypes"
    if scenario.head == "scatter" and not (learner == "prototypes" and peer.keeps_contributions):
        yield "head", "scatter needs the contributions, which prototypes over ledger or flood keep"
    if scenario.head == "class-variance" and not gossip.variance:
        yield "gossip.variance", "the head class-variance needs it to be true"
    if scenario.head == "class-variance" and not peer.keeps_means:
        yield "head", f"class-variance is for prototypes, and {learner} keeps none"
    for key in ("variance", "projection"):
        if getattr(gossip, key) and not peer.keeps_means:
            yield f"gossip.{key}", f"is for prototypes, and {learner} keeps none"
    if gossip.merge == "robust" and not (issubclass(peer, LogPeer)):
        yield "gossip.merge", "robust needs each client's means, which ledger and flood keep"
    if scenario.privacy.is_on and (in_domains or not peer.keeps_means):
        yield "privacy", "is for learners that keep prototypes, without domains"
    if scenario.privacy.is_on and gossip.variance:
        yield "gossip.variance", "can't be used with privacy, since it tells more than a mean does"
    for number, fault in enumerate(scenario.faults):
        if fault.kind in ("noisy_vectors", "other_backbone") and peer.takes_images:
            yield f"faults.{number}.kind", f"{fault.kind} needs embeddings, and {learner} has none"
        screens = (each.is_sound is not Peer.is_sound for each in (peer, peer.aggregator or peer))
        if fault.kind == "garbled_messages" and not all(screens):
            cause = f"{gossip.protocol_name} needs a method is_sound, to drop garbled_messages"
            yield f"faults.{number}.kind", cause
    if learner == "oml" and scenario.evaluation.base:
        yield "evaluation.base", "must be false, since oml has no outputs for base classes"
    if peer.takes_images and not in_domains:
        at, recipe = "backbone.pretraining", backbone.pretraining
        if recipe.loss != "classification":
            yield f"{at}.loss", f"{learner} starts from a head, which only classification leaves"
        if recipe.crop and backbone.name == "conv4" and not backbone.pooled:
            yield f"{at}.crop", f"leaves a head that {learner} can use only with backbone.pooled"
        if recipe.first_classes:
            yield f"{at}.first_classes", f"{learner} needs a head for every base class"


def check_data(scenario: Scenario, peer: type[Peer], dataset: Dataset) -> None:
    """The checks that need the data, but no backbone."""
    if peer.takes_images and not dataset.has_images and dataset.domains is None:
        cause = f"{scenario.learner.name} trains on images, and {dataset.title} holds embeddings"
        raise InputError(cause, key="learner.name")
    backbone = scenario.backbone
    is_trained = dataset.has_images and dataset.domains is None and backbone.is_pretrained_here
    if (
        is_trained
        and dataset.base_classes < 2
        and (backbone.pretraining.episodes or peer.takes_images)
    ):
        raise InputError(
            f"is {dataset.base_classes}, but {backbone.name} is pretrained on 2 base classes or "
            "more; or use a pretrained backbone.name, such as timm/resnet18.a1_in1k",
            key="data.base_classes",
        )
    first = backbone.pretraining.first_classes
    if dataset.has_images and dataset.domains is None and first and first > dataset.base_classes:
        cause = f"is {first}, but {dataset.title} has {dataset.base_classes} base classes"
        raise InputError(cause, key="backbone.pretraining.first_classes")
