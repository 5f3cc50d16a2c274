"""One run, from its scenario to its record."""
