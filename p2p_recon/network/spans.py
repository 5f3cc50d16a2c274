"""Stretches of time. A span holds its start and not its end."""

from collections.abc import Iterable
from typing import TypeAlias

Span: TypeAlias = tuple[int, int]

FOREVER = 2**62
ALWAYS: tuple[Span, ...] = ((0, FOREVER),)


def union(spans: Iterable[Span]) -> tuple[Span, ...]:
    """In order, with those that overlap or touch joined, and those of no length left out."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    return tuple(joined)


def without(spans: tuple[Span, ...], gaps: list[Span]) -> tuple[Span, ...]:
    return _complement(union([*_complement(spans), *gaps])) if gaps else spans


def last_change_us(spans: Iterable[Span]) -> int:
    return max((start if end == FOREVER else end for start, end in spans), default=0)


def _complement(spans: tuple[Span, ...]) -> tuple[Span, ...]:
    edges = [0, *(edge for span in spans for edge in span), FOREVER]
    return union(zip(edges[::2], edges[1::2], strict=True))
