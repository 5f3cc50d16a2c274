"""Small pieces of the sentences that users read."""

from numbers import Integral


def text_of(name: object) -> str:
    """A client's name as a scenario writes it, whether its numbers are Python's or numpy's."""
    return str(_with_plain_numbers(name))


def _with_plain_numbers(name: object) -> object:
    if isinstance(name, tuple):
        return tuple(map(_with_plain_numbers, name))
    return int(name) if isinstance(name, Integral) else name


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def as_lines(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{name:<12} {text}" for name, text in rows)
