"""The append-only log that `ledger` and `flood` keep."""
