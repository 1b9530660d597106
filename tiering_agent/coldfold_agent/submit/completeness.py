"""Compares a new snapshot's listing with its baselines, to detect data that is missing from it."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from coldfold_agent.agent import Agent
from coldfold_agent.listing.entries import format_path
from coldfold_agent.listing.pages import ListingIndex
from coldfold_agent.listing.reader import Listing
from coldfold_agent.submit.series import SeriesHistory
from coldfold_common.errors import DamageError
from coldfold_storage.lifecycle import find_shortfall
from coldfold_storage.snapshots import Manifest

_MOUNT_TABLE = Path("/proc/self/mountinfo")
_DIGITS = re.compile(rb"[0-9]+")


class ShortfallDescription(NamedTuple):
    """Why a snapshot is incomplete."""

    summary: str
    """For the manifest, which is not encrypted and so names no path."""
    detail: str


def find_mount_points(source_paths: Sequence[bytes]) -> set[bytes]:
    """Return the mount points below the absolute `source_paths`, spelled as the listing spells them."""
    sources_by_real_path = {os.path.realpath(path): path for path in source_paths}
    mount_points = set()
    for line in _MOUNT_TABLE.read_bytes().split(b"\n")[:-1]:
        mount_point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), line.split(b" ")[4])
        ancestor = mount_point
        while ancestor not in (b"/", b""):
            ancestor = os.path.dirname(ancestor)
            if source := sources_by_real_path.get(ancestor):
                mount_points.add(os.path.join(source, os.path.relpath(mount_point, ancestor))[1:])
    return mount_points


def compare_with_baselines(
    agent: Agent, manifest: Manifest, index: ListingIndex, populated_roots: set[bytes], history: SeriesHistory
) -> tuple[tuple[str, ...], ShortfallDescription | None]:
    """Return the ids of the baselines whose listings were compared, and what `manifest` lacks.

    `index` belongs to its listing, and `populated_roots` are its sources and mount points that hold files.
    The new listing is downloaded only if a root of a baseline is not among them, or if it has omissions.
    """
    load_listing = cache(lambda: Listing(agent.keys, manifest))
    compared_ids: list[str] = []
    created_times = {baseline.id: baseline.manifest.created for baseline in history.baselines}
    for baseline_id, previous in history.baseline_listings.items():
        lost_paths = _find_lost_paths(
            previous, created_times[baseline_id], index, populated_roots, load_listing
        )
        try:
            lost = next(lost_paths, None)
        except DamageError as error:
            agent.progress.warn(f"warning: cannot compare the listing with snapshot {baseline_id}: {error}")
            continue
        compared_ids.append(baseline_id)
        if lost:
            kind, path, condition = lost
            suffix = f"{condition}, and had files in snapshot {baseline_id}"
            shortfall = ShortfallDescription(f"a {kind} {suffix}", f"the {kind} {format_path(path)} {suffix}")
            return tuple(compared_ids), shortfall
    reason = find_shortfall(manifest, history.baselines, compared_ids)
    return tuple(compared_ids), ShortfallDescription(reason, reason) if reason else None


def _find_lost_paths(
    previous: Listing,
    previous_time: float,
    index: ListingIndex,
    populated_roots: set[bytes],
    load_listing: Callable[[], Listing],
) -> Iterator[tuple[str, bytes, str]]:
    """Yield (kind, path, condition) where `previous` has files and the new listing has none."""
    previous_has_files = _make_file_test(lambda: previous)
    has_files = _make_file_test(load_listing)

    def select_lost(paths: Iterable[bytes]) -> Iterator[bytes]:
        return (p for p in paths if p not in populated_roots and previous_has_files(p) and not has_files(p))

    if index.omission_pages:
        omitted_before = {omission.path for omission in previous.iter_omissions()}
        omitted = (omission.path for omission in load_listing().iter_omissions())
        newly_omitted = (path for path in omitted if path not in omitted_before)
        yield from (("path", path, "is omitted") for path in select_lost(newly_omitted))
    sources, previous_sources = set(index.sources), set(previous.index.sources)
    yield from (("source", path, "is empty") for path in select_lost(sorted(sources)))
    # A dated dump or file-system snapshot is replaced by a new source that differs only in its numbers.
    added_patterns = {_DIGITS.sub(b"0", path) for path in sources - previous_sources}
    replaced = {path for path in previous_sources - sources if _DIGITS.sub(b"0", path) in added_patterns}
    removed = previous_sources - sources - replaced
    yield from (("source", path, "is not backed up") for path in select_lost(sorted(removed)))
    replaced_prefixes = tuple(path + b"/" for path in replaced)
    if previous.index.mount_points is None:
        mount_points = _find_unmodified_empty_directories(load_listing(), previous_time)
    else:
        mount_points = (p for p in previous.index.mount_points if not p.startswith(replaced_prefixes))
    yield from (("mount point", path, "is empty") for path in select_lost(mount_points))


def _find_unmodified_empty_directories(listing: Listing, since: float) -> Iterator[bytes]:
    """Yield the candidates for a missing mount: deleting a directory's files would have updated its mtime."""
    candidate = b""
    for entry in listing.iter_entries():
        if candidate and not entry.path.startswith(candidate + b"/"):
            yield candidate
        candidate = entry.path if entry.is_directory and entry.mtime_ns < since * 1e9 else b""
    if candidate:
        yield candidate


def _make_file_test(load_listing: Callable[[], Listing]) -> Callable[[bytes], bool]:
    """Return a function that tells whether the listing has anything but directories at or below a path."""

    @lru_cache(maxsize=4)
    def read_file_paths(page_index: int) -> set[bytes]:
        (entries,) = load_listing().read_pages([page_index])
        paths = {entry.path for entry in entries if not entry.is_directory}
        parents = paths
        while parents := {os.path.dirname(path) for path in parents} - paths:
            paths |= parents
        return paths

    return lambda path: any(
        path in read_file_paths(index) for index in load_listing().find_pages_for_path(path)
    )
