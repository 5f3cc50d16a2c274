"""A retraction takes sightings back. A sighting is a client, a time, a class and an id."""

from typing import NamedTuple

RETRACTIONS = "retractions"
"""A protocol and a learner give this word if they can take sightings back and forget old ones."""


class Retraction(NamedTuple):
    """This voids some of the sightings up to and at a time. A later sighting counts again.

    It is a fact that any peer may be told, late or more than once, and may pass on.
    """

    time_us: int
    client: int | None = None
    """All the sightings of this client are void."""
    ids: tuple[int, ...] = ()
    """The sightings of these examples are void, whoever made them and in whichever class."""
