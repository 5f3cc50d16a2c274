"""Points in time, as logs and contact traces write them."""

import re
from datetime import UTC, datetime

UNIX_SECONDS_FROM = 3e8  # 1979: nothing that counts from its own start runs for nine years.
UNIX_MILLISECONDS_FROM = 3e11


def parse_date(text: str) -> tuple[float, bool]:
    """An ISO date's Unix time, and whether it has a zone. If not, it is taken as UTC."""
    padded = re.sub(r"(?<=[- T])(\d)(?=[- T:]|$)", r"0\1", text.replace("/", "-"))
    date = datetime.fromisoformat(padded)  # A spreadsheet writes 5:00 for 05:00.
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp(), date.tzinfo is not None
