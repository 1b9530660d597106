"""Lists the paths and omissions of a snapshot, and compares two snapshots, without reading containers."""

import stat
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Literal, NamedTuple

from blake3 import blake3
from msgspec import msgpack

from coldfold_agent.agent import Agent
from coldfold_agent.listing.entries import Entry, Omission, format_path, make_path_sort_key
from coldfold_agent.listing.locations import iter_lost_paths
from coldfold_agent.listing.pages import Page
from coldfold_agent.listing.reader import Listing, OnDamage
from coldfold_agent.selection import PathSelection
from coldfold_storage.snapshots import Snapshot
lazy from coldfold_agent.restore.recipe import SOURCE_CHANGED, BlockNotStoredError

Change = Literal["added", "removed", "modified", "metadata", "type"]


class Difference(NamedTuple):
    """A path that differs between two snapshots."""

    change: Change
    entry: Entry
    """The new one, unless it was removed."""
    old_size_bytes: int | None
    new_size_bytes: int | None


def iter_matching_entries(
    listing: Listing, selection: PathSelection, on_damage: OnDamage | None = None
) -> Iterator[Entry]:
    """Yield the first entry of each selected path."""
    return (entry for entry in selection.iter_entries(listing, on_damage) if not entry.offset)


def iter_omissions(agent: Agent, snapshot: Snapshot, listing: Listing) -> Iterator[Omission]:
    """Yield the paths that the backup could not read, then the files whose blocks the repository lacks."""
    yield from listing.iter_omissions()
    if snapshot.state in ("partial", "damaged"):
        reason = SOURCE_CHANGED if snapshot.state == "partial" else str(BlockNotStoredError())
        yield from (Omission(path, reason) for path in iter_lost_paths(agent, snapshot))


def format_unreadable_page(page: Page) -> str:
    """Describe the paths of an unreadable listing page."""
    return f"the names from {format_path(page.first_path)} to {format_path(page.last_path)} are lost"


def iter_differences(old: Listing, new: Listing, selection: PathSelection) -> Iterator[Difference]:
    """Yield the selected paths that differ, in listing order."""
    old_entries = _merge_segments(selection.iter_entries(old))
    new_entries = _merge_segments(selection.iter_entries(new))
    before, after = next(old_entries, None), next(new_entries, None)
    while before or after:
        if before and after and before.path == after.path:
            if change := _classify_change(before, after):
                yield Difference(change, after, before.size_bytes, after.size_bytes)
            before, after = next(old_entries, None), next(new_entries, None)
        elif before and (not after or make_path_sort_key(before.path) < make_path_sort_key(after.path)):
            yield Difference("removed", before, before.size_bytes, None)
            before = next(old_entries, None)
        elif after:
            yield Difference("added", after, None, after.size_bytes)
            after = next(new_entries, None)


def _merge_segments(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield one entry for each path, whose digest covers all of its segments."""
    for segments in map(itemgetter(1), groupby(entries, attrgetter("path"))):
        entry = next(segments)
        for segment in segments:
            entry.digest = blake3(msgpack.encode((entry.digest, segment.digest, segment.lengths))).digest()
        yield entry


def _classify_change(old: Entry, new: Entry) -> Change | None:
    if stat.S_IFMT(old.mode ^ new.mode):
        return "type"
    if _get_content(old) != _get_content(new):
        return "modified"
    return "metadata" if _get_metadata(old) != _get_metadata(new) else None


_get_content = attrgetter("size_bytes", "digest", "lengths", "target", "device")
_get_metadata = attrgetter("mode", "uid", "gid", "mtime_seconds", "mtime_nanoseconds", "xattrs", "hard_link")
