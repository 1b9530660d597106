"""Confirms the containers that receipts list, against their plans and the stored objects."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from coldfold_common.errors import AlreadyExistsError, DamageError, NotFoundError
from coldfold_jobs.lifecycle.reconcile import MAX_PLANNING_ATTEMPTS, LostBlocks
from coldfold_jobs.run import JobRun
from coldfold_storage import layout
from coldfold_storage.addresses import get_first_address
from coldfold_storage.arrays import Ints
from coldfold_storage.containers import SlotTable
from coldfold_storage.envelope import NewerFormatError, make_corruption_error
from coldfold_storage.intervals import Intervals
from coldfold_storage.plans import PlannedContainer, Receipt, UploadedContainer, UploadPlan
from coldfold_storage.snapshots import OpenPlan, Ranges
from coldfold_storage.state import RepositoryState
from coldfold_storage.store.base import Store, get_stored_size
from coldfold_storage.tables.containers import ContainerRow

_MAX_READERS = 8
_MAX_BLOCKS_IN_FLIGHT = 1 << 19
_NO_SLOTS = np.empty(0, np.int64)


class ConfirmedReceipts(NamedTuple):
    """The combined effect of the receipts of one run."""

    containers: list[ContainerRow]
    closed_ids: Intervals
    """The ids of the confirmed, the invalid and the released containers."""
    lost_blocks: LostBlocks
    active_snapshot_ids: set[str]
    """The snapshots whose agents showed progress."""


class _ReportedContainer(NamedTuple):
    """A container that a receipt lists, with a slot table that matches its plan."""

    plan: OpenPlan
    planned: PlannedContainer
    table: SlotTable


class _VerifiedContainer(NamedTuple):
    reported: _ReportedContainer
    row: ContainerRow | None
    """None if the whole container is invalid."""
    unfilled_slots: Ints
    """The slots whose blocks the agent lacks."""


def confirm_receipts(run: JobRun) -> ConfirmedReceipts:
    """Verify the containers in the run's receipts, and copy their slot tables. The state is not changed."""
    runtime = run.repository.runtime
    reader = _ReceiptReader(run)
    batches = runtime.map(reader.read_receipt, run.inputs.receipts, _choose_reader_count(run.state))
    results = runtime.map(lambda c: _verify_container(run, c), _drop_duplicates(chain.from_iterable(batches)))
    return _combine_results(filter(None, results), reader)


def _choose_reader_count(state: RepositoryState) -> int:
    """Bound the memory: a reader keeps a receipt and its plans, which grow with a recipe's first part."""
    parts = (part for plan in state.plans for part in state.snapshots[plan.snapshot_id].manifest.parts[:1])
    max_block_count = max((part.block_count for part in parts), default=1)
    return min(max(_MAX_BLOCKS_IN_FLIGHT // max_block_count, 1), _MAX_READERS)


class _ReceiptReader:
    """Matches receipts with the open plans, and collects their heartbeats and releases."""

    def __init__(self, run: JobRun) -> None:
        self._run, self._store, self._state, self._report = run, run.repository.store, run.state, run.report
        ranges = ((start, end, plan) for plan in run.state.plans for start, end in plan.pending)
        self._ranges = sorted(ranges, key=lambda pending_range: pending_range[0])
        self._starts = [start for start, _, _ in self._ranges]
        self.active_snapshot_ids: set[str] = set()
        self.released: Ranges = []

    def read_receipt(self, key: str) -> list[_ReportedContainer]:
        """Return the pending containers that the receipt lists. A corrupt receipt is reported and deleted."""
        reported: list[_ReportedContainer] = []
        try:
            by_plan: dict[str, tuple[OpenPlan, list[UploadedContainer]]] = {}
            receipt = Receipt.read(self._store, key)
            if receipt.active_snapshots or receipt.released:
                self._record_notices(key, receipt)
            for container in receipt.containers:
                if plan := self._find_plan(container.container_id):
                    by_plan.setdefault(plan.key, (plan, []))[1].append(container)
            for plan, containers in by_plan.values():
                reported += self._match_plan(key, plan, containers)
        except NewerFormatError as error:
            self._report.record_problem(str(error))
            return []
        except NotFoundError as error:
            # The previous run deletes its receipts just after its commit, possibly after this run's listing.
            if error.key != key:
                self._report.record_problem(f"receipt {key} was skipped: {error}")
        except DamageError as error:
            self._report.record_problem(
                f"receipt {key} was skipped, and `coldfold upload` will write another: {error}"
            )
        self._run.consumed_keys.append(key)
        return reported

    def _record_notices(self, key: str, receipt: Receipt) -> None:
        """Record heartbeats and releases, but only for open plans of the system that wrote `key`."""
        active_ids = set(receipt.active_snapshots)
        for start, end, plan in self._ranges:
            if key.startswith(layout.make_receipt_prefix(self._state.snapshots[plan.snapshot_id].system)):
                self.active_snapshot_ids.update({plan.snapshot_id} & active_ids)
                overlaps = ((max(start, first), min(end, stop)) for first, stop in receipt.released)
                self.released.extend([(first, stop) for first, stop in overlaps if first < stop])

    def _find_plan(self, container_id: int) -> OpenPlan | None:
        """Return None if the container is confirmed or abandoned, so that a late receipt has no effect."""
        index = bisect_right(self._starts, container_id) - 1
        return self._ranges[index][2] if index >= 0 and container_id < self._ranges[index][1] else None

    def _match_plan(
        self, key: str, plan: OpenPlan, containers: list[UploadedContainer]
    ) -> Iterator[_ReportedContainer]:
        system = self._state.snapshots[plan.snapshot_id].system
        if not key.startswith(prefix := layout.make_receipt_prefix(system)):
            raise make_corruption_error(
                key, f"it lists a container of {system}, expected only under {prefix}"
            )
        planned_by_id = {c.container_id: c for c in UploadPlan.read(self._store, plan.key).iter_containers()}
        for container in containers:
            planned = planned_by_id[container.container_id]
            table = SlotTable.decode(container.container_id, container.slot_table)
            if mismatch := planned.find_mismatch(table, system):
                raise make_corruption_error(key, f"container {container.container_id:x} has {mismatch}")
            yield _ReportedContainer(plan, planned, table)


def _drop_duplicates(containers: Iterable[_ReportedContainer]) -> Iterator[_ReportedContainer]:
    seen_ids: set[int] = set()
    for container in containers:
        if container.table.container_id not in seen_ids:
            seen_ids.add(container.table.container_id)
            yield container


def _verify_container(run: JobRun, reported: _ReportedContainer) -> _VerifiedContainer | None:
    """Compare the stored object's size with the slot table. Return None to leave the container pending."""
    plan, _, table = reported
    store, key, has_blocks = run.repository.store, table.container_key, table.sizes.any()
    stored_bytes = get_stored_size(store, key)
    if stored_bytes is None and has_blocks:
        run.report.record_problem(f"a receipt lists {key}, which is not stored: run `coldfold upload` again")
        return None
    row, unfilled = None, np.arange(len(table.sizes))
    if stored_bytes == table.container_bytes and has_blocks and _copy_slot_table(store, table):
        row, unfilled = ContainerRow.from_slot_table(table, run.now), np.flatnonzero(table.sizes == 0)
    elif stored_bytes is not None:
        run.report.record_problem(
            f"{key} ({stored_bytes} bytes) does not match the slot table in its receipt "
            f"({table.container_bytes} bytes); its blocks are planned again"
        )
        # The object is at fault and not the source, so the same agent may be asked again.
        if run.state.snapshots[plan.snapshot_id].planning_count < MAX_PLANNING_ATTEMPTS:
            unfilled = _NO_SLOTS
    return _VerifiedContainer(reported, row, unfilled)


def _copy_slot_table(store: Store, table: SlotTable) -> bool:
    """Store the hot copy, unless an interrupted run has. Return False if a different copy exists."""
    try:
        store.create(layout.make_slot_table_key(table.container_id), table.encoded)
    except AlreadyExistsError:
        return False
    return True


def _combine_results(results: Iterable[_VerifiedContainer], reader: _ReceiptReader) -> ConfirmedReceipts:
    rows, closed_ids, snapshot_ids = [], [], set()
    unfilled_by_part: dict[tuple[str, int], list[Ints]] = defaultdict(list)
    for (plan, planned, table), row, slots in results:
        closed_ids.append(table.container_id)
        snapshot_ids.add(plan.snapshot_id)
        if row:
            rows.append(row)
        if len(slots):
            columns = [planned.positions[slots], get_first_address(table.container_id) + slots]
            unfilled_by_part[plan.snapshot_id, plan.part_index].append(np.stack(columns))
    unavailable = {part: tuple(np.hstack(columns)) for part, columns in unfilled_by_part.items()}
    unfilled = Intervals.union(Intervals.from_points(addresses) for _, addresses in unavailable.values())
    closed = Intervals.from_points(closed_ids) | Intervals.from_ranges(reader.released)
    unconfirmed = closed - Intervals.from_points([row.id for row in rows])
    lost = LostBlocks(unconfirmed.to_addresses() | unfilled, unavailable)
    return ConfirmedReceipts(rows, closed, lost, snapshot_ids | reader.active_snapshot_ids)
