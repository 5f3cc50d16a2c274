"""Which clients each evaluation of a large fleet tests."""

import itertools
from collections.abc import Callable, Iterator

from p2p_recon.core.streams import Stream
from p2p_recon.scenario.schema import Scenario

_MOST_UNSAMPLED, _USUAL_SAMPLE = 200, 50


def draw_samples(
    scenario: Scenario, times_us: list[int], is_running: Callable[[int, int], bool]
) -> dict[int, set[int]] | None:
    """Draw running clients afresh for each time, so that the evaluations' errors cancel."""
    size, clients = scenario.evaluation.sample, scenario.clients.count
    if size == "auto":
        size = _USUAL_SAMPLE if clients > _MOST_UNSAMPLED else "all"
    if size == "all" or size >= clients:
        return None
    samples = {}
    for time_us in times_us:
        drawn = _shuffled(clients, Stream(scenario.seed, "sample", time_us))
        running = (client for client in drawn if is_running(client, time_us))
        samples[time_us] = set(itertools.islice(running, size))
    return samples


def _shuffled(count: int, rng: Stream) -> Iterator[int]:
    """Shuffle a range lazily, by Fisher and Yates, at no cost for the part that isn't read."""
    moved: dict[int, int] = {}
    for last in reversed(range(count)):
        place = rng.below(last + 1)
        yield moved.get(place, place)
        moved[place] = moved.get(last, last)
