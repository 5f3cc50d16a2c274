"""Hashes of what a scenario's keys name but don't hold. They tell a run from another."""

from pathlib import Path

import xxhash

from p2p_recon.basics.errors import InputError
from p2p_recon.data.archives import digest_of_files
from p2p_recon.data.dataset import Dataset
from p2p_recon.planning.plan import Plan

PROTOCOL = "gossip.protocol"


def input_digests(plan: Plan, dataset: Dataset, sources: dict[str, bytes]) -> dict[str, str]:
    """By the key to blame for a difference. `sources` are the files of a user's protocol."""
    digests = {
        "data.source": dataset.digest,
        "missions": _missions_digest(plan),
        "topology": _links_digest(plan),
    }
    if (weights := plan.scenario.backbone.weights) is not None:
        digests["backbone.weights"] = digest_of_files(Path(weights), "backbone.weights")
    if sources:
        digests[PROTOCOL] = xxhash.xxh3_128_hexdigest(repr(sorted(sources.items())).encode())
    return digests


def check_digests(found: dict[str, str], stored: dict[str, str], folder: Path | None) -> None:
    for key in found:
        if stored.get(key, found[key]) != found[key]:
            cause = f"is not what the run in {folder} had, so that can't be resumed"
            raise InputError(cause, key=key)


def unchecked_code_notes(plan: Plan) -> list[str]:
    """For a run that is resumed."""
    if isinstance((gossip := plan.scenario.gossip).protocol, str):
        return []
    return [
        f"{gossip.protocol_name} is known only by its name, and is taken to be the class that "
        "this run began with"
    ]


def _missions_digest(plan: Plan) -> str:
    hasher = xxhash.xxh3_128()
    for time_us, client, rows, _ in plan.missions:
        hasher.update(repr((time_us, client, rows.tolist())).encode())
    return hasher.hexdigest()


def _links_digest(plan: Plan) -> str:
    hasher = xxhash.xxh3_128()
    for source, links in plan.links.items():
        for target, (network, _, uptime) in links.items():
            values = network.latency_us, network.bandwidth_bit_s, network.loss
            hasher.update(
                f"{source} {target} {values} {[list(map(int, at)) for at in uptime]}".encode()
            )
    return hasher.hexdigest()
