"""Distributes work among tasks: groups items, addresses messages, and sorts the payloads received."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from coldfold_storage.arrays import Ints, find_group_starts
from coldfold_storage.tables.containers import ContainerColumns


def filter_by_type[Payload](payload_type: type[Payload], payloads: Iterable[object]) -> list[Payload]:
    """Return the payloads that are instances of `payload_type`."""
    return [payload for payload in payloads if isinstance(payload, payload_type)]


def split_by_destination(destinations: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct destination with the indexes at which it occurs, in ascending order."""
    order = np.argsort(destinations, kind="stable")
    for start, end in pairwise([*find_group_starts(destinations[order]).tolist(), len(order)]):
        yield int(destinations[order[start]]), order[start:end]


class ContainerRanges(NamedTuple):
    """A partition of all container ids into consecutive ranges, one for each task of a stage."""

    first_ids: Ints

    @classmethod
    def from_ids(cls, sorted_ids: Ints, range_size: int) -> Self:
        """Put `range_size` of `sorted_ids` into each range. There is always at least one range."""
        return cls(np.append(0, sorted_ids[range_size::range_size]))

    def split_containers(self, containers: ContainerColumns) -> list[ContainerColumns]:
        """Return the rows of `containers` in each range."""
        bounds = [*np.searchsorted(containers.ids, self.first_ids).tolist(), len(containers.ids)]
        return [containers.select(slice(start, end)) for start, end in pairwise(bounds)]

    def route(self, container_ids: Ints) -> Iterator[tuple[int, Ints]]:
        """Yield the index of each range that has any of `container_ids`, with their indexes."""
        return split_by_destination(np.searchsorted(self.first_ids, container_ids, "right") - 1)


def group_by_weight[Item](
    items: Iterable[Item], get_weight: Callable[[Item], int], max_weight: int, max_items: int
) -> list[list[Item]]:
    """Split `items` into consecutive groups. An item above `max_weight` forms a group alone."""
    groups: list[list[Item]] = []
    total = 0
    for item in items:
        if not groups or total + get_weight(item) > max_weight or len(groups[-1]) == max_items:
            groups.append([])
            total = 0
        groups[-1].append(item)
        total += get_weight(item)
    return groups
