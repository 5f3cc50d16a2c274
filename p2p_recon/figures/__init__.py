"""The plots of a run and of a graph."""
