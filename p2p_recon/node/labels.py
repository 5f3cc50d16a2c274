"""A node's labels, which are text."""

import unicodedata
from collections.abc import Iterable, Mapping, Set
from typing import Any

from p2p_recon.core.errors import InputError
from p2p_recon.core.units import counted

MAX_LABEL_BYTES = 200
MAX_LABELS = 100_000


def is_label(text: str) -> bool:
    """Control characters are refused, since other nodes print a label in their terminals."""
    has_controls = any(
        unicodedata.category(each) in ("Cc", "Cs") for each in text[:MAX_LABEL_BYTES]
    )
    is_short = len(text) <= MAX_LABEL_BYTES and not has_controls
    return is_short and bool(text.strip()) and len(text.encode()) <= MAX_LABEL_BYTES


def as_labels(given: Any, examples: int) -> list[str]:
    """Return a text for each example, given a label for each or one for all."""
    if hasattr(given, "columns"):  # To iterate over a frame gives the names of its columns.
        raise InputError('the labels are a table; give one of its columns, as in table["label"]')
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Iterable):
        return [_as_label(given)] * examples
    labels = list(map(_as_label, given))
    if len(labels) != examples:
        raise InputError(f"got {counted(examples, 'input')} and {counted(len(labels), 'label')}")
    return labels


def _as_label(given: Any) -> str:
    label = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if not isinstance(label, str | int | float) or label != label:
        raise InputError(f"a label must be text or a number, not {label!r:.60}")
    # An accent can be written in two ways, and keyboards differ in which they give.
    text = unicodedata.normalize("NFC", label if isinstance(label, str) else str(label))
    if not is_label(text):
        cause = f"a label must be 1 to {MAX_LABEL_BYTES} bytes of text with no control characters"
        raise InputError(f"{cause}, not {text!r:.60} ({counted(len(text), 'character')})")
    return text
