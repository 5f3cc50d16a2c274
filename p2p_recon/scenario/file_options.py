"""The keys of `topology` that settle how a file is read. Each is null unless a file needs it."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from p2p_recon.scenario.fields import Period, Section
from p2p_recon.scenario.units import parse_bandwidth

FileFormat = Literal[
    "edges",
    "matrix",
    "gml",
    "graphml",
    "gexf",
    "pajek",
    "mtx",
    "json",
    "dot",
    "sociopatterns",
    "one",
    "haggle",
]
TimeUnit = Literal["us", "ms", "s", "min", "h", "d"]


def _split_names(given: object) -> object:
    return [name.strip() for name in given.split(",")] if isinstance(given, str) else given


def _check_rate(unit: str) -> str:
    try:
        parse_bandwidth(f"1 {unit}")
    except ValueError:
        raise ValueError("expected a unit such as bit/s, Mbit/s or kB/s") from None
    return unit


class FileOptions(Section):
    format: FileFormat | None = Field(
        default=None, description="The file's format; `null` detects it."
    )
    header: bool | None = Field(
        default=None,
        description="Whether a table's first row holds names or counts; `null` detects it.",
    )
    columns: Annotated[list[str], BeforeValidator(_split_names)] | None = Field(
        default=None,
        description="Names for a table's columns, in order, such as `[time, source, target]`.",
    )
    slot: Period | None = Field(
        default=None,
        description="How long a row with one time lasts, up to that time; SocioPatterns' is 20s.",
    )
    time_unit: TimeUnit | None = Field(
        default=None, description="The unit of contact times that have none; `null` is seconds."
    )
    latency_unit: TimeUnit | None = Field(
        default=None, description="The unit of the file's latencies that have none."
    )
    bandwidth_unit: Annotated[str, AfterValidator(_check_rate)] | None = Field(
        default=None,
        description="The unit of the file's bandwidths that have none, such as `Mbit/s`.",
    )
