"""The price list and placement settings in a repository's config. `coldfold_placement` applies them.

Every command imports this module, so it must not import NumPy.
"""

import datetime
from itertools import pairwise
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from coldfold_common.errors import UsageError

GB = 1 << 30
DAYS_PER_YEAR = 365.25
DAYS_PER_MONTH = DAYS_PER_YEAR / 12
DEFAULT_CONTAINER_BYTES = 16 << 20
DEFAULT_GC_PERIOD_DAYS = 7.0

GcStrategy = Literal["expiry", "payback", "empty"]
PriceUsd = Annotated[float, Meta(ge=0, le=1e6)]


class StorageClass(Struct, frozen=True, forbid_unknown_fields=True):
    """The prices and billing minimums of one storage class, in USD."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,64}\Z")]
    gb_month: PriceUsd
    put_per_1000: PriceUsd = 0.0
    get_per_1000: PriceUsd = 0.0
    retrieval_per_gb: PriceUsd = 0.0
    minimum_days: Annotated[float, Meta(ge=0, le=36_500)] = 0.0
    minimum_bytes: Annotated[int, Meta(ge=0, le=GB)] = 0
    online: bool = True

    @property
    def byte_day(self) -> float:
        return self.gb_month / GB / DAYS_PER_MONTH


class PriceList(Struct, frozen=True, forbid_unknown_fields=True):
    """The prices of one provider on one date, in USD."""

    provider: Annotated[str, Meta(min_length=1, max_length=64)]
    date: datetime.date
    classes: Annotated[tuple[StorageClass, ...], Meta(min_length=1, max_length=16)]
    """Hottest first. The first is the bucket's default class, and stores all metadata."""
    egress_per_gb: PriceUsd = 0.0
    list_per_1000: PriceUsd = 0.0
    core_hour: PriceUsd = 0.0
    default_classes: tuple[str, ...] = ()
    """Empty means every online class."""

    def __post_init__(self) -> None:
        names = [storage_class.name.casefold() for storage_class in self.classes]
        if duplicate := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"two `classes` have the same `name`: {duplicate}")
        for hotter, colder in pairwise(self.classes):
            if colder.gb_month > hotter.gb_month:
                raise UsageError(
                    f"`classes` must be hottest first, but {colder.name} has a higher `gb_month` "
                    f"than {hotter.name}"
                )
        if not self.classes[0].online:
            raise UsageError(f"the first class, {self.classes[0].name}, stores metadata and must be `online`")
        for name in self.default_classes:
            self.get_online_class(name)

    def get_online_class(self, name: str) -> StorageClass:
        """Return the class called `name`. Raise UsageError if there is none, or if it is an archive class."""
        for candidate in self.classes:
            if candidate.name.casefold() == name.strip().casefold():
                if not candidate.online:
                    raise UsageError(
                        f"{candidate.name} takes hours to read; only instant-access classes work"
                    )
                return candidate
        online_names = ", ".join(candidate.name for candidate in self.classes if candidate.online)
        raise UsageError(f"{self.provider} has no class {name!r}; its classes are {online_names}")


# A self-hosted store costs only capacity. The price is nominal: no decision depends on it.
OWN_STORE = PriceList("none", datetime.date(2027, 1, 2), (StorageClass("STANDARD", 0.01),))


class Policy(Struct, frozen=True):
    """The prices, the enabled classes and the settings of placement and BatchGC."""

    prices: PriceList
    classes: Annotated[tuple[StorageClass, ...], Meta(min_length=1)]
    """The enabled classes, hottest first. A tier is an index into them."""
    container_bytes: int = DEFAULT_CONTAINER_BYTES
    gc_period_days: float = DEFAULT_GC_PERIOD_DAYS
    gc_strategy: GcStrategy = "expiry"
    payback_days: float = 90.0
    """The `payback` strategy rewrites a container if that recovers its cost within this many days."""
    payback_live_ratio: float | None = msgspec.field(default=None, name="payback_live_share")
    """If set, `payback` instead rewrites a container whose live fraction is below this value."""
    gc_pays_egress: bool = False
    """True where BatchGC runs outside the bucket's region."""
    horizon_days: float = 5 * 365.0
    """The assumed lifetime of a snapshot that has no expiry."""
    heuristic: Literal["history", "references"] = "history"
    """How future references are forecast: from the series' history, or from `expected_references`."""
    expected_references: int = 5
    """The total number of references to a block that the InftyDedup paper's heuristic assumes."""

    @property
    def class_names(self) -> list[str]:
        return [storage_class.name for storage_class in self.classes]

    @property
    def class_labels(self) -> list[str]:
        """The names of all storage classes that requests to the store specify."""
        return list(filter(None, map(self.get_class_label, range(len(self.classes)))))

    @property
    def is_self_hosted(self) -> bool:
        return self.prices == OWN_STORE

    @property
    def metadata_policy(self) -> Policy:
        """A policy whose tier 0 is the bucket's default class, which stores metadata even if not enabled."""
        return replace(self, classes=self.prices.classes[:1])

    def get_class_label(self, tier: int) -> str | None:
        """Return the class name for requests, or None for a single-class store, which may reject any name."""
        return self.classes[tier].name if len(self.prices.classes) > 1 else None

    def get_tier(self, class_name: str) -> int:
        """Return the index of `class_name` in `classes`."""
        return self.class_names.index(class_name)
