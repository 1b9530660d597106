"""The driver of BatchGC. A long collection commits in slices, and releases the lease between them."""

from collections.abc import Iterator
from functools import partial

import msgspec
import numpy as np
from msgspec.structs import replace

from coldfold_jobs.engines.base import Engine
from coldfold_jobs.finalize import finalize_snapshots
from coldfold_jobs.gc.mark import load_mark_inputs
from coldfold_jobs.gc.plan import ExpiryPlan, GcPlan, GcSummary, plan_expiry, plan_gc
from coldfold_jobs.gc.remap import Moves, Remap
from coldfold_jobs.gc.rewrite import RewriteResult, repoint_recipes, rewrite_containers
from coldfold_jobs.gc.sweep import sweep_objects
from coldfold_jobs.inventory import build_inventory
from coldfold_jobs.lifecycle.ingest import add_to_histories, ingest_manifests
from coldfold_jobs.lifecycle.reconcile import LostBlocks, reconcile_state
from coldfold_jobs.reindex import index_containers
from coldfold_jobs.report import JobReport
from coldfold_jobs.run import JobRun, run_job
from coldfold_storage import layout
from coldfold_storage.clock import has_reference_clock
from coldfold_storage.commits import Commit, read_at_newest_commit
from coldfold_storage.intervals import Intervals
from coldfold_storage.lease import MAX_POLL_SECONDS
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import HOUR, MINUTE
from coldfold_storage.state import RepositoryState, read_state
from coldfold_storage.store.base import ObjectInfo
from coldfold_storage.tables.containers import ContainerColumns

SLICE_SECONDS = 20 * MINUTE
"""No rewrite starts later than this in a slice."""
WAIT_BETWEEN_SLICES_SECONDS = 6 * HOUR
MAX_INVALID_ENTRY_RATIO = 0.1
MAX_INVALID_RANGES = 10_000
"""Above either, the index is rewritten: every batch reads invalid entries, and every commit their ranges."""


class GcReport(JobReport):
    """A job report with the plan of the first slice."""

    plan: GcSummary = msgspec.field(default_factory=GcSummary)


def preview_gc(repository: Repository, engine: Engine, grace_seconds: float | None = None) -> GcReport:
    """Return the plan without acquiring the lease. Receipts that no job has ingested do not count."""
    now = repository.runtime.now()

    def make_report(commit: Commit) -> GcReport:
        state = read_state(repository.store, commit)
        add_to_histories(state)
        state.record_run_time(commit.time, now, is_clock_verified=has_reference_clock(repository))
        dropped, forgotten = _plan_expiry(repository, state, now, grace_seconds)
        state = state.copy_without_snapshots(dropped)
        mark_inputs = load_mark_inputs(repository, state, now)
        gc_plan = plan_gc(repository, engine, mark_inputs, commit.next_container_id, Intervals.from_ranges())
        summary = replace(gc_plan.summary, snapshots_dropped=dropped, snapshots_forgotten=forgotten)
        return GcReport("gc", problems=gc_plan.problems, damage_found=bool(gc_plan.problems), plan=summary)

    return read_at_newest_commit(repository.store, make_report)


def run_batch_gc(
    repository: Repository, engine: Engine, wait_seconds: float = 0.0, grace_seconds: float | None = None
) -> GcReport:
    """Collect garbage. `grace_seconds` overrides the undo, deletion and report retention periods."""
    report, id_limit = GcReport("gc"), None
    while True:
        step = partial(_run_slice, engine, report, id_limit)
        if (id_limit := run_job(repository, report, step, wait_seconds, grace_seconds=grace_seconds)) is None:
            return report
        repository.runtime.sleep(2 * MAX_POLL_SECONDS)
        wait_seconds = max(wait_seconds, WAIT_BETWEEN_SLICES_SECONDS)


def _plan_expiry(
    repository: Repository, state: RepositoryState, now: float, grace_seconds: float | None
) -> ExpiryPlan:
    undo_seconds = repository.timeouts.undo_seconds if grace_seconds is None else grace_seconds
    return plan_expiry(state.snapshots.values(), now, undo_seconds)


def _run_slice(engine: Engine, report: GcReport, id_limit: int | None, run: JobRun) -> int | None:
    """Run one slice. Return the `id_limit` for the next slice, or None if this is the last.

    `id_limit` is None for the first slice. Later ones rewrite only containers with lower ids.
    """
    ingest_manifests(run)
    finalize_snapshots(run)
    dropped, forgotten = _drop_dead_snapshots(run)

    with report.time_stage("verify"):
        mark_inputs = load_mark_inputs(run.repository, run.state, run.now)
        faulty, orphans = build_inventory(
            run.repository.store, mark_inputs.containers, mark_inputs.pending, run.next_container_id
        )
    with report.time_stage("mark"):
        rewritable_below = run.next_container_id if id_limit is None else id_limit
        plan = plan_gc(run.repository, engine, mark_inputs, rewritable_below, faulty)
    if id_limit is None:
        report.plan = plan.summary
    report.plan.snapshots_dropped |= dropped
    report.plan.snapshots_forgotten += forgotten
    for problem in plan.problems:
        report.record_damage(problem)
    if missing := faulty - Intervals.from_points(plan.deletions) - mark_inputs.quarantined:
        report.record_damage(
            f"{missing.count_points()} containers or their slot tables are missing or truncated: "
            "run `coldfold check`"
        )

    with report.time_stage("rewrite"):
        rewritten, is_complete = rewrite_containers(run, engine, plan.rewrites, run.now + SLICE_SECONDS)
    for problem in sorted(problem for result in rewritten for problem in result.problems):
        report.record_damage(problem)
    with report.time_stage("update"):
        removed = _update_metadata(run, engine, mark_inputs.containers, plan, rewritten)
    with report.time_stage("sweep"):
        sweep_objects(run, [*orphans, *_iter_objects(removed)], dropped)
    # A slice that could read no container would fail again on the same ones.
    return None if is_complete or not any(result.old for result in rewritten) else rewritable_below


def _drop_dead_snapshots(run: JobRun) -> ExpiryPlan:
    dropped, forgotten = plan = _plan_expiry(run.repository, run.state, run.expiry_time, run.grace_seconds)
    for snapshot_id in forgotten:
        snapshot = run.state.snapshots[snapshot_id]
        snapshot.forgotten_at, snapshot.forgotten_by_expiry = run.now, True
    # Their open plans are abandoned, and the snapshots that awaited those containers are planned again.
    abandoned = run.state.drop_snapshots(dropped)
    reconcile_state(run, LostBlocks(abandoned.to_addresses()))
    run.report.add_count("snapshots_dropped", len(dropped))
    return plan


def _update_metadata(
    run: JobRun, engine: Engine, containers: ContainerColumns, plan: GcPlan, rewritten: list[RewriteResult]
) -> ContainerColumns:
    """Update the recipes, the containers table and the index, and return the removed containers."""
    state, report = run.state, run.report
    old = np.array([container for result in rewritten for container in result.old], np.int64)
    new = ContainerColumns.from_rows(container for result in rewritten for container in result.new)
    is_removed = np.isin(containers.ids, np.append(plan.deletions, old))
    removed = containers.select(is_removed)
    removed_addresses = Intervals.from_points(removed.ids).to_addresses()

    moved = Remap(Moves.concatenate([result.moves for result in rewritten]))
    if plan.copies or moved:
        repoint_recipes(run, engine, [plan.copies, moved], removed_addresses)
    kept = ContainerColumns.concatenate([containers.select(~is_removed), new])
    if removed_addresses:
        run.replace_containers_table(kept)
        state.remove_slots(removed_addresses)

    index = state.index
    index.set_has_copies(has_copies=plan.has_copies)
    invalid_count = index.row_count + new.slot_counts.sum() - kept.slot_counts.sum()
    is_bloated = (
        invalid_count > MAX_INVALID_ENTRY_RATIO * index.row_count
        or len(index.invalid_addresses) > MAX_INVALID_RANGES
    )
    index_containers(run, engine, new, rewrite=bool(index.invalid_addresses and is_bloated))

    report.add_count("containers_deleted", len(plan.deletions))
    report.add_count("containers_rewritten", len(old))
    report.add_count("containers_written", len(new.ids))
    report.add_count("bytes_freed", int(removed.sizes_bytes.sum() - new.sizes_bytes.sum()))
    return removed


def _iter_objects(containers: ContainerColumns) -> Iterator[ObjectInfo]:
    for row in containers.iter_rows():
        yield ObjectInfo(layout.make_container_key(row.uploader, row.id), row.size_bytes, 0.0)
        yield ObjectInfo(layout.make_slot_table_key(row.id), 0, 0.0)
