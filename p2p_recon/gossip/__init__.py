"""The protocols, as state machines with no I/O, and their wire format."""
