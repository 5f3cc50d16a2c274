"""How knowledge spreads: state machines with no I/O, and their messages."""
