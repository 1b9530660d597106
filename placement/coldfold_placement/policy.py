"""Loads price lists and builds a `Policy`. Every command imports this module, so it must not import NumPy."""

from collections.abc import Sequence
from pathlib import Path

from coldfold_common.errors import UsageError
from coldfold_storage.policy import (
    DEFAULT_CONTAINER_BYTES,
    DEFAULT_GC_PERIOD_DAYS,
    OWN_STORE,
    GcStrategy,
    Policy,
    PriceList,
    StorageClass,
)
lazy from coldfold_common.toml_files import load_toml

PROVIDERS = ("aws", "gcp", "azure")
MIB = 1 << 20
MIN_CONTAINER_BYTES = 4096
MAX_CONTAINER_BYTES = 256 * MIB

GC_STRATEGIES: tuple[GcStrategy, ...] = ("expiry", "payback", "empty")


def load_provider_prices(name: str) -> PriceList:
    """Load the bundled price list of one of PROVIDERS."""
    if name.lower() not in PROVIDERS:
        raise UsageError(f"unknown provider {name!r}; choose one of {', '.join(PROVIDERS)}")
    return load_toml(Path(__file__).with_name("price_lists") / f"{name.lower()}.toml", PriceList)


def make_policy(
    provider: str | None = None,
    prices_file: Path | None = None,
    classes: str | Sequence[str] | None = None,
    container_bytes: int = DEFAULT_CONTAINER_BYTES,
    gc_period_days: float = DEFAULT_GC_PERIOD_DAYS,
    gc_strategy: str = "expiry",
    gc_pays_egress: bool = False,
) -> Policy:
    """Validate the options of `init`. Without `provider` or `prices_file`, the store is self-hosted."""
    if provider and prices_file:
        raise UsageError(f"give --provider or --prices, not both (got {provider} and {prices_file})")
    if classes and not (provider or prices_file):
        raise UsageError("--classes needs --provider or --prices")
    if prices_file:
        prices = load_toml(prices_file, PriceList)
    else:
        prices = load_provider_prices(provider) if provider else OWN_STORE
    if not MIN_CONTAINER_BYTES <= container_bytes <= MAX_CONTAINER_BYTES:
        raise UsageError(f"--container-size is {container_bytes:,} bytes; it must be from 4 KiB to 256 MiB")
    if not 0 < gc_period_days <= 366:
        raise UsageError(f"--gc-period is {gc_period_days:g} days; it must be above 0 and at most 366")
    strategy = next((name for name in GC_STRATEGIES if name == gc_strategy.lower()), None)
    if strategy is None:
        raise UsageError(f"--gc-strategy is {gc_strategy!r}; choose one of {', '.join(GC_STRATEGIES)}")
    return Policy(
        prices=prices,
        classes=select_enabled_classes(prices, classes),
        container_bytes=container_bytes,
        gc_period_days=gc_period_days,
        gc_strategy=strategy,
        gc_pays_egress=gc_pays_egress,
    )


def select_enabled_classes(
    prices: PriceList, names: str | Sequence[str] | None = None
) -> tuple[StorageClass, ...]:
    """Return the classes in `names`, or else the price list's default classes, hottest first."""
    requested = names.split(",") if names and isinstance(names, str) else names or prices.default_classes
    selected = {prices.get_online_class(name) for name in requested}
    return tuple(
        storage_class
        for storage_class in prices.classes
        if storage_class in selected or (storage_class.online and not selected)
    )
