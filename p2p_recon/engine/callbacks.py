"""A user's callbacks, which get each row of metrics.csv once, in order."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from p2p_recon.core.arrays import Columns
from p2p_recon.core.errors import InputError

Callback: TypeAlias = Callable[[dict[str, float]], object]


class Callbacks:
    """This outlives a rollback, so that rows which are worked out again aren't given again."""

    def __init__(self, functions: Iterable[Callback] = ()) -> None:
        if isinstance(functions, str) or not isinstance(functions, Iterable):
            raise InputError("must be a list of functions, such as [print]", key="callbacks")
        self._functions = list(functions)
        for function in self._functions:
            if not callable(function):
                raise InputError(f"{function!r:.80} can't be called", key="callbacks")
        self.rows_given = 0

    def __bool__(self) -> bool:
        return bool(self._functions)

    def give(self, columns: Columns) -> None:
        """Give the rows that come next."""
        for values in zip(*(column.tolist() for column in columns.values()), strict=True):
            self.rows_given += 1
            for function in self._functions:
                try:
                    function(dict(zip(columns, values, strict=True)))
                except Exception as error:
                    error.add_note(f"in the callback {getattr(function, '__name__', function)}")
                    raise
