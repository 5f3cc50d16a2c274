"""`gossip.budget`: what one client may send, in all or in each second."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import PlainSerializer, PlainValidator

from p2p_recon.scenario import units
from p2p_recon.scenario.units import SECOND_US

_EXAMPLES = "200kB, 2kB/s or 10 floors"
_MOST_BITS = 10**15


@dataclass(frozen=True, slots=True)
class Budget:
    amount: int
    unit: Literal["bytes", "bit/s", "millifloors"]

    @property
    def is_rate(self) -> bool:
        return self.unit == "bit/s"

    @property
    def is_refilled(self) -> bool:
        return self.is_rate and self.amount > 0

    def with_floor(self, floor_bytes: int) -> Self:
        if self.unit != "millifloors":
            return self
        return type(self)(self.amount * floor_bytes // 1000, "bytes")

    def bytes_by(self, time_us: int) -> int:
        """All that a client may have sent by this time. What a rate leaves unspent is kept."""
        return self.amount * time_us // (8 * SECOND_US) if self.is_rate else self.amount

    def time_for(self, total_bytes: int) -> float:
        """The first time by which a client may have sent this much."""
        if self.is_refilled:
            return -(-total_bytes * 8 * SECOND_US // self.amount)
        return 0 if total_bytes <= self.amount else math.inf

    def __str__(self) -> str:
        if self.unit == "millifloors":
            return f"{self.amount / 1000:.15g} floors"
        if not self.is_rate:
            return units.with_prefix(self.amount, "B")
        if self.amount % 8:
            return units.with_prefix(self.amount, "bit/s")
        return units.with_prefix(self.amount // 8, "B/s")


def parse_budget(value: object) -> Budget:
    """Fractions of a byte are dropped, so that the cap is never above what was asked for."""
    if isinstance(value, Budget):
        return value
    number, unit = units.split_quantity(value, _EXAMPLES)
    if unit.lower() in ("floor", "floors"):
        budget = Budget(int(number * 1000), "millifloors")
    elif (bits := units.bits_in(unit, per_second=True)) is not None:
        budget = Budget(int(number * bits), "bit/s")
    elif unit.endswith("b"):
        raise ValueError(f"could be bits or bytes; write {unit[:-1]}B or {unit[:-1]}bit")
    elif (bits := units.bits_in(unit or "B", per_second=False)) is not None:
        budget = Budget(int(number * bits) // 8, "bytes")
    else:
        raise ValueError(f"has an unknown unit; expected a value such as {_EXAMPLES}")
    if budget.amount > _MOST_BITS:
        raise ValueError("is too large; null sets no cap")
    return budget


BudgetField = Annotated[Budget, PlainValidator(parse_budget), PlainSerializer(str)]
