"""Data sources, their splits, and the missions drawn from them."""
