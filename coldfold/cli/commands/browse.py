"""The commands that read listings: `ls` and `diff`. They stream, in constant memory."""

import json
import os
import stat
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import batched
from typing import Annotated

from typer import Argument, Option

from coldfold.cli.agent_options import ReaderOptions
from coldfold.cli.options import Json, Patterns, SnapshotName
from coldfold.cli.output import escape_text, format_timestamp, warn
lazy from coldfold.workflows.snapshots import find_snapshot_to_restore
lazy from coldfold_agent.browse import (
    Difference,
    format_unreadable_page,
    iter_differences,
    iter_matching_entries,
    iter_omissions,
)
lazy from coldfold_agent.listing.entries import Entry, format_path
lazy from coldfold_agent.listing.reader import Listing
lazy from coldfold_agent.selection import PathSelection
lazy from coldfold_common.errors import DamageError
lazy from coldfold_storage.snapshots import MAX_TIMESTAMP

_SIGNS = {"added": "+", "removed": "-", "modified": "M", "type": "T", "metadata": "U"}
_TYPE_NAMES = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "symlink",
    stat.S_IFIFO: "fifo",
    stat.S_IFCHR: "character-device",
    stat.S_IFBLK: "block-device",
}
_BATCH_SIZE = 1024


def handle_ls(
    snapshot_name: SnapshotName,
    read_options: ReaderOptions,
    patterns: Patterns = None,
    long: Annotated[bool, Option("--long", "-l", help="Show mode, owner, size and time.")] = False,
    omitted: Annotated[
        bool, Option("--omitted", help="List the paths that the snapshot omits, and why.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the files of a snapshot. Reads no file data.

    Example: coldfold ls latest --long /etc '*.conf'
    """
    selection, page_errors = PathSelection(patterns or ()), []
    with read_options.open_agent() as agent:
        snapshot, _ = find_snapshot_to_restore(agent, snapshot_name, read_options.series)
    listing = Listing(agent.keys, snapshot.manifest)
    if omitted:
        omissions = (
            item for item in iter_omissions(agent, snapshot, listing) if selection.matches(item.path)
        )
        if as_json:
            _print_json_list({"path": format_path(item.path), "reason": item.reason} for item in omissions)
        else:
            _print_lines(f"{format_path(item.path)}: {item.reason}" for item in omissions)
        return
    entries = iter_matching_entries(
        listing, selection, lambda page, error: page_errors.append(f"{format_unreadable_page(page)}: {error}")
    )
    if as_json:
        _print_json_list(map(_build_entry_json, entries))
    elif long:
        users, groups = (
            {owner_id: os.fsdecode(name) for owner_id, name in names.items()}
            for names in (listing.index.users, listing.index.groups)
        )
        _print_lines(_format_entry(entry, users, groups) for entry in entries)
    else:
        _print_lines(format_path(entry.path) for entry in entries)
    if page_errors:
        others = f"; {len(page_errors) - 1:,} more listing pages are unreadable" if page_errors[1:] else ""
        raise DamageError(page_errors[0] + others)
    selection.check_all_matched(f"snapshot {snapshot.id}")


def handle_diff(
    old: Annotated[str, Argument(metavar="OLD", help="An id, an id prefix, or 'latest'.")],
    new: Annotated[str, Argument(metavar="NEW", help="A second snapshot, of any system.")],
    read_options: ReaderOptions,
    patterns: Patterns = None,
    metadata: Annotated[
        bool, Option("--metadata", help="Also show changes of mode, owner, time or attributes.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show which paths differ between two snapshots. Reads no file data.

    + added, - removed, M modified, T type changed, U metadata changed.

    Example: coldfold diff 3f9c latest /etc
    """
    selection = PathSelection(patterns or ())
    with read_options.open_agent() as agent:
        snapshots = [find_snapshot_to_restore(agent, name, read_options.series)[0] for name in (old, new)]
    before, after = (Listing(agent.keys, snapshot.manifest) for snapshot in snapshots)
    counts: Counter[str] = Counter()

    def iter_shown_differences() -> Iterator[Difference]:
        for difference in iter_differences(before, after, selection):
            counts[difference.change] += 1
            if metadata or difference.change != "metadata":
                yield difference

    if as_json:
        _print_json_list(
            {
                "path": format_path(difference.entry.path),
                "change": difference.change,
                "type": _get_type_name(difference.entry),
                "old_size_bytes": difference.old_size_bytes,
                "new_size_bytes": difference.new_size_bytes,
            }
            for difference in iter_shown_differences()
        )
    else:
        _print_lines(
            f"{_SIGNS[item.change]} {format_path(item.entry.path)}{'/' * item.entry.is_directory}"
            for item in iter_shown_differences()
        )
    selection.check_all_matched("either snapshot")
    if not as_json:
        warn(
            f"{counts['added']:,} added, {counts['removed']:,} removed, "
            f"{counts['modified'] + counts['type']:,} modified, {counts['metadata']:,} metadata only"
        )


def _get_type_name(entry: Entry) -> str:
    """Return the JSON value for the file type of `entry`."""
    return _TYPE_NAMES.get(stat.S_IFMT(entry.mode), "unknown")


@lru_cache(maxsize=4096)
def _format_mtime(seconds: int) -> str | None:
    return format_timestamp(seconds) if -MAX_TIMESTAMP // 10 <= seconds <= MAX_TIMESTAMP else None


def _format_entry(entry: Entry, users: Mapping[int, str], groups: Mapping[int, str]) -> str:
    """Format `entry` as a line of `ls --long`."""
    target = f" -> {os.fsdecode(entry.target)}" if entry.target else ""
    user, group = users.get(entry.uid, entry.uid), groups.get(entry.gid, entry.gid)
    return (
        f"{stat.filemode(entry.mode)} {user:<8} {group:<8} {entry.size_bytes:>13} "
        f"{_format_mtime(entry.mtime_seconds) or '?':<20} {format_path(entry.path)}{target}"
    )


def _build_entry_json(entry: Entry) -> dict[str, object]:
    """Return the object that `ls --json` prints for `entry`."""
    return {
        "path": format_path(entry.path),
        "type": _get_type_name(entry),
        "size_bytes": entry.size_bytes,
        "mode": stat.S_IMODE(entry.mode),
        "uid": entry.uid,
        "gid": entry.gid,
        "modified": _format_mtime(entry.mtime_seconds),
        "mtime_ns": entry.mtime_ns,
        "target": os.fsdecode(entry.target) if entry.target else None,
        "hard_link": format_path(entry.hard_link) if entry.hard_link else None,
    }


def _print_lines(lines: Iterable[str]) -> None:
    """Print escaped `lines`, with one write for each batch."""
    for chunk in batched(lines, _BATCH_SIZE, strict=False):
        sys.stdout.write("\n".join(map(escape_text, chunk)) + "\n")


def _print_json_list(rows: Iterable[Mapping[str, object]]) -> None:
    """Print `rows` as one JSON array, with one write for each batch."""
    opening = "["
    for chunk in batched(rows, _BATCH_SIZE, strict=False):
        sys.stdout.write(opening + json.dumps(chunk)[1:-1])
        opening = ", "
    sys.stdout.write("[]\n" if opening == "[" else "]\n")
