"""The mark phase: finds the live slots of every container, and the restore demand for them.

Tasks read recipes as address intervals, and send each interval to the task for its range of containers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Never

import numpy as np

from coldfold_common.errors import DamageError
from coldfold_jobs.demand import forecast_snapshot_demands
from coldfold_jobs.engines.base import Engine, Message, Pipeline, ToDriver
from coldfold_jobs.engines.routing import ContainerRanges, filter_by_type
from coldfold_jobs.gc.remap import Remap
from coldfold_jobs.recipe_parts import RecipePart, group_recipe_parts
from coldfold_placement.demand import Demand, combine_demands, merge_demand_groups
from coldfold_storage.addresses import get_container_id
from coldfold_storage.arrays import Ints, find_group_starts
from coldfold_storage.intervals import Intervals
from coldfold_storage.recipes import ProcessedRecipe
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.state import IndexState, RepositoryState
from coldfold_storage.store.base import Store
from coldfold_storage.tables.containers import ContainerColumns, read_containers

MAX_RANGE_CONTAINERS = 1 << 15
TARGET_RANGE_BLOCKS = 1 << 28
"""Recipe blocks per range, which bounds a task's intervals if there are many fragmented snapshots."""


class SnapshotIntervals(NamedTuple):
    """Half-open intervals, each with the index of the root snapshot that references it."""

    snapshots: Ints
    starts: Ints
    ends: Ints


class LiveSegments(NamedTuple):
    """Runs of slots that the same set of snapshots references, in address order."""

    starts: Ints
    ends: Ints
    demand: Demand


class MarkedRange(NamedTuple):
    """The live segments of one range of containers."""

    containers: ContainerColumns
    segments: LiveSegments
    rows: Ints
    """Each segment's container, as a row of `containers`."""
    uses: SnapshotIntervals
    """Intervals of segment indexes."""


@dataclass(frozen=True)
class MarkInputs:
    """The snapshots that keep blocks alive, and the containers to mark."""

    roots: Sequence[Snapshot]
    demand: Demand
    """A row for each root."""
    containers: ContainerColumns
    pending: Intervals
    quarantined: Intervals
    """Containers that stay as they are, used or not."""
    index: IndexState
    now: float


class _MarkContext(NamedTuple):
    root_indexes: dict[str, int]
    pending: Intervals
    ranges: ContainerRanges
    remap: Remap


type RangeFunction[Result] = Callable[[Repository, MarkedRange], Result]
type _RoutingInput = list[RecipePart] | Message[ContainerColumns]


def load_mark_inputs(repository: Repository, state: RepositoryState, now: float) -> MarkInputs:
    """Read the containers table. Every planned snapshot is a root, even if unfinished or forgotten."""
    roots = [snapshot for snapshot in state.snapshots.values() if snapshot.parts]
    return MarkInputs(
        roots=roots,
        demand=forecast_snapshot_demands(repository.config.policy, state, roots, now),
        containers=read_containers(repository, state.containers_table.files),
        pending=state.get_pending_containers(),
        quarantined=state.get_quarantined_containers(),
        index=state.index,
        now=now,
    )


def mark_containers[Result](
    repository: Repository,
    engine: Engine,
    mark_inputs: MarkInputs,
    remap: Remap,
    process_range: RangeFunction[Result],
) -> list[Result]:
    """Return the result of `process_range` for each range, as if `remap` had been applied to the recipes."""
    containers, groups = mark_inputs.containers, group_recipe_parts(mark_inputs.roots)
    block_count = sum(part.submitted.block_count for parts in groups for part in parts)
    range_size = min(MAX_RANGE_CONTAINERS, len(containers.ids) * TARGET_RANGE_BLOCKS // max(block_count, 1))
    ranges = ContainerRanges.from_ids(containers.ids, max(range_size, 1))
    root_indexes = {snapshot.id: index for index, snapshot in enumerate(mark_inputs.roots)}
    inputs: list[_RoutingInput] = [*groups, *enumerate(ranges.split_containers(containers))]
    context = _MarkContext(root_indexes, mark_inputs.pending, ranges, remap)
    routed = Pipeline.from_inputs(inputs).add_stage(_route_intervals, context)
    marked: Pipeline[Never, Result] = routed.add_stage(
        _mark_range, (mark_inputs.demand, process_range), len(ranges.first_ids)
    )
    return marked.run(repository, engine)


def read_root_recipe(store: Store, part: RecipePart) -> ProcessedRecipe:
    """Read a root's recipe part. Raise a DamageError that explains why GC stops if it is unreadable."""
    try:
        return part.read(store)
    except DamageError as error:
        raise DamageError(
            f"{error}. Nothing is deleted while snapshot {part.snapshot_id} cannot be read: "
            "run `coldfold repair`, put the object back, or forget the snapshot"
        ) from error


def _route_intervals(
    context: _MarkContext, repository: Repository, _: int, inputs: Sequence[_RoutingInput]
) -> Iterator[Message[ContainerColumns | SnapshotIntervals]]:
    def read_intervals(part: RecipePart) -> SnapshotIntervals:
        used = context.remap.apply_to_recipe(read_root_recipe(repository.store, part)).get_stored_addresses()
        root_indexes = np.full(len(used.starts), context.root_indexes[part.snapshot_id])
        return SnapshotIntervals(root_indexes, used.starts, used.ends)

    (task_input,) = inputs
    if not isinstance(task_input, list):
        yield task_input
        return
    uses = _concatenate_intervals(repository.runtime.map(read_intervals, task_input))
    stored = np.flatnonzero(~context.pending.contains(get_container_id(uses.starts)))
    for range_index, rows in context.ranges.route(get_container_id(uses.starts[stored])):
        yield range_index, SnapshotIntervals._make(column[stored[rows]] for column in uses)


def _mark_range[Result](
    context: tuple[Demand, RangeFunction[Result]],
    repository: Repository,
    _: int,
    payloads: Sequence[ContainerColumns | SnapshotIntervals],
) -> Iterator[ToDriver[Result]]:
    demand, process_range = context
    (containers,) = filter_by_type(ContainerColumns, payloads)
    intervals = _concatenate_intervals(filter_by_type(SnapshotIntervals, payloads))
    segments, uses = _compute_segments(intervals, demand)
    ids = get_container_id(segments.starts)
    if len(unknown := np.setdiff1d(ids, containers.ids)):
        raise DamageError(
            f"a recipe uses container {unknown[0]:x}, which the containers table lacks: run `coldfold repair`"
        )
    marked = MarkedRange(containers, segments, np.searchsorted(containers.ids, ids), uses)
    yield ToDriver(process_range(repository, marked))


def _concatenate_intervals(intervals: Iterable[SnapshotIntervals]) -> SnapshotIntervals:
    return SnapshotIntervals(*map(np.concatenate, zip(np.empty((3, 0), np.int64), *intervals, strict=True)))


def _compute_segments(uses: SnapshotIntervals, demand: Demand) -> tuple[LiveSegments, SnapshotIntervals]:
    """Split `uses` into segments, and return those with `uses` as intervals of segment indexes."""
    bounds, bound_indexes = np.unique(np.append(uses.starts, uses.ends), return_inverse=True)
    starts, ends = bound_indexes.reshape(2, -1)
    # Offset each snapshot by a stride, so that one merge removes the overlaps within every snapshot.
    stride = len(bounds) + 1
    merged = Intervals.from_bounds(uses.snapshots * stride + starts, uses.snapshots * stride + ends)
    snapshots, starts = np.divmod(merged.starts, stride)
    ends = merged.ends - snapshots * stride

    covered = _sum_covering_demand(demand.take(snapshots), starts, ends, len(bounds))
    live = np.flatnonzero(covered.references)
    segments = LiveSegments(bounds[live], bounds[live + 1], covered.take(live))
    return segments, SnapshotIntervals(snapshots, np.searchsorted(live, starts), np.searchsorted(live, ends))


def _sum_covering_demand(demand: Demand, starts: Ints, ends: Ints, count: int) -> Demand:
    """Return, for each of `count` indexes, the combined demand of the intervals that cover it.

    The intervals go into a segment tree, so the cost of one is logarithmic in its length.
    """
    if not len(starts):
        return scatter_demand(demand, starts, count + 1)
    left, right = np.flatnonzero(starts & 1), np.flatnonzero(ends & 1)
    nodes = np.append(starts[left], ends[right] - 1)
    level = scatter_demand(demand.take(np.append(left, right)), nodes, count + 1)
    starts, ends = (starts + 1) >> 1, ends >> 1
    remaining = np.flatnonzero(starts < ends)
    above = _sum_covering_demand(demand.take(remaining), starts[remaining], ends[remaining], count // 2)
    return combine_demands(level, above.take(np.arange(count + 1) >> 1))


def scatter_demand(demand: Demand, indexes: Ints, count: int) -> Demand:
    """Return `count` rows, each the combined demand of the rows that `indexes` assigns to it."""
    order = np.argsort(indexes)
    starts = find_group_starts(indexes[order])
    total = Demand._make(np.zeros(count, column.dtype) for column in demand)
    for column, values in zip(total, merge_demand_groups(demand.take(order), starts), strict=True):
        column[indexes[order[starts]]] = values
    return total
