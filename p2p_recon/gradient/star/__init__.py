"""Federated averaging through an aggregator, over links that lose, repeat and reorder.

Invariants:
- A client sends its updates in order, each until it is acknowledged, and none is taken twice.
- The aggregator sends its latest model until that is acknowledged, with the exemplars that came
  since the last one that was.
- Every message names its sender's incarnation. A client that has lost its memory says so with an
  empty update, and is sent everything again.
"""
