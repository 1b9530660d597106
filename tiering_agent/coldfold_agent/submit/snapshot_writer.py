"""Writes each scanned item to the snapshot's recipe, listing and cache."""

import stat
from collections.abc import Callable, Iterable

import numpy as np
from msgspec import Struct, field

from coldfold_agent.agent import Agent
from coldfold_agent.listing.entries import Entry, Omission, OmissionRow, format_path
from coldfold_agent.listing.writer import ListingWriter
from coldfold_agent.progress import MAX_REPORTED_PATHS
from coldfold_agent.state_directory import SnapshotDirectory
from coldfold_agent.submit.cache import CacheWriter
from coldfold_agent.submit.contents import FINGERPRINT_BYTES, NO_CONTENT, ScanItem, Segment
from coldfold_storage import layout
from coldfold_storage.arrays import FINGERPRINT_DTYPE
from coldfold_storage.recipes import UnprocessedRecipe, sum_size_units, to_size_units
from coldfold_storage.snapshots import SubmittedPart
from coldfold_storage.store.base import Bytes

_RATIO_STEPS = 100
"""A part's stored ratio is rounded to a multiple of the reciprocal of this."""

type CreateObject = Callable[[str, Bytes], None]


class SubmitTotals(Struct):
    """The counts of one submit. `omitted` lists the first MAX_REPORTED_PATHS omissions."""

    file_count: int = field(default=0, name="files")
    size_bytes: int = 0
    files_read: int = 0
    bytes_read: int = 0
    omission_count: int = field(default=0, name="omissions")
    omitted: list[OmissionRow] = []
    shortfall: str = ""
    """Why the snapshot is incomplete, if it lacks data that the last complete one has."""

    def add_omission(self, agent: Agent, omission: Omission) -> None:
        """Count `omission` and warn about it."""
        agent.progress.warn(f"not saved: {format_path(omission.path)}: {omission.reason}")
        self.omission_count += 1
        if len(self.omitted) < MAX_REPORTED_PATHS:
            self.omitted.append(OmissionRow(format_path(omission.path), omission.reason))

    def add_file(self, size_bytes: int, was_read: bool) -> None:
        """Count a file that was read or found in the cache."""
        self.file_count += 1
        self.size_bytes += size_bytes
        if was_read:
            self.files_read += 1
            self.bytes_read += size_bytes


class SnapshotWriter:
    """Writes items, in listing order, and collects in `populated_roots` the `roots` that contain a file."""

    def __init__(
        self, agent: Agent, directory: SnapshotDirectory, create_object: CreateObject, roots: set[bytes]
    ) -> None:
        self._agent, self._roots = agent, roots
        self._roots_without_file = [b""] if b"" in roots else []
        self._first_paths_by_inode: dict[int, bytes] = {}
        self.populated_roots: set[bytes] = set()
        self.totals = SubmitTotals()
        self.recipe = RecipeWriter(agent, directory.snapshot_id, create_object)
        self.listing = ListingWriter(agent.keys, agent.system, directory.snapshot_id, create_object)
        self.cache = CacheWriter(directory.cache, agent.progress)

    def write_items(self, items: Iterable[ScanItem | Omission]) -> None:
        """Write `items`, whose files must have been read or found in a cache."""
        for item in items:
            if isinstance(item, Omission):
                self.listing.add_omission(item)
                self.totals.add_omission(self._agent, item)
            else:
                self._write_entry(item, item.segment or NO_CONTENT)

    def _write_entry(self, item: ScanItem, segment: Segment) -> None:
        stat_result = item.stat_result
        mode, block_count = stat_result.st_mode, 0
        seconds, nanoseconds = divmod(stat_result.st_mtime_ns, 10**9)
        entry = Entry(item.path[1:], mode, stat_result.st_uid, stat_result.st_gid, seconds, nanoseconds)
        entry.xattrs = item.xattrs
        if entry.path in self._roots:
            self._roots_without_file.append(entry.path)
        if self._roots_without_file and not stat.S_ISDIR(mode):
            # Entries come depth first, so a root that does not contain the first file after it is empty.
            self.populated_roots.update(
                root
                for root in self._roots_without_file
                if not root or (entry.path + b"/").startswith(root + b"/")
            )
            self._roots_without_file.clear()
        if item.was_read or item.signature:
            entry.mode = stat.S_IFREG | stat.S_IMODE(mode)
            entry.size_bytes, entry.origin = item.size_bytes, item.origin
            entry.lengths, entry.digest, entry.offset = segment.lengths, segment.digest, segment.offset
            entry.sparse = stat_result.st_blocks * 512 + 4096 <= item.size_bytes
            block_count = self.recipe.add(segment)
            self.cache.add(item, segment)
            if not segment.offset:
                self.totals.add_file(item.size_bytes, item.was_read)
        else:
            entry.target, entry.device = item.link_target, stat_result.st_rdev
        if stat_result.st_nlink > 1 and item.origin != "stream" and not stat.S_ISDIR(mode):
            # The key includes the ctime, because an inode may be rewritten or reused during the scan.
            inode_key = (stat_result.st_ctime_ns << 64 | stat_result.st_ino) << 64 | stat_result.st_dev
            if (first_path := self._first_paths_by_inode.setdefault(inode_key, entry.path)) != entry.path:
                entry.hard_link = first_path
        self.listing.add(entry, block_count)


class RecipeWriter:
    """Writes the unprocessed recipe as its blocks arrive, buffering one part at a time."""

    def __init__(self, agent: Agent, snapshot_id: str, create_object: CreateObject) -> None:
        self._system, self._snapshot_id, self._create_object = agent.system, snapshot_id, create_object
        self._part_blocks = agent.repository.config.part_blocks
        self._parts: list[SubmittedPart] = []
        self._fingerprints = bytearray()
        self._lengths: list[int] = []
        self._sampled_bytes = self._sealed_bytes = 0
        self._compression_ratio = 1.0

    def add(self, segment: Segment) -> int:
        """Append the blocks of `segment`, and return their count."""
        block_count, lengths = len(segment.fingerprints) // FINGERPRINT_BYTES, segment.lengths
        self._fingerprints += segment.fingerprints
        self._lengths += (
            lengths if len(lengths) == block_count else [length for length in lengths if length > 0]
        )
        self._sampled_bytes += segment.sampled_bytes
        self._sealed_bytes += segment.sealed_bytes
        while len(self._lengths) >= self._part_blocks:
            self._write_part(self._part_blocks)
        return block_count

    def finish(self) -> tuple[SubmittedPart, ...]:
        """Write the last part, and return all parts for the manifest."""
        if self._lengths:
            self._write_part(len(self._lengths))
        return tuple(self._parts)

    def _write_part(self, block_count: int) -> None:
        fingerprints = np.frombuffer(self._fingerprints[: block_count * FINGERPRINT_BYTES], FINGERPRINT_DTYPE)
        lengths = self._lengths[:block_count]
        del self._fingerprints[: fingerprints.nbytes], self._lengths[:block_count]
        if self._sampled_bytes:
            self._compression_ratio = self._sealed_bytes / self._sampled_bytes
            self._sampled_bytes = self._sealed_bytes = 0
        units = to_size_units(lengths)
        stored_ratio = self._compression_ratio * sum(lengths) / sum_size_units(units)
        stored_ratio = min(max(round(stored_ratio * _RATIO_STEPS), 1), _RATIO_STEPS) / _RATIO_STEPS
        key = layout.make_recipe_part_key(self._system, self._snapshot_id, len(self._parts))
        self._parts.append(SubmittedPart(key, block_count, sum_size_units(units), stored_ratio))
        self._create_object(key, UnprocessedRecipe.from_blocks(fingerprints, units).encode(key))
