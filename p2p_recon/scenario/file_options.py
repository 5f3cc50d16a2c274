"""The keys of `topology` that settle how a file is read. Each is null unless a file needs it.

Generated motion takes `range`, `every` and `duration` too.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from p2p_recon.scenario.fields import Distance, Duration, Period, Section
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
    "ion",
    "ns2",
    "positions",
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


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("expected an encoding such as utf-8, windows-1251 or shift_jis") from None
    return name


class FileOptions(Section):
    format: FileFormat | None = Field(
        default=None, description="The file's format; `null` detects it."
    )
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = Field(
        default=None,
        description="Of the file's [text](topology-files.md#text), such as `windows-1251`.",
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
    nested_ups: bool | None = Field(
        default=None,
        description="Whether each `up` of a link needs a `down` of its own. `false` ignores a "
        "second `up`, as The ONE does; `null` does so only where it has no `down`.",
    )
    negative_ids: bool | None = Field(
        default=None,
        description="Whether a table's negative ids are nodes. `null` is yes, unless they are "
        "only ever the second of a trace's pair, as a scanner's marks are.",
    )
    range_m: Distance | None = Field(
        default=None, alias="range", description="How far a moving client's radio reaches."
    )
    every_us: Period | None = Field(
        default=None,
        alias="every",
        description="How often moving clients, or a function of time, are looked at.",
    )
    duration_us: Duration | None = Field(
        default=None,
        alias="duration",
        description="When they stop changing. `null` is a file's last move; or else "
        "`runtime.until`, or ten minutes.",
    )
