"""Scenario files: the sources to simulate, their retention, and the repository's settings."""

import math
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from coldfold_common.errors import UsageError
from coldfold_common.toml_files import load_toml
from coldfold_common.units import DAY_SECONDS, parse_duration, parse_size
from coldfold_placement.policy import make_policy
from coldfold_placement.retention import RetentionCalendar, parse_calendar
from coldfold_storage.policy import Policy
from coldfold_storage.snapshots import MAX_RESTORES_PER_YEAR

EXAMPLES = Path(__file__).with_name("examples")
MAX_SOURCES = 100
MAX_YEARS = 20
PAPER_RETENTIONS = {
    "keepAll": RetentionCalendar(daily=7, weekly=4, monthly=12, yearly=5),
    "dailyExcluded": RetentionCalendar(weekly=4, monthly=12, yearly=5),
    "dailyOnly": RetentionCalendar(daily=7),
}

Percent = Annotated[float, Meta(ge=0, le=100)]


def _validate_field(field_name: str, text: str, parse: Callable[[str], object]) -> None:
    try:
        parse(text)
    except UsageError as error:
        raise ValueError(f"`{field_name}`: {error}") from error


def _validate_size(text: str) -> None:
    if text.strip().replace(".", "").isdigit():
        raise UsageError(f"{text!r} needs a unit, such as GiB")
    if not 0 < parse_size(text) <= 1 << 62:
        raise UsageError(f"{text!r} must be above 0 and at most 4EiB")


def normalize_source_name(text: str) -> str:
    """Normalize a source name, which is case-insensitive like a system name."""
    return unicodedata.normalize("NFKC", text).casefold()


def parse_whole_days(text: str) -> int:
    days = parse_duration(text) / DAY_SECONDS
    if not (1 <= days <= 366 and days.is_integer()):
        raise UsageError(f"{text!r} must be from 1 to 366 whole days: the simulation's time step is one day")
    return int(days)


def parse_retention(text: str) -> RetentionCalendar | float:
    """Return a calendar, or a number of days that may be infinite."""
    normalized = text.strip().casefold()
    for name, calendar in PAPER_RETENTIONS.items():
        if normalized == name.casefold():
            return calendar
    if normalized == "forever":
        return math.inf
    return parse_duration(text) / DAY_SECONDS if normalized[:1].isdigit() else parse_calendar(text)


class SourceSpec(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One system, or several similar ones combined. A trace replaces the fields above `name`."""

    size: str = "1TiB"
    compression: Annotated[float, Meta(ge=0.1, le=10_000)] = 2.0
    daily_change_percent: Percent = 1.0
    daily_delete_percent: Percent = 0.0
    """The same amount is added, so that only `daily_growth_percent` changes the size."""
    daily_growth_percent: Percent = 0.0
    max_run_blocks: Annotated[int, Meta(ge=1, le=1 << 20)] = field(default=1024, name="longest_run")
    skewed: bool = False
    shared_percent: Percent = 0.0
    backup_every: str = "1d"
    name: Annotated[str, Meta(max_length=4096)] = ""
    file_count: Annotated[int, Meta(ge=0, le=10**13)] = field(default=0, name="files")
    keep: str = "keepAll"
    restores_per_year: Annotated[float, Meta(ge=0, le=MAX_RESTORES_PER_YEAR)] | None = None
    same_rate_for_all: bool = False
    """If False, a calendar assigns lower restore rates to the snapshots that it keeps longer."""

    def __post_init__(self) -> None:
        _validate_field("size", self.size, _validate_size)
        _validate_field("keep", self.keep, parse_retention)
        _validate_field("backup_every", self.backup_every, parse_whole_days)


class CostScenario(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: Annotated[str, Meta(max_length=200)] = "Scenario"
    years: Annotated[float, Meta(ge=0.01, le=MAX_YEARS)] = 5.0
    provider: str | None = None
    prices: str | None = None
    classes: tuple[str, ...] = ()
    container_size: str = "16MiB"
    gc_period: str = "7d"
    gc_strategy: str = "expiry"
    block_size: str = "40KiB"
    """The mean block size before compression. The default matches the default chunking."""
    shared_size: str | None = None
    """The deduplicated size of all shared data. Default: the largest shared part of any source."""
    trace: str | None = None
    stated_rate_factor: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    seed: Annotated[int, Meta(ge=0)] = 1
    sample_blocks: Annotated[int, Meta(ge=1)] | None = None
    sources: Annotated[tuple[SourceSpec, ...], Meta(min_length=1, max_length=MAX_SOURCES)] = (SourceSpec(),)

    def __post_init__(self) -> None:
        _validate_field("container_size", self.container_size, parse_size)
        _validate_field("block_size", self.block_size, _validate_size)
        _validate_field("shared_size", self.shared_size or "1B", _validate_size)
        _validate_field("gc_period", self.gc_period, parse_whole_days)

    def build_policy(self) -> Policy:
        return make_policy(
            self.provider or (None if self.prices else "aws"),
            Path(self.prices) if self.prices else None,
            self.classes,
            parse_size(self.container_size),
            parse_whole_days(self.gc_period),
            self.gc_strategy,
        )


def list_examples() -> list[str]:
    return sorted(path.stem for path in EXAMPLES.glob("*.toml"))


def load_scenario(name: str) -> CostScenario:
    """Load a file or a bundled example. Relative paths in a file are resolved against its directory."""
    path = Path(name)
    if not path.exists():
        if name not in list_examples():
            raise UsageError(f"{name} is neither a file nor an example ({', '.join(list_examples())})")
        path = EXAMPLES / f"{name}.toml"
    scenario = load_toml(path, CostScenario)
    return replace(
        scenario,
        prices=scenario.prices and str(path.parent / scenario.prices),
        trace=scenario.trace and str(path.parent / scenario.trace),
    )


def apply_overrides(
    scenario: CostScenario, settings: dict[str, object], source_settings: dict[str, object]
) -> CostScenario:
    """Return `scenario` with the given top-level and per-source TOML keys replaced. None is ignored."""
    fields = msgspec.to_builtins(scenario)
    if settings.get("provider") or settings.get("prices"):
        fields |= {"provider": None, "prices": None, "classes": ()}
    fields |= {name: value for name, value in settings.items() if value is not None}
    changes = {name: value for name, value in source_settings.items() if value is not None}
    fields["sources"] = [msgspec.to_builtins(source) | changes for source in scenario.sources]
    try:
        return msgspec.convert(fields, CostScenario)
    except msgspec.ValidationError as error:
        raise UsageError(str(error).replace("`$.", "`")) from error


def format_scenario(scenario: CostScenario) -> str:
    """Serialize `scenario` as TOML, omitting default values."""

    def format_fields(fields: dict[str, object]) -> str:
        # JSON strings, numbers and lists are also valid TOML.
        return "".join(f"{name} = {msgspec.json.encode(value).decode()}\n" for name, value in fields.items())

    fields = msgspec.to_builtins(scenario)
    fields.pop("sources", None)
    sources = ({"name": source.name} | msgspec.to_builtins(source) for source in scenario.sources)
    return format_fields(fields) + "".join(f"\n[[sources]]\n{format_fields(source)}" for source in sources)
