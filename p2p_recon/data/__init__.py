"""Data sources, backbones, and the workloads that say who sees what."""
