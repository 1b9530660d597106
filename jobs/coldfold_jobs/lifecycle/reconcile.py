"""Removes lost addresses from the index and the recipes, and updates the state of every snapshot.

Restores rely on one invariant: a committed recipe contains only addresses of confirmed valid slots,
addresses in open plans, and MISSING_ADDRESS. So the commit that invalidates a slot also removes it from the
index and from every recipe. The recipe keeps the block's fingerprint, so that it can be requested again.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
from msgspec.structs import replace

from coldfold_common.errors import DamageError
from coldfold_jobs.lifecycle.deadlines import is_blocked_only_by_overdue_uploaders
from coldfold_jobs.recipe_parts import RecipePart, iter_recipe_parts
from coldfold_jobs.run import JobRun
from coldfold_storage import layout, lifecycle
from coldfold_storage.addresses import MISSING_ADDRESS, get_first_address
from coldfold_storage.arrays import FINGERPRINT_DTYPE, Fingerprints, Ints, Mask
from coldfold_storage.containers import read_slot_table
from coldfold_storage.intervals import Intervals
from coldfold_storage.recipes import (
    ProcessedRecipe,
    RequestedBlocks,
    UnprocessedRecipe,
    filter_missing_blocks,
    write_part,
)
from coldfold_storage.snapshots import PartState, Snapshot
from coldfold_storage.state import RepositoryState
from coldfold_storage.store.base import Store

MAX_PLANNING_ATTEMPTS = 3
"""A block that its agent lacks at one position may be intact at another, which is tried this often."""


@dataclass
class LostBlocks:
    """Addresses that have become invalid in this run."""

    addresses: Intervals = field(default_factory=Intervals.from_ranges)
    unavailable_at_source: Mapping[tuple[str, int], tuple[Ints, Ints]] = field(default_factory=dict)
    """By snapshot id and part index, the positions and addresses of the blocks that its agent lacks."""
    identify: Callable[[Ints], tuple[Mask, Fingerprints]] | None = None
    """Maps addresses to a mask of those with a known fingerprint, and those fingerprints.

    Required if confirmed slots are lost: any recipe may use them, and finished ones have no fingerprints.
    """


def reconcile_state(run: JobRun, lost: LostBlocks | None = None) -> None:
    """Remove the `lost` addresses, abandon the plans of failed snapshots, and update every snapshot."""
    state, lost = run.state, lost or LostBlocks()
    affected: list[Snapshot] = []
    while True:
        failed_ids = {snapshot.id for snapshot in state.snapshots.values() if snapshot.state == "failed"}
        abandoned = state.get_pending_containers(failed_ids)
        state.close_containers(abandoned)
        lost.addresses |= abandoned.to_addresses()
        if not lost.addresses:
            break
        # A snapshot with a corrupt recipe fails here, and the next iteration abandons its plans.
        affected += _remove_from_recipes(run, lost)
        state.index.invalidate_entries(lost.addresses)
        lost = LostBlocks()
    _request_planning(state, affected)
    recovering = [snapshot for snapshot in state.snapshots.values() if _may_have_recovered(run, snapshot)]
    _update_awaited_containers(run)
    for snapshot in state.snapshots.values():
        previous_state = snapshot.state
        lifecycle.update_state(snapshot, is_blocked=is_blocked_only_by_overdue_uploaders(state, snapshot))
        if snapshot.state != previous_state:
            _record_transition(run, snapshot)
    revert_to_partial(run, recovering)


def fail_snapshot(run: JobRun, snapshot: Snapshot, reason: str) -> None:
    """Mark `snapshot` failed. `reconcile_state` must follow, to abandon the plans that others may await."""
    lifecycle.mark_failed(snapshot, reason)
    _record_transition(run, snapshot)
    run.report.record_problem(f"snapshot {snapshot.id} of {snapshot.system} failed: {reason}")


def _may_have_recovered(run: JobRun, snapshot: Snapshot) -> bool:
    """Return True if `snapshot` can have regained damaged blocks, so that its recipes must be read."""
    changes = (p.awaited_containers or layout.parse_run_number(p.key) == run.number for p in snapshot.parts)
    return snapshot.has_invalidated_blocks or (snapshot.state == "damaged" and any(changes))


def _record_transition(run: JobRun, snapshot: Snapshot) -> None:
    run.report.add_count(f"snapshots_{snapshot.state}")
    snapshot.deadline_start = snapshot.inactivity_start = None
    if snapshot.terminal_at is None:
        snapshot.terminal_at = run.now
        run.consumed_keys += (part.key for part in snapshot.manifest.parts)


def _request_planning(state: RepositoryState, affected: list[Snapshot]) -> None:
    """Have BatchDedup plan the `affected` snapshots again, if any agent or copy might supply blocks."""
    if not affected:
        return
    has_source = state.index.has_copies or any(
        snapshot.state == "submitted" or any(part.requestable_count for part in snapshot.parts)
        for snapshot in state.snapshots.values()
    )
    for snapshot in affected:
        snapshot.needs_replanning = has_source and snapshot.state != "failed"


def _update_awaited_containers(run: JobRun) -> None:
    """Remove closed containers from every part, and drop the fingerprints that a complete part has kept."""
    pending, store = run.state.get_pending_containers(), run.repository.store
    for snapshot in run.state.snapshots.values():
        for part_index, part in enumerate(snapshot.parts):
            if not part.awaited_containers:
                continue
            awaited = Intervals.from_ranges(part.awaited_containers) & pending
            part = snapshot.parts[part_index] = replace(part, awaited_containers=awaited.to_ranges())
            if part.requested_count and not awaited and not part.missing_count:
                try:
                    recipe = ProcessedRecipe.read(store, part.key)
                    snapshot.parts[part_index] = write_part(store, run.make_key("recipe"), recipe, pending)
                except DamageError as error:
                    _mark_part_missing(snapshot, part_index)
                    run.report.record_problem(str(error))


def _mark_part_missing(snapshot: Snapshot, part_index: int) -> None:
    """Count all blocks of a part with an unreadable recipe as missing: it may contain invalid addresses."""
    block_count = snapshot.manifest.parts[part_index].block_count
    snapshot.parts[part_index] = replace(snapshot.parts[part_index], missing_count=block_count)


def _remove_from_recipes(run: JobRun, lost: LostBlocks) -> list[Snapshot]:
    """Rewrite the recipes that contain `lost` addresses, and return their snapshots."""
    store, runtime = run.repository.store, run.repository.runtime
    container_ids, pending = lost.addresses.to_container_ids(), run.state.get_pending_containers()
    candidates = [
        (snapshot, part)
        for snapshot in run.state.snapshots.values()
        for part in iter_recipe_parts(snapshot)
        if lost.identify
        or ((awaited := part.state.awaited_containers) and Intervals.from_ranges(awaited) & container_ids)
    ]

    def rewrite_part(candidate: tuple[Snapshot, RecipePart]) -> PartState | DamageError | None:
        try:
            recipe = _read_without_lost_blocks(store, lost, *candidate)
        except DamageError as error:
            return error
        return write_part(store, run.make_key("recipe"), recipe, pending) if recipe else None

    results = list(runtime.map(rewrite_part, candidates, runtime.count_cores()))
    affected = []
    for (snapshot, part), result in zip(candidates, results, strict=True):
        if result is None or snapshot.state == "failed":
            continue
        if isinstance(result, PartState):
            snapshot.parts[part.part_index] = result
            affected.append(snapshot)
        elif snapshot.is_terminal:
            _mark_part_missing(snapshot, part.part_index)
            run.report.record_problem(str(result))
        else:
            fail_snapshot(run, snapshot, str(result))
    return affected


def _read_without_lost_blocks(
    store: Store, lost: LostBlocks, snapshot: Snapshot, part: RecipePart
) -> ProcessedRecipe | None:
    """Return the part's recipe with the `lost` blocks missing and requested, or None if it has none."""
    recipe = part.read(store)
    if not recipe.get_stored_addresses() & lost.addresses:
        return None
    addresses = recipe.expand_addresses()
    lost_positions = np.flatnonzero(lost.addresses.contains(addresses))
    positions = np.setdiff1d(lost_positions, recipe.requested.positions, assume_unique=True)
    if not snapshot.is_terminal:
        submitted = UnprocessedRecipe.read_part(store, part.submitted)
        fingerprints, units = submitted.fingerprints[positions], submitted.units[positions]
    elif lost.identify:
        is_known, fingerprints = lost.identify(addresses[positions])
        positions, units = positions[is_known], np.zeros(len(fingerprints), np.uint16)
    else:
        positions, fingerprints, units = positions[:0], np.empty(0, FINGERPRINT_DTYPE), np.empty(0, np.uint16)
    is_unavailable = np.full(len(positions), snapshot.is_terminal)
    requested = recipe.requested.concatenate(RequestedBlocks(positions, fingerprints, units, is_unavailable))
    requested = requested.take(np.argsort(requested.positions))

    if unavailable := lost.unavailable_at_source.get((snapshot.id, part.part_index)):
        requested.unavailable_at_source[np.isin(requested.positions, unavailable[0])] = True
    if snapshot.planning_count >= MAX_PLANNING_ATTEMPTS:
        for (snapshot_id, _), (_, unfilled) in lost.unavailable_at_source.items():
            if snapshot_id == snapshot.id:
                requested.unavailable_at_source[np.isin(addresses[requested.positions], unfilled)] = True
    addresses[lost_positions] = MISSING_ADDRESS
    return ProcessedRecipe.from_addresses(addresses, requested)


def revert_to_partial(run: JobRun, snapshots: Iterable[Snapshot]) -> None:
    """Mark as `partial` those of `snapshots` that `select_undamaged` selects."""
    for snapshot in select_undamaged(run.repository.store, run.state, snapshots):
        lifecycle.mark_partial(snapshot)
        run.report.add_count("snapshots_partial")


def select_undamaged(store: Store, state: RepositoryState, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    """Return the `damaged` ones among `snapshots` that lack only blocks that were never stored.

    A snapshot is not selected if its recipe, or the slot table of a damaged container, is unreadable: the
    `damaged` state keeps damaged slots in quarantine, and they may be the last copy.
    """
    get_damaged_fingerprints = cache(partial(_read_damaged_fingerprints, store, state))

    def is_undamaged(snapshot: Snapshot) -> bool:
        try:
            fingerprints = _read_unsupplied_fingerprints(store, snapshot)
            # A block that was supplied at a second planning, and damaged later, has a size too.
            return bool(fingerprints) and fingerprints.isdisjoint(get_damaged_fingerprints())
        except DamageError:
            return False

    return [
        snapshot
        for snapshot in snapshots
        if snapshot.state == "damaged"
        and not (snapshot.faults or snapshot.needs_replanning or snapshot.awaits_containers)
        and is_undamaged(snapshot)
    ]


def _read_unsupplied_fingerprints(store: Store, snapshot: Snapshot) -> set[bytes]:
    """Return the fingerprints of the missing blocks, or an empty set if the recipe shows a damaged one.

    A block that is invalidated in a finished snapshot is recorded with size 0, or not at all.
    """
    fingerprints: set[bytes] = set()
    for part in iter_recipe_parts(snapshot):
        if part.state.missing_count:
            recipe = part.read(store)
            missing = filter_missing_blocks(recipe.expand_addresses(), recipe.requested)
            if np.count_nonzero(missing.units) != part.state.missing_count:
                return set()
            fingerprints.update(missing.fingerprints.tolist())
    return fingerprints


def _read_damaged_fingerprints(store: Store, state: RepositoryState) -> set[bytes]:
    damaged = Intervals.from_ranges(state.damaged_slots)
    fingerprints: set[bytes] = set()
    for container_id in damaged.to_container_ids().to_points().tolist():
        table = read_slot_table(store, container_id)
        addresses = get_first_address(container_id) + np.arange(len(table.sizes))
        fingerprints.update(table.fingerprints[damaged.contains(addresses) & (table.sizes > 0)].tolist())
    return fingerprints
