"""Progress on standard error: a live bar on a terminal, a line now and then in a log."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from rich import progress
from rich.console import Console

Update: TypeAlias = Callable[[float, str], None]
"""An update takes the share of the work that is done, from 0 to 1, and a short status."""

_LOG_EVERY_S = 5.0


def roughly(seconds: float) -> str:
    """Format a duration that is only an estimate."""
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


class Progress:
    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(
            stderr=True, markup=False, emoji=False, highlight=False, quiet=quiet
        )

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def bar(self, title: str) -> Iterator[Update]:
        if self._console.quiet or not self._console.is_interactive:
            yield self._logger(title)
            return
        with progress.Progress(
            progress.TextColumn(title, markup=False),
            progress.BarColumn(bar_width=12),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            redirect_stdout=False,
            refresh_per_second=4,
        ) as live:
            task = live.add_task("", total=1.0)
            yield lambda done, status: live.update(task, completed=done, description=status)
            live.update(task, completed=1.0)

    def _logger(self, title: str) -> Update:
        self.note(f"{title}...")
        last_line = time.monotonic()

        def update(done: float, status: str) -> None:
            nonlocal last_line
            if time.monotonic() - last_line >= _LOG_EVERY_S:
                last_line = time.monotonic()
                self.note(f"{title} {done:4.0%}  {status}")

        return update
