"""The scenario of a stored run, which may be older than some of today's keys."""

from pathlib import Path
from typing import Any

from p2p_recon.scenario.loading import Change, Draft


def read_stored_scenario(folder: Path) -> Draft:
    draft = Draft.read(folder / "scenario.yaml")
    return as_stored(draft, draft.document)


def as_stored(draft: Draft, stored: dict[str, Any]) -> Draft:
    """Prepare images as the run with the keys `stored` did, unless the draft says how.

    A run stores every key. So one that is missing came later, and gets the value of that time.
    """
    scenario, earlier = draft.checked(), {}
    if scenario.backbone.is_from_library:
        earlier["backbone", "preprocessing"] = "square"
    if scenario.data.has_image_files:
        earlier["data", "white_level"] = "per-image"
    changes = [
        Change(f"{section}.{key}", (stored.get(section) or {}).get(key, value))
        for (section, key), value in earlier.items()
        if key not in (draft.document.get(section) or {})
    ]
    return draft.with_changes(changes)
