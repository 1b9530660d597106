"""AWS in miniature: bytes cost more and containers are smaller, so the same decisions come with less data."""

from msgspec.structs import replace

from coldfold_placement.policy import load_provider_prices, select_enabled_classes
from coldfold_storage.policy import Policy


def make_scaled_policy(factor):
    prices = load_provider_prices("aws")
    classes = tuple(
        replace(
            storage_class,
            gb_month=storage_class.gb_month * factor,
            retrieval_per_gb=storage_class.retrieval_per_gb * factor,
            minimum_bytes=storage_class.minimum_bytes // factor,
        )
        for storage_class in prices.classes
    )
    prices = replace(prices, classes=classes, egress_per_gb=prices.egress_per_gb * factor)
    return Policy(prices, select_enabled_classes(prices), container_bytes=(16 << 20) // factor)
