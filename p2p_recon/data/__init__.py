"""This package holds data sources, backbones, and the workloads that say who sees what."""
