"""Finds blocks that are stored twice, and points recipes at one copy where that costs less."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from coldfold_jobs.engines.base import Engine, Message, Pipeline, ToDriver
from coldfold_jobs.engines.routing import split_by_destination
from coldfold_jobs.fingerprints import compare_fingerprints
from coldfold_jobs.gc.mark import LiveSegments, MarkedRange, MarkInputs, mark_containers, scatter_demand
from coldfold_jobs.gc.remap import Moves, Remap
from coldfold_jobs.index import IndexView
from coldfold_placement.demand import Demand
from coldfold_placement.tiers import SurvivingCopy, choose_surviving_copy
from coldfold_storage.addresses import get_container_id
from coldfold_storage.arrays import Ints
from coldfold_storage.intervals import Intervals
from coldfold_storage.repository import Repository
from coldfold_storage.state import IndexState


def find_copies(repository: Repository, engine: Engine, index_state: IndexState) -> Moves:
    """Return the runs of hotter copies in the index, as moves onto their colder copies."""
    index = IndexView(index_state, bits=0, run_number=0)
    pairs = Pipeline.from_inputs([None] * index.bucket_count).add_stage(_find_pairs, index)
    return Moves.concatenate(pairs.add_stage(_merge_pairs, None).run(repository, engine))


def _find_pairs(
    index: IndexView, repository: Repository, bucket: int, _: Sequence[None]
) -> Iterator[Message[Moves]]:
    fingerprints, addresses, tiers = index.read_bucket(repository, bucket)
    is_equal = compare_fingerprints(fingerprints[:-1], fingerprints[1:])
    # One pair for each fingerprint, so that no copy is both a source and a target. A third is merged later.
    first = np.flatnonzero(is_equal & ~np.append(False, is_equal)[:-1])
    is_newer = addresses[first + 1] > addresses[first]
    swap = (tiers[first + 1] < tiers[first]) | ((tiers[first + 1] == tiers[first]) & is_newer)
    hot, cold = addresses[first + swap], addresses[first + ~swap]
    for task, rows in split_by_destination(get_container_id(hot) % index.bucket_count):
        yield task, Moves(hot[rows], cold[rows], np.ones(len(rows), np.int64))


def _merge_pairs(
    _: None, _repository: Repository, _task_index: int, pairs: Sequence[Moves]
) -> Iterator[ToDriver[Moves]]:
    yield ToDriver(Moves.concatenate(pairs))


def merge_copies(
    repository: Repository, engine: Engine, mark_inputs: MarkInputs, copies: Moves, faulty: Intervals
) -> Remap:
    """Return a remap onto the cheaper copy of each pair, where both are confirmed and not `faulty`."""
    usable = (Intervals.from_points(mark_inputs.containers.ids) - faulty).to_addresses()
    both_usable = usable.contains(copies.old_starts) & usable.contains(copies.new_starts)
    hot, cold, counts = (column[both_usable] for column in copies)
    if not len(counts):
        return Remap()
    copied = Intervals.from_bounds(np.append(hot, cold), np.append(hot + counts, cold + counts))
    clipped = mark_containers(repository, engine, mark_inputs, Remap(), partial(_clip_segments, copied))
    starts, ends = (np.concatenate([segments[column] for segments in clipped]) for column in (0, 1))
    demand = Demand(*map(np.concatenate, zip(*(segments.demand for segments in clipped), strict=True)))

    # Split the runs wherever either copy's set of snapshots changes.
    bounds = np.unique(np.concatenate([starts, ends, copied.starts, copied.ends]))
    spans = Intervals(bounds[:-1], bounds[1:])
    span_demand = scatter_demand(demand, np.searchsorted(bounds, starts), len(bounds))
    run, hot_span, hot_starts, clipped_ends = spans.clip(hot, hot + counts)
    hot, cold, counts = hot_starts, hot_starts + (cold - hot)[run], clipped_ends - hot_starts
    run, cold_span, cold_starts, clipped_ends = spans.clip(cold, cold + counts)
    hot, cold, counts = cold_starts + (hot - cold)[run], cold_starts, clipped_ends - cold_starts

    def get_tiers(addresses: Ints) -> Ints:
        rows = np.searchsorted(mark_inputs.containers.ids, get_container_id(addresses))
        return mark_inputs.containers.tiers[rows].astype(np.int64)

    survivor = choose_surviving_copy(
        repository.config.policy,
        get_tiers(hot),
        span_demand.take(hot_span[run]),
        get_tiers(cold),
        span_demand.take(cold_span),
        repository.config.chunking.average_bytes,
    )
    to_hot, to_cold = survivor == SurvivingCopy.HOT, survivor == SurvivingCopy.COLD
    moves_to_hot = Moves(cold[to_hot], hot[to_hot], counts[to_hot])
    return Remap(Moves.concatenate([moves_to_hot, Moves(hot[to_cold], cold[to_cold], counts[to_cold])]))


def _clip_segments(addresses: Intervals, _: Repository, marked: MarkedRange) -> LiveSegments:
    rows, _interval_indexes, starts, ends = addresses.clip(marked.segments.starts, marked.segments.ends)
    return LiveSegments(starts, ends, marked.segments.demand.take(rows))
