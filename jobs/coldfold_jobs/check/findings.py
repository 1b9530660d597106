"""The results of a check. Each task returns its own findings, and the driver merges them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np

from coldfold_common.errors import ColdfoldError, DamageError, TransientError
from coldfold_storage.addresses import get_first_address
from coldfold_storage.commits import Commit
from coldfold_storage.envelope import NewerFormatError
from coldfold_storage.intervals import Intervals
from coldfold_storage.state import RepositoryState
from coldfold_storage.tables.containers import ContainerColumns, ContainerRow

EMPTY_INTERVALS = Intervals.from_ranges()


@dataclass(kw_only=True)
class CheckFindings:
    """What is wrong in a repository, and the corrections that `repair` can derive."""

    damage: dict[str, str] = field(default_factory=dict)
    """By object key, why the object is missing, corrupt or inconsistent."""
    warnings: dict[str, str] = field(default_factory=dict)
    """By object key, errors that a crash can also cause and that affect no restore."""
    read_errors: dict[str, str] = field(default_factory=dict)
    """By object key, why the store refused to return the object. Its content may be intact."""
    faults: dict[tuple[str, str], str] = field(default_factory=dict)
    """By snapshot id and object key, why the snapshot cannot be restored."""

    unreadable_slots: Intervals = EMPTY_INTERVALS
    """Addresses whose stored bytes are missing or corrupt."""
    undecryptable_slots: Intervals = EMPTY_INTERVALS
    """Addresses that match their checksums, but must not be used until they pass a check with the key."""
    verified_slots: Intervals = EMPTY_INTERVALS
    """Addresses that the state records as damaged, but that this check has read intact."""
    actual_sizes: dict[int, int | None] = field(default_factory=dict)
    """By id of a damaged container, its size when it was checked, or None if it was missing."""

    corrected_rows: dict[int, ContainerRow] = field(default_factory=dict)
    """By container id, the right row where the containers table has a wrong one or none."""
    without_slot_table: Intervals = EMPTY_INTERVALS
    """The ids of the containers whose hot slot table is unreadable."""
    resized_containers: Intervals = EMPTY_INTERVALS
    """The ids of the containers with an unexpected size. Only a read shows which slots are intact."""
    recipes_to_rewrite: dict[tuple[str, int], str] = field(default_factory=dict)
    """By snapshot id and part index, the key of the readable copy of a recipe whose other copy is damaged."""
    is_index_inconsistent: bool = False

    @property
    def missing_containers(self) -> Intervals:
        return Intervals.from_points([key for key, size in self.actual_sizes.items() if size is None])

    def merge(self, others: Iterable[CheckFindings]) -> Self:
        """Add `others` to these findings. Dictionaries are sorted, so that task order has no effect."""
        sources = [self, *others]
        for attribute in fields(self):
            values = [getattr(source, attribute.name) for source in sources]
            if isinstance(values[0], Intervals):
                setattr(self, attribute.name, Intervals.union(values))
            elif isinstance(values[0], dict):
                merged = {key: value for mapping in values for key, value in mapping.items()}
                setattr(self, attribute.name, dict(sorted(merged.items())))
            else:
                setattr(self, attribute.name, any(values))
        return self

    def record_fault(self, snapshot_id: str, key: str, error: str) -> None:
        """Record that the object `key` is damaged, and that the snapshot cannot be restored without it."""
        self.damage[key] = self.faults[snapshot_id, key] = error

    def correct_rows(self, containers: ContainerColumns) -> ContainerColumns:
        """Return `containers` with `corrected_rows` applied."""
        unchanged = containers.select(~np.isin(containers.ids, list(self.corrected_rows)))
        corrected = ContainerColumns.from_rows(self.corrected_rows.values())
        return ContainerColumns.concatenate([unchanged, corrected])


@dataclass
class Inspection:
    """A committed state, with the findings about it."""

    commit: Commit
    state: RepositoryState
    containers: ContainerColumns
    """The containers table, with the corrections applied."""
    findings: CheckFindings
    is_state_reconstructed: bool = False
    """True if the state object was unreadable, and `state` was derived from the catalogues."""
    is_table_complete: bool = True
    """False if the state was reconstructed, or a file of the containers table was unreadable."""


def get_slot_addresses(container_id: int) -> Intervals:
    """Return every address that a slot of the container can have."""
    return Intervals(*get_first_address(np.array([[container_id], [container_id + 1]])))


@contextmanager
def record_damage(errors: dict[str, str], key: str) -> Iterator[None]:
    """Suppress DamageError, and store its message in `errors[key]`."""
    try:
        yield
    except DamageError as error:
        errors[key] = str(error)


@contextmanager
def record_read_errors(findings: CheckFindings, key: str) -> Iterator[None]:
    """Suppress and record denied access and offline storage classes. A failing store aborts the check."""
    try:
        yield
    except DamageError, TransientError, NewerFormatError:
        raise
    except ColdfoldError as error:
        findings.read_errors[key] = str(error)
