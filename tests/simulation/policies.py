"""Policies under which blocks of a few hundred bytes behave as real ones do."""

from msgspec.structs import replace

from coldfold_placement.policy import MIN_CONTAINER_BYTES, make_policy

ONE_CLASS = make_policy(container_bytes=MIN_CONTAINER_BYTES)

_AWS = make_policy("aws", classes="STANDARD,GLACIER_IR", container_bytes=MIN_CONTAINER_BYTES)
_SHRINKAGE = MIN_CONTAINER_BYTES / make_policy().container_bytes
HOT_AND_COLD = replace(
    _AWS,
    classes=tuple(
        replace(
            storage_class,
            put_per_1000=storage_class.put_per_1000 * _SHRINKAGE,
            get_per_1000=storage_class.get_per_1000 * _SHRINKAGE,
            minimum_bytes=int(storage_class.minimum_bytes * _SHRINKAGE),
        )
        for storage_class in _AWS.classes
    ),
)
"""Amazon's prices, with requests made cheaper as containers are made smaller."""
