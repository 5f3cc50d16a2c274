"""How `thrifty` goes on in a run that began with version 0.2 or before."""

import math
from dataclasses import replace
from typing import Any

from p2p_recon.core.peer import PeerSetup, Step
from p2p_recon.core.streams import Stream
from p2p_recon.families.prototypes.thrifty.holding import Holding
from p2p_recon.families.prototypes.thrifty.peer import ThriftyPeer
from p2p_recon.families.prototypes.thrifty.settings import Settings


def _settings_of(setup: PeerSetup) -> Settings:
    headers = min(1, 3 * setup.packets.header / setup.codec.size)
    usual: dict[str, Any] = {
        "slots": 4096,
        "growth": 0.6 + headers * 0.55,
        "hold": max(0.09 * headers, 0.005 if setup.packets.broadcast else 0),
        "stagger": 16 if setup.terms.wants_scatter else 0,
    }
    values = usual | {name: each for name, each in vars(setup.options).items() if each != "auto"}
    return Settings(
        capacity=values["slots"],
        short_ids=values["slots"],
        growth=setup.options.growth,
        steady_growth=values["growth"],
        hold=values["hold"],
        quiet=0,
        stagger=values["stagger"],
        least_gain=0.1,
        exact_after_us=setup.options.exact_after,
        repairs=False,
        kept_headers=0,
        falls_silent=False,
    )


class EarlierThriftyPeer(ThriftyPeer):
    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(replace(setup, options=_settings_of(setup)))

    def _is_early(self, step: Step, label: int, holding: Holding) -> bool:
        """The stagger was counted in beats, and held back later versions too."""
        setup, stagger = self.setup, self._settings.stagger
        if not stagger:
            return False
        share = step.now_us / (stagger * setup.every_us)
        if share >= 1 or holding.version.count:
            return share < (0.75 if holding.parent is None else 1)
        draw = 1 - Stream(setup.seed, "stagger", setup.address, label).uniform()
        return 2 * share < 1 - math.log(holding.unpublished / draw, 65_536)
