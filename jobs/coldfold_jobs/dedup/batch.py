"""The driver of BatchDedup: chooses a batch of snapshots, runs the stages and applies their results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from coldfold_jobs.check.presence import invalidate_mismatched_containers
from coldfold_jobs.dedup.messages import DedupBatch, PartTask, UnreadablePart, WrittenPlan, WrittenRecipe
from coldfold_jobs.dedup.stages import get_stored_to_source_ratio, run_stages
from coldfold_jobs.demand import forecast_snapshot_demands
from coldfold_jobs.engines.base import Engine
from coldfold_jobs.engines.routing import filter_by_type, group_by_weight
from coldfold_jobs.finalize import finalize_snapshots, needs_finalizing
from coldfold_jobs.index import BucketFiles, IndexView, choose_bucket_bits, choose_rows_per_task
from coldfold_jobs.lifecycle.deadlines import is_blocked_by_other_uploaders
from coldfold_jobs.lifecycle.ingest import ingest_manifests
from coldfold_jobs.lifecycle.reconcile import fail_snapshot, reconcile_state
from coldfold_jobs.recipe_parts import iter_recipe_parts
from coldfold_jobs.report import JobReport
from coldfold_jobs.run import JobInputs, JobRun, run_job
from coldfold_placement.packing import count_ids_to_reserve
from coldfold_storage.arrays import compute_offsets
from coldfold_storage.intervals import Intervals
from coldfold_storage.lifecycle import mark_planned
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import OpenPlan, Snapshot
from coldfold_storage.state import RepositoryState

MAX_BATCH_BLOCKS = 1 << 32
"""The blocks in excess of this count are planned in later commits, which bounds the size of a shuffle."""
MAX_GROUP_PARTS = 256
MAX_GROUP_ROWS = 1 << 22
TARGET_GROUP_COUNT = 1024


def run_batch_dedup(
    repository: Repository,
    engine: Engine,
    wait_seconds: float = 0.0,
    preferred_snapshot_id: str | None = None,
    *,
    verify_containers: bool = False,
) -> JobReport:
    """Plan batches until no snapshot awaits planning.

    `preferred_snapshot_id` gets the highest owner priority, because its agent is waiting to upload. With
    `verify_containers`, the stored containers that new snapshots use are compared with the store's object
    list before any becomes ready, so that lost blocks are planned again while their source or spool exists.
    """

    def has_work(inputs: JobInputs) -> bool:
        has_unplanned = bool(inputs.manifests or _select_unplanned(inputs.state))
        return has_unplanned or needs_finalizing(repository, inputs)

    report = JobReport("dedup")
    step = partial(_plan_batch, engine, preferred_snapshot_id, verify_containers)
    while run_job(repository, report, step, wait_seconds, has_work):
        pass
    return report


def _select_unplanned(state: RepositoryState) -> list[Snapshot]:
    return [snapshot for snapshot in state.snapshots.values() if snapshot.is_planning_due]


def _plan_batch(
    engine: Engine, preferred_snapshot_id: str | None, verify_containers: bool, run: JobRun
) -> bool:
    """Plan one batch, and return True if snapshots still await planning."""
    with run.report.time_stage("manifests"):
        ingest_manifests(run)
    finalize_snapshots(run)
    snapshots = _choose_snapshots(run.state, preferred_snapshot_id)
    if not snapshots:
        return False
    with run.report.time_stage("stages"):
        batch = _prepare_batch(run, snapshots)
        results = run_stages(run.repository, engine, batch, run.state.index.row_count)
    if batch.groups:
        batch.index.update_state(run.state.index, filter_by_type(BucketFiles, results))
    new_snapshots = [snapshot for snapshot in snapshots if snapshot.state == "submitted"]
    _apply_results(run, snapshots, results)
    if verify_containers:
        with run.report.time_stage("verify"):
            invalidate_mismatched_containers(run, engine, new_snapshots)
    reconcile_state(run)
    return bool(_select_unplanned(run.state))


def _choose_snapshots(state: RepositoryState, preferred_snapshot_id: str | None) -> list[Snapshot]:
    """Return the next batch in order of owner priority.

    Partial and damaged snapshots are included, because the batch may contain their missing blocks.
    """
    waiting = sorted(_select_unplanned(state), key=lambda snapshot: snapshot.manifest.created)
    if not waiting:
        return []
    chosen, *_ = group_by_weight(
        waiting, lambda snapshot: snapshot.manifest.block_count, MAX_BATCH_BLOCKS, len(waiting)
    )
    chosen += (
        snapshot
        for snapshot in state.snapshots.values()
        if not snapshot.is_planning_due
        and any(part.missing_count and part.requested_count for part in snapshot.parts)
    )
    overdue = state.overdue_uploaders
    preferred = state.snapshots.get(preferred_snapshot_id or "")
    overdue_preferred_system = preferred.system if preferred and preferred.uploader_name in overdue else None

    def get_priority(snapshot: Snapshot) -> tuple[bool, bool, float, float, str]:
        # An overdue agent loses its preference, so that one that always crashes loses ownership.
        outranks_preferred = (
            overdue_preferred_system not in (None, snapshot.system)
            and snapshot.needs_replanning
            and snapshot.uploader_name not in overdue
        )
        overdue_at, is_preferred = overdue.get(snapshot.uploader_name, 0.0), snapshot is preferred
        # The newest snapshot's source is the likeliest to be unchanged when its agent uploads.
        return not outranks_preferred, not is_preferred, overdue_at, -snapshot.manifest.created, snapshot.id

    return sorted(chosen, key=get_priority)


def _prepare_batch(run: JobRun, snapshots: list[Snapshot]) -> DedupBatch:
    """Group the parts of `snapshots` into tasks, number their rows and reserve their container ids."""
    state, bucket_entries = run.state, run.repository.config.bucket_entries
    tasks = [task for index, snapshot in enumerate(snapshots) for task in _iter_part_tasks(index, snapshot)]
    row_count = sum(task.rows.stop for task in tasks)
    group_rows = max(choose_rows_per_task(row_count, bucket_entries), row_count // TARGET_GROUP_COUNT)
    groups = group_by_weight(
        tasks, lambda task: task.rows.stop, min(group_rows, MAX_GROUP_ROWS), MAX_GROUP_PARTS
    )
    first_id = run.next_container_id
    for group in groups:
        first_row = 0
        for index, task in enumerate(group):
            stored_bytes = int(task.submitted.size_bytes * get_stored_to_source_ratio(task.submitted)) + 1
            id_count = count_ids_to_reserve(run.policy, task.submitted.block_count, stored_bytes)
            rows = slice(first_row, first_row + task.rows.stop)
            group[index] = task._replace(rows=rows, container_ids=run.reserve_container_ids(id_count))
            first_row = rows.stop
    bucket_bits = choose_bucket_bits(state.index.row_count + row_count, bucket_entries)
    return DedupBatch(
        run_number=run.number,
        policy=run.policy,
        index=IndexView(state.index, bucket_bits, run.number),
        pending=state.get_pending_containers() | Intervals.from_ranges([(first_id, run.next_container_id)]),
        groups=groups,
        group_first_rows=compute_offsets(np.array([group[-1].rows.stop for group in groups], np.int64)),
        demand=forecast_snapshot_demands(run.policy, state, snapshots, run.now),
        mean_stored_bytes=np.array([_compute_mean_stored_bytes(snapshot) for snapshot in snapshots]),
        allows_hotter_copies=np.array([s.state == "submitted" and not s.manifest.staged for s in snapshots]),
    )


def _iter_part_tasks(snapshot_index: int, snapshot: Snapshot) -> Iterator[PartTask]:
    """Yield a task for each part with blocks to look up. Its rows start at 0, and it has no ids yet."""
    if snapshot.state == "submitted":
        for part_index, submitted in enumerate(snapshot.manifest.parts):
            yield PartTask(snapshot_index, part_index, submitted, None, slice(submitted.block_count))
        return
    for part in iter_recipe_parts(snapshot):
        if row_count := min(part.state.missing_count, part.state.requested_count):
            yield PartTask(snapshot_index, part.part_index, part.submitted, part.state.key, slice(row_count))


def _compute_mean_stored_bytes(snapshot: Snapshot) -> float:
    stored_bytes = sum(part.size_bytes * get_stored_to_source_ratio(part) for part in snapshot.manifest.parts)
    return stored_bytes / max(snapshot.manifest.block_count, 1)


def _apply_results(run: JobRun, snapshots: list[Snapshot], results: Sequence[object]) -> None:
    """Record the plans and processed recipes that the stages wrote in the repository state."""
    parts: dict[int, list[WrittenRecipe]] = defaultdict(list)
    for recipe in sorted(filter_by_type(WrittenRecipe, results), key=lambda recipe: recipe.part_index):
        parts[recipe.snapshot_index].append(recipe)

    oldest_first = sorted(
        filter_by_type(WrittenPlan, results),
        key=lambda plan: (snapshots[plan.snapshot_index].manifest.created, plan[:2]),
    )
    for plan in oldest_first:
        snapshot = snapshots[plan.snapshot_index]
        open_plan = OpenPlan(
            plan.key, snapshot.id, plan.part_index, plan.containers, plan.size_bytes, run.now
        )
        run.state.add_plan(open_plan, has_copies=plan.copy_count > 0)
        if snapshot.state == "submitted":
            snapshot.new_blocks += plan.block_count - plan.copy_count
        if snapshot.inactivity_start is None:
            snapshot.inactivity_start = run.now
        run.report.add_count("blocks_to_upload", plan.block_count)
        run.report.add_count("bytes_to_upload", plan.size_bytes)
        run.report.add_count("hotter_copies", plan.copy_count)

    for index, snapshot in enumerate(snapshots):
        if snapshot.is_planning_due:
            snapshot.planning_count += 1
            snapshot.needs_replanning = False
            if not is_blocked_by_other_uploaders(run.state, snapshot):
                snapshot.deadline_start = run.now
            run.report.add_count("snapshots_planned")
        if snapshot.state == "submitted":
            mark_planned(snapshot, [recipe.state for recipe in parts[index]])
            run.report.add_count("blocks", snapshot.manifest.block_count)
        else:
            for recipe in parts[index]:
                snapshot.parts[recipe.part_index] = recipe.state

    for unreadable in sorted(set(filter_by_type(UnreadablePart, results))):
        if snapshots[unreadable.snapshot_index].is_terminal:
            run.report.record_problem(unreadable.error)
        else:
            fail_snapshot(run, snapshots[unreadable.snapshot_index], unreadable.error)
