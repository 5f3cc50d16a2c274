"""A log whose entries can be withdrawn, superseded or forgotten, and `ledger` on top of it."""
