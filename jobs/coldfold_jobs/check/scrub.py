"""Reads containers and listings, and verifies their checksums while BatchGC may be moving blocks.

Corrupt data is read a second time before it counts as damage, since a read may be corrupted in transit.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from coldfold_common.errors import ColdfoldError, DamageError
from coldfold_jobs.check.findings import CheckFindings, Inspection, get_slot_addresses, record_read_errors
from coldfold_jobs.engines.base import Engine, map_tasks
from coldfold_jobs.engines.routing import group_by_weight
from coldfold_jobs.inventory import ListingPart, iter_listing_parts
from coldfold_storage import layout
from coldfold_storage.addresses import MAX_SLOTS, get_first_address
from coldfold_storage.commits import Commit, read_at_newest_commit
from coldfold_storage.containers import SlotTable, read_any_slot_table
from coldfold_storage.envelope import compute_checksum, make_corruption_error
from coldfold_storage.intervals import Intervals
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.state import RepositoryState, read_state
from coldfold_storage.store.base import Bytes, Store, get_stored_size
from coldfold_storage.tables.containers import ContainerColumns, ContainerRow, read_containers
lazy from coldfold_jobs.check.selection import ReadPlan

HEADER_SLOT = MAX_SLOTS
"""Represents a container's embedded slot table among damaged addresses. No block has this slot index."""
MAX_TASK_BYTES = 1 << 30
MAX_TASK_CONTAINERS = 1024
MIN_TASK_COUNT = 16
TASK_LISTING_BYTES = 256 << 20
TASK_LISTING_PARTS = 512
_CONCURRENT_CONTAINER_READS = 3


class ScrubOptions(NamedTuple):
    """The damage that is already recorded, and two callbacks that only the local engine supports."""

    damaged_slots: Intervals
    undecryptable_slots: Intervals
    can_decrypt: Callable[[bytes, Bytes], bool] | None = None
    """Takes a fingerprint and the stored block."""
    on_bytes_read: Callable[[int], None] | None = None

    @classmethod
    def from_state(cls, state: RepositoryState) -> Self:
        """Return the options for a scrub without a key."""
        damaged_slots = Intervals.from_ranges(state.damaged_slots)
        return cls(damaged_slots, Intervals.from_ranges(state.undecryptable_slots))


def verify_data(
    repository: Repository, engine: Engine, inspection: Inspection, plan: ReadPlan, options: ScrubOptions
) -> None:
    """Read the data of `plan`, and add the results to `inspection`.

    After a failure, `inspection` is advanced to the newest state, and objects that BatchGC has removed in the
    meantime are not reported.
    """
    findings = scrub_containers(repository, engine, plan.containers, options)
    listings = scrub_listings(repository, engine, plan.snapshots)
    if listings.read_errors and not options.can_decrypt:
        # The jobs' role is expected to lack access to listings.
        inspection.findings.warnings[layout.LISTINGS] = (
            f"{len(listings.read_errors):,} listings were not checked: {min(listings.read_errors.values())}"
        )
        listings.read_errors = {}
    findings.merge([listings])
    while findings.damage or findings.read_errors:
        previous_ids = inspection.containers.ids
        if not _advance_to_newest_state(repository, inspection):
            break
        current = inspection.containers
        moved_slots = findings.undecryptable_slots - Intervals.from_points(current.ids).to_addresses()
        _discard_removed_objects(findings, inspection)
        if not moved_slots:
            break
        # BatchGC has no key, so it copies an undecryptable block whose checksum matches.
        is_new = ~np.isin(current.ids, previous_ids) & (current.uploaders == layout.GC_UPLOADER)
        findings.merge([scrub_containers(repository, engine, current.select(is_new), options)])
    inspection.findings.merge([findings])


def scrub_containers(
    repository: Repository, engine: Engine, containers: ContainerColumns, options: ScrubOptions
) -> CheckFindings:
    """Read `containers` entirely, and verify each slot."""
    task_bytes = min(MAX_TASK_BYTES, int(containers.sizes_bytes.sum()) // MIN_TASK_COUNT)
    rows = containers.iter_rows()
    groups = group_by_weight(rows, lambda row: row.size_bytes, task_bytes, MAX_TASK_CONTAINERS)
    return CheckFindings().merge(map_tasks(repository, engine, _scrub_group, options, groups))


def read_actual_sizes(
    store: Store, scrubbed: ContainerColumns, findings: CheckFindings
) -> dict[int, ContainerRow]:
    """Return corrected rows for the resized containers among `scrubbed`, except those with read errors.

    Their slots have been verified, so recording the size keeps later checks from reading them again.
    """
    rows = {}
    for row in scrubbed.iter_rows():
        key = layout.make_container_key(row.uploader, row.id)
        size_bytes = None if key in findings.read_errors else get_stored_size(store, key)
        if size_bytes is not None and size_bytes != row.size_bytes:
            rows[row.id] = row._replace(size_bytes=size_bytes)
    return rows


def scrub_listings(repository: Repository, engine: Engine, snapshots: Iterable[Snapshot]) -> CheckFindings:
    """Read the encrypted listings of `snapshots`, and compare their checksums with the manifests."""
    parts = iter_listing_parts(snapshots)
    groups = group_by_weight(parts, lambda part: part.size_bytes, TASK_LISTING_BYTES, TASK_LISTING_PARTS)
    return CheckFindings().merge(map_tasks(repository, engine, _scrub_parts, None, groups))


def _scrub_group(
    options: ScrubOptions, repository: Repository, rows: list[ContainerRow]
) -> Iterator[CheckFindings]:
    def scrub_container(row: ContainerRow) -> CheckFindings:
        key, findings = layout.make_container_key(row.uploader, row.id), CheckFindings()
        with record_read_errors(findings, key):
            first = _verify_container(options, repository.store, row)
            second = _verify_container(options, repository.store, row) if first.unreadable_slots else first
            if second.unreadable_slots and second.unreadable_slots - first.unreadable_slots:
                raise ColdfoldError(f"two reads of {key} differ: check the network and this host's memory")
            findings = second
        if options.on_bytes_read:
            options.on_bytes_read(row.size_bytes)
        return findings

    yield CheckFindings().merge(repository.runtime.map(scrub_container, rows, _CONCURRENT_CONTAINER_READS))


def _verify_container(options: ScrubOptions, store: Store, row: ContainerRow) -> CheckFindings:
    """Read a container once. Slots that are already recorded as damaged are not reported again."""
    key, addresses = layout.make_container_key(row.uploader, row.id), get_slot_addresses(row.id)
    findings, table = CheckFindings(), None
    try:
        table = read_any_slot_table(store, row.id, [row.uploader])
        data = memoryview(store.get(key, 0, table.container_bytes))
    except DamageError as error:
        unreadable, message = addresses, str(error) if table else f"{key} has no readable slot table: {error}"
    else:
        corrupt, undecryptable = _find_invalid_slots(options, table, data)
        first_address = get_first_address(row.id)
        unreadable = Intervals.from_points([first_address + slot for slot in corrupt + undecryptable])
        if undecryptable:
            undecryptable_slots = Intervals.from_points([first_address + slot for slot in undecryptable])
            findings.undecryptable_slots = undecryptable_slots - options.damaged_slots
            cause = f"its uploader stored {len(undecryptable)} blocks that fail decryption"
        elif corrupt == [HEADER_SLOT]:
            cause = "its embedded slot table differs from the hot copy; its blocks are intact"
        else:
            cause = f"{len(corrupt) - (HEADER_SLOT in corrupt)} of its blocks do not match their checksums"
        message = str(make_corruption_error(key, cause))
        if damaged := addresses & options.damaged_slots:
            findings.verified_slots = damaged - unreadable
            if not options.can_decrypt:
                findings.verified_slots -= options.undecryptable_slots
    findings.unreadable_slots = unreadable - options.damaged_slots
    if findings.unreadable_slots:
        findings.damage[key], findings.actual_sizes[row.id] = message, get_stored_size(store, key)
    return findings


def _find_invalid_slots(
    options: ScrubOptions, table: SlotTable, data: memoryview
) -> tuple[list[int], list[int]]:
    """Return the slots that fail their checksums, and the others that fail `options.can_decrypt`."""
    corrupt, undecryptable = [], []
    header, fingerprints = table.header, table.fingerprints.tobytes()
    if bytes(data[: len(header)]) != header:
        corrupt.append(HEADER_SLOT)
    for slot, (start, end) in enumerate(pairwise(table.offsets.tolist())):
        if start == end:
            continue
        if not table.is_intact(slot, block := data[start:end]):
            corrupt.append(slot)
        elif options.can_decrypt and not options.can_decrypt(fingerprints[32 * slot : 32 * slot + 32], block):
            undecryptable.append(slot)
    return corrupt, undecryptable


def _scrub_parts(_: None, repository: Repository, parts: list[ListingPart]) -> Iterator[CheckFindings]:
    findings = CheckFindings()

    def verify_once(part: ListingPart) -> None:
        checksum = compute_checksum(repository.store.get(part.key, 0, part.size_bytes))
        if part.checksum not in (None, checksum):
            cause = f"its checksum is {checksum:016x}, expected {part.checksum:016x}"
            raise make_corruption_error(part.key, cause)

    def verify_part(part: ListingPart) -> None:
        with record_read_errors(findings, part.key):
            with suppress(DamageError):
                return verify_once(part)
            try:
                verify_once(part)
            except DamageError as error:
                findings.record_fault(part.snapshot_id, part.key, str(error))

    list(repository.runtime.map(verify_part, parts, workers=4))
    yield findings


def _advance_to_newest_state(repository: Repository, inspection: Inspection) -> bool:
    """Load the newest state and its containers into `inspection`. Return False if there is no newer one."""

    def load_state(commit: Commit) -> bool:
        if commit.number <= inspection.commit.number or commit.state_key == inspection.commit.state_key:
            return False
        state = read_state(repository.store, commit)
        if state.containers_table.files != inspection.state.containers_table.files:
            inspection.containers = read_containers(repository, state.containers_table.files)
        inspection.commit, inspection.state = commit, state
        return True

    try:
        return read_at_newest_commit(repository.store, load_state)
    except DamageError:
        # BatchGC cannot have run on an unreadable state.
        return False


def _discard_removed_objects(findings: CheckFindings, inspection: Inspection) -> None:
    """Discard the findings about containers and listings that the inspected state does not reference."""
    stored_ids = Intervals.from_points(inspection.containers.ids)

    def is_referenced(key: str) -> bool:
        if (container_id := layout.parse_container_id(key)) is not None:
            return bool(stored_ids.contains(np.array([container_id]))[0])
        return key.split("/")[2] in inspection.state.snapshots

    findings.unreadable_slots &= stored_ids.to_addresses()
    findings.undecryptable_slots &= stored_ids.to_addresses()
    findings.damage = {key: error for key, error in findings.damage.items() if is_referenced(key)}
    findings.read_errors = {key: error for key, error in findings.read_errors.items() if is_referenced(key)}
    findings.faults = {pair: error for pair, error in findings.faults.items() if is_referenced(pair[1])}
