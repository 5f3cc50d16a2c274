"""What `thrifty`'s options come to in one run. docs/thrifty.md says how `auto` was chosen."""

from typing import Any, Literal, NamedTuple

from p2p_recon import PeerSetup
from p2p_recon.families.prototypes.thrifty.slots import FEWEST_SLOTS, MOST_SLOTS

QUIET_BEATS = 8
_STAGGER = 16
_SLOTS_AN_EXAMPLE = 16
"""A version then fills at most a sixteenth of the slots, and shuts out 3% of a class on average."""
_GROWTH = 0.6
_HOLD, _HOLD_TO_OVERHEAR = 0.04, 0.005
"""With broadcast a short wait pays even without headers, as another's block may be overheard."""
_HEADERS_A_VECTOR = 3
_LEAST_GAIN, LEAST_GAIN_UNDER_A_BUDGET = 0.01, 0.1


class Settings(NamedTuple):
    capacity: int
    """A class has this many slots."""
    short_ids: int
    """An example is gathered under its id modulo this, which is a multiple of the capacity."""
    growth: float | Literal["auto"]
    steady_growth: float
    """This applies where there is no budget."""
    hold: float
    quiet: float
    stagger: float
    least_gain: float
    """This much growth is always fetched, and is published once all is quiet."""
    exact_after_us: int | None
    repairs: bool = True
    """If true, the examples of a block that overlaps are claimed, and asked for again."""
    kept_headers: int = 2
    """Under a budget, blocks leave room for so many headers."""
    falls_silent: bool = True
    """If true, a peer that has spent its total does nothing more."""


def settings_of(setup: PeerSetup) -> Settings:
    if isinstance(setup.options, Settings):
        return setup.options

    def given(name: str, otherwise: float | None) -> Any:
        value = getattr(setup.options, name, "auto")
        return otherwise if value == "auto" else value

    needed = max(FEWEST_SLOTS, _SLOTS_AN_EXAMPLE * setup.terms.largest_class)
    capacity = given("slots", min(MOST_SLOTS, 1 << (needed - 1).bit_length()))
    # Headers weigh nothing beside long vectors, and fully if a vector is only a few long.
    headers = min(1, _HEADERS_A_VECTOR * setup.packets.header / setup.codec.size)
    hold = max(_HOLD * headers, _HOLD_TO_OVERHEAR if setup.packets.broadcast else 0)
    return Settings(
        capacity=capacity,
        # Some two examples of a class then share a short id in at most one class of 32.
        short_ids=capacity * (capacity // _SLOTS_AN_EXAMPLE),
        growth=setup.options.growth,
        steady_growth=given("growth", _GROWTH),
        hold=given("hold", hold),
        quiet=given("quiet", QUIET_BEATS),
        stagger=given("stagger", _STAGGER if setup.missions_end_us == 0 else 0),
        least_gain=LEAST_GAIN_UNDER_A_BUDGET if setup.budget else _LEAST_GAIN,
        exact_after_us=given("exact_after", None),
    )
