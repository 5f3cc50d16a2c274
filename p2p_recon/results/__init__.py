"""Evaluation, and what a run leaves behind."""
