"""Scenario files: their keys, their units, and how they are read."""
