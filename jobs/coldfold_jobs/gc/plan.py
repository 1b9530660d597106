"""Decides what BatchGC drops, deletes and rewrites, from hot metadata alone and without changing anything.

`gc --dry-run` prints the plan, and `gc` executes it.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from coldfold_common.errors import DamageError
from coldfold_jobs.engines.base import Engine
from coldfold_jobs.gc.copies import find_copies, merge_copies
from coldfold_jobs.gc.mark import MarkedRange, MarkInputs, mark_containers
from coldfold_jobs.gc.remap import NO_MOVES, Remap
from coldfold_placement.rewrites import GcAction, KeepReason, LiveRuns, RewriteCandidates, plan_rewrites
from coldfold_storage.addresses import get_slot_index
from coldfold_storage.arrays import Floats, Ints, Mask, Tiers
from coldfold_storage.containers import SlotTable, read_slot_table
from coldfold_storage.intervals import Intervals
from coldfold_storage.lifecycle import select_last_copies
from coldfold_storage.policy import GB, Policy
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import DAY
from coldfold_storage.snapshots import Snapshot

DropReason = Literal["expired", "forgotten", "failed"]


class KeptGarbage(msgspec.Struct):
    """Dead bytes of one storage class that are retained for one reason."""

    reason: str
    storage_class: str
    size_bytes: int
    monthly_cost_usd: float = msgspec.field(name="monthly_dollars")


class GcSummary(msgspec.Struct):
    """The totals of a plan, as `gc` reports them."""

    snapshots_dropped: dict[str, DropReason] = {}
    containers_deleted: int = 0
    containers_rewritten: int = 0
    bytes_freed: int = 0
    bytes_rewritten: int = 0
    bytes_changing_class: int = 0
    cost_usd: float = msgspec.field(default=0.0, name="dollars_spent")
    """Requests, retrieval and early deletion."""
    savings_usd: float = msgspec.field(default=0.0, name="dollars_saved")
    """Over the time that the containers would have stayed."""
    garbage_kept: list[KeptGarbage] = []
    snapshots_forgotten: list[str] = []
    """Expired after a clock jump or `expire`, and kept for the undo period."""


class ExpiryPlan(NamedTuple):
    """The ids of the snapshots to drop and to forget."""

    dropped: dict[str, DropReason]
    forgotten: list[str]
    """Expired snapshots whose `expiry_is_undoable`: they get the undo period of `forget` first."""


class ContainerRewrite(NamedTuple):
    """One container's live runs, and the target tier of each."""

    container: int
    live_bytes: int
    starts: Ints
    ends: Ints
    tiers: Tiers


class GcDecisions(NamedTuple):
    """The actions for one range of containers."""

    deletions: Ints
    rewrites: list[ContainerRewrite]
    totals: dict[str, float]
    """By the JSON keys of `GcSummary`."""
    garbage_kept: Counter[tuple[str, int]]
    """Bytes, by reason and tier."""
    problems: list[str]


class ContainerUsage(NamedTuple):
    """The live and dead bytes of one range of containers."""

    stored_bytes: Floats
    """By segment, with its share of the slot table."""
    garbage_bytes: Floats
    """By container."""
    is_excluded: Mask
    """By container: it must stay as it is, because it is quarantined or its slot table is unreadable."""
    problems: list[str]


class GcPlan(NamedTuple):
    """The containers to delete and to rewrite, and the duplicate blocks to merge."""

    summary: GcSummary
    deletions: Ints
    rewrites: list[ContainerRewrite]
    copies: Remap
    has_copies: bool
    problems: list[str]


def plan_expiry(snapshots: Collection[Snapshot], now: float, undo_seconds: float) -> ExpiryPlan:
    """Choose the snapshots to drop or forget. Held snapshots stay, and last copies do not expire."""
    last_copies, plan = select_last_copies(snapshots), ExpiryPlan({}, [])

    def is_undo_over(since: float) -> bool:
        return undo_seconds == 0 or now >= since + undo_seconds

    for snapshot in snapshots:
        has_expired = snapshot.manifest.expires is not None and now >= snapshot.manifest.expires
        if snapshot.held:
            continue
        if snapshot.forgotten_at is not None:
            if is_undo_over(snapshot.forgotten_at):
                plan.dropped[snapshot.id] = "expired" if snapshot.forgotten_by_expiry else "forgotten"
        elif snapshot.state == "failed":
            if is_undo_over(snapshot.terminal_at or 0.0):
                plan.dropped[snapshot.id] = "failed"
        elif has_expired and snapshot.is_terminal and snapshot.id not in last_copies:
            if snapshot.expiry_is_undoable and undo_seconds:
                plan.forgotten.append(snapshot.id)
            else:
                plan.dropped[snapshot.id] = "expired"
    return plan


def plan_gc(
    repository: Repository, engine: Engine, mark_inputs: MarkInputs, rewritable_below: int, faulty: Intervals
) -> GcPlan:
    """Mark the containers and choose an action for each. No block is moved onto a `faulty` container."""
    policy, index = repository.config.policy, mark_inputs.index
    copies = find_copies(repository, engine, index) if index.has_copies else NO_MOVES
    remap = merge_copies(repository, engine, mark_inputs, copies, faulty)
    now, quarantined = mark_inputs.now, mark_inputs.quarantined
    choose_actions = partial(_choose_range_actions, now, rewritable_below, quarantined)
    decisions = mark_containers(repository, engine, mark_inputs, remap, choose_actions)
    chosen = [rewrite for decision in decisions for rewrite in decision.rewrites]
    return GcPlan(
        summary=summarize_decisions(policy, decisions),
        deletions=np.concatenate([decision.deletions for decision in decisions]),
        rewrites=sorted(chosen, key=lambda rewrite: rewrite.container),
        copies=remap,
        has_copies=len(copies.counts) > 0,
        problems=sorted(problem for decision in decisions for problem in decision.problems),
    )


def _choose_range_actions(
    now: float, rewritable_below: int, quarantined: Intervals, repository: Repository, marked: MarkedRange
) -> GcDecisions:
    usage = measure_containers(repository, marked, exact=False)
    usage.is_excluded[quarantined.contains(marked.containers.ids)] = True
    return choose_gc_actions(repository.config.policy, now, rewritable_below, marked, usage)


def measure_containers(repository: Repository, marked: MarkedRange, *, exact: bool) -> ContainerUsage:
    """Compute the stored size of each live segment, and the garbage of each container.

    It reads the slot tables of partly dead containers, and with `exact` those of all containers that have
    several segments. Other segments get their container's mean slot size.
    """
    containers, (starts, ends, _), rows, _ = marked
    count = len(containers.ids)
    live_slots = np.bincount(rows, ends - starts, count)
    stored_bytes = (ends - starts) * (containers.sizes_bytes / containers.slot_counts)[rows]
    has_garbage = live_slots < containers.slot_counts
    needs_table = has_garbage | (exact & (np.bincount(rows, minlength=count) > 1))
    table_rows = np.flatnonzero(needs_table & (live_slots > 0)).tolist()

    def read_table(row: int) -> SlotTable | DamageError:
        try:
            return read_slot_table(repository.store, int(containers.ids[row]))
        except DamageError as error:
            return error

    is_excluded, problems = np.zeros(count, np.bool_), []
    first_indexes = np.searchsorted(rows, np.arange(count + 1))
    for row, table in zip(table_rows, repository.runtime.map(read_table, table_rows), strict=True):
        if isinstance(table, DamageError):
            is_excluded[row] = True
            problems.append(f"{table}: run `coldfold repair`")
            continue
        segments = slice(first_indexes[row], first_indexes[row + 1])
        first, end = get_slot_index(starts[segments]), get_slot_index(ends[segments])
        stored_bytes[segments] = (
            table.offsets[end] - table.offsets[first] + (end - first) * table.offsets[0] / len(table.sizes)
        )
    live_bytes = np.bincount(rows, stored_bytes, count)
    garbage_bytes = np.where(has_garbage, containers.sizes_bytes - live_bytes, 0.0)
    return ContainerUsage(stored_bytes, garbage_bytes, is_excluded, problems)


def choose_gc_actions(
    policy: Policy, now: float, rewritable_below: int, marked: MarkedRange, usage: ContainerUsage
) -> GcDecisions:
    """Apply the placement rules to one range of containers, and total their effects.

    Ids from `rewritable_below` up are not rewritten, so that a GC of several slices terminates.
    """
    containers, (starts, ends, demand), rows, _ = marked
    age_days = (now - containers.created).clip(0) / DAY
    candidates = RewriteCandidates(containers.tiers.astype(np.int64), age_days, containers.sizes_bytes)
    plan = plan_rewrites(policy, candidates, LiveRuns(rows, usage.stored_bytes, ends - starts, demand))
    # Independently of the placement rules, delete only containers that have no live segment.
    deleted = (plan.action == GcAction.DELETE) & (np.bincount(rows, minlength=len(containers.ids)) == 0)
    deleted &= ~usage.is_excluded
    rewritten = (plan.action == GcAction.REWRITE) & ~usage.is_excluded & (containers.ids < rewritable_below)
    live_bytes = containers.sizes_bytes - usage.garbage_bytes
    first_indexes = np.searchsorted(rows, np.arange(len(containers.ids) + 1))
    chosen = []
    for row in np.flatnonzero(rewritten):
        segments = slice(first_indexes[row], first_indexes[row + 1])
        runs = starts[segments], ends[segments], plan.target_tier[segments]
        chosen.append(ContainerRewrite(int(containers.ids[row]), int(live_bytes[row]), *runs))

    is_removed = deleted | rewritten
    changes_class = rewritten[rows] & (plan.target_tier != containers.tiers[rows])
    totals: dict[str, float] = {
        "containers_deleted": int(deleted.sum()),
        "containers_rewritten": int(rewritten.sum()),
        "bytes_freed": usage.garbage_bytes[is_removed].sum(),
        "bytes_rewritten": live_bytes[rewritten].sum(),
        "bytes_changing_class": usage.stored_bytes[changes_class].sum(),
        "dollars_spent": plan.cost_usd[is_removed].sum(),
        "dollars_saved": plan.savings_usd[is_removed].sum(),
    }
    garbage_kept: Counter[tuple[str, int]] = Counter()
    kept = ~is_removed & (usage.garbage_bytes > 0) & (plan.reason != KeepReason.NONE)
    for reason, tier in set(zip(plan.reason[kept].tolist(), containers.tiers[kept].tolist(), strict=True)):
        mask = kept & (plan.reason == reason) & (containers.tiers == tier)
        garbage_kept[KeepReason(reason).text, tier] = round(usage.garbage_bytes[mask].sum())
    return GcDecisions(containers.ids[deleted], chosen, totals, garbage_kept, usage.problems)


def summarize_decisions(policy: Policy, decisions: Sequence[GcDecisions]) -> GcSummary:
    """Add up the decisions for all ranges."""
    totals = {name: float(sum(d.totals[name] for d in decisions)) for name in decisions[0].totals}
    rounded = {name: total if name.startswith("dollars") else round(total) for name, total in totals.items()}
    summary = msgspec.convert(rounded, GcSummary)
    for (reason, tier), size_bytes in sorted(sum((d.garbage_kept for d in decisions), Counter()).items()):
        cost_usd = size_bytes * policy.classes[tier].gb_month / GB
        summary.garbage_kept.append(KeptGarbage(reason, policy.classes[tier].name, size_bytes, cost_usd))
    return summary
