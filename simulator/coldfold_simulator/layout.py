"""The simulated repository's layout: containers, and the segments of block groups that they store."""

from typing import NamedTuple

import numpy as np

from coldfold_placement.packing import count_containers
from coldfold_simulator.workload import BackupWorkload, concatenate_ranges, take_rows
from coldfold_storage.arrays import Floats, Integers, Numbers, find_group_starts
from coldfold_storage.policy import Policy


class GroupSegments(NamedTuple):
    """Runs of adjacent blocks of one group in one container, sorted by container and slot."""

    group: Integers
    address: Integers
    """The first block's index over all groups. Copies of a block have the same address."""
    block_count: Integers
    container: Integers
    slot: Integers
    start_day: Integers
    end_day: Integers
    """Snapshots of the days `[start_day, end_day)` use this copy. Later ones use a hotter copy."""

    def get_stored_bytes(self, workload: BackupWorkload) -> Floats:
        return self.block_count * workload.groups.block_bytes.take(self.group)

    def split_at(self, boundaries: Integers) -> tuple[GroupSegments, Integers]:
        """Split at `boundaries`, which are block indexes over all rows. Also return each part's old row."""
        ends = np.cumsum(self.block_count)
        starts = ends - self.block_count
        new_starts = np.sort(np.concatenate([starts, boundaries[boundaries < ends[-1]]]), kind="stable")
        new_starts = new_starts[find_group_starts(new_starts)]
        row = np.searchsorted(ends, new_starts, side="right")
        offset = new_starts - starts[row]
        parts = take_rows(self, row)
        parts = parts._replace(address=parts.address + offset, slot=parts.slot + offset)
        return parts._replace(block_count=np.diff(new_starts, append=ends[-1])), row

    def find_references(self, workload: BackupWorkload) -> tuple[Integers, Integers, Integers]:
        """Return sorted rows, each with a possibly empty range `[first, end)` of snapshots that read it."""
        row = workload.reference_offsets.take(self.group)
        counts = workload.reference_offsets.take(self.group + 1) - row
        segment = np.arange(len(counts))
        if counts.sum() > len(counts):
            segment = np.repeat(segment, counts)
            row = row.take(segment) + concatenate_ranges(counts)
        first, end = workload.references.first.take(row), workload.references.end.take(row)
        has_copies = (self.start_day > 0) | (self.end_day < workload.day_count)
        if len(rows := np.flatnonzero(has_copies.take(segment))):
            source, copy = workload.snapshots.source[first[rows]], segment[rows]
            first[rows] = np.maximum(first[rows], workload.next_snapshot[source, self.start_day[copy]])
            clipped_end = np.minimum(end[rows], workload.next_snapshot[source, self.end_day[copy]])
            end[rows] = np.maximum(clipped_end, first[rows])
        return segment, first, end


class SimulatedContainers(NamedTuple):
    """The containers in the bucket."""

    tier: Integers
    day: Integers
    size_bytes: Floats
    slot_count: Numbers
    object_count: Floats
    """The number of real containers that this one represents."""


def fill_containers(
    workload: BackupWorkload,
    policy: Policy,
    segments: GroupSegments,
    batch: Integers,
    tier: Integers,
    day: Integers,
) -> tuple[GroupSegments, SimulatedContainers]:
    """Pack segments into new containers by batch and tier, with the boundaries that the jobs choose."""
    stream = batch * len(policy.classes) + tier
    order = np.argsort(stream, kind="stable")
    segments, tier, day = take_rows(segments, order), tier[order], day[order]
    stream_starts = find_group_starts(stream[order])
    sizes = segments.get_stored_bytes(workload)
    byte_offsets = np.append(0, np.cumsum(sizes))
    block_offsets = np.append(0, np.cumsum(segments.block_count))
    totals = np.add.reduceat(sizes, stream_starts)
    real_counts = count_containers(policy, totals * workload.scale)
    counts = np.rint(real_counts / workload.scale).astype(np.int64).clip(1)

    stream_index = np.repeat(np.arange(len(stream_starts)), counts)
    offset_in_stream = concatenate_ranges(counts) * (totals / counts)[stream_index]
    boundary_bytes = byte_offsets[stream_starts][stream_index] + offset_in_stream
    boundaries = (np.interp(boundary_bytes, byte_offsets, block_offsets) + 1e-6).astype(np.int64)
    boundaries = boundaries[find_group_starts(boundaries)]
    segments, row = segments.split_at(boundaries)
    position = np.cumsum(segments.block_count) - segments.block_count
    container = np.searchsorted(boundaries, position, side="right") - 1
    first_row = row[find_group_starts(container)]
    stream_index = np.searchsorted(stream_starts, first_row, side="right") - 1
    containers = SimulatedContainers(
        tier=tier[first_row],
        day=day[first_row],
        size_bytes=np.bincount(container, segments.get_stored_bytes(workload)).astype(float),
        slot_count=np.diff(boundaries, append=block_offsets[-1]),
        object_count=(real_counts / np.bincount(stream_index))[stream_index],
    )
    return segments._replace(container=container, slot=position - boundaries[container]), containers
