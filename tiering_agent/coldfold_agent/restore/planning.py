"""Compares the listing with the target, and decides for each path whether to write, keep or omit it."""

import os
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain, groupby, islice
from operator import attrgetter, itemgetter

import numpy as np

from coldfold_agent.agent import Agent
from coldfold_agent.chunking import Block
from coldfold_agent.listing.entries import Entry, compute_digest, format_file_type, make_path_sort_key
from coldfold_agent.restore.fetching import Fetcher
from coldfold_agent.restore.files import RestoreTask
from coldfold_agent.restore.local import LocalBlocks
from coldfold_agent.restore.metadata import apply_permissions, describe_wider_access, has_metadata
from coldfold_agent.restore.recipe import SOURCE_CHANGED, BlockNotStoredError, RecipeReader
from coldfold_agent.restore.request import RestoreRequest, RestoreTracker
from coldfold_agent.restore.scratch import InodeSet, LinkSources, ScratchList
from coldfold_agent.restore.target import (
    PARTIAL_NAME,
    DirectoryCursor,
    is_safe_path,
    make_partial_name,
    make_partial_path,
    make_proc_path,
    open_at,
    stat_at,
)
from coldfold_common.errors import DamageError
from coldfold_storage.intervals import Intervals
from coldfold_storage.snapshots import Snapshot

NAME_COLLISION = "its name collides with another in the snapshot: the target ignores case or Unicode form"
_MAX_INT64 = (1 << 63) - 1
_SHARED_MODE = stat.S_ISVTX | stat.S_IWOTH
_SHARED_HINT = "it also holds other files, so only --overwrite changes it"
_OWNER_HINT = "only its owner can change it"


class RestoreContext:
    """The state that the planner and the writers of one restore share. `stack` closes it."""

    def __init__(self, agent: Agent, snapshot: Snapshot, request: RestoreRequest, stack: ExitStack) -> None:
        self.agent, self.request, self.stack = agent, request, stack
        self.target = os.fsencode(os.path.realpath(request.target))
        self.tracker, self.recipe = RestoreTracker(), RecipeReader(agent.repository, snapshot)
        self.fetcher = Fetcher(agent.repository, egress=request.egress, dry_run=request.dry_run)
        stack.callback(self.fetcher.close)
        self.local = stack.enter_context(closing(LocalBlocks(agent.keys, agent.progress)))


class RestorePlan:
    """The work of a restore, in listing order."""

    def __init__(self, stack: ExitStack) -> None:
        self.tasks = stack.enter_context(closing(ScratchList(list[RestoreTask])))
        self.links = stack.enter_context(closing(ScratchList(list[tuple[RestoreTask, bytes]])))
        """Hard links, each with its source path."""
        self.file_count = self.size_bytes = self.unchanged_count = 0
        self.directories_to_reset: set[bytes] = set()
        """Existing directories whose permissions are reset before anything is written below them."""


class RestorePlanner:
    """Makes one plan, indexes the blocks of existing files, and resets the files with too wide access.

    `root` is None if the target does not exist. Without `is_selected`, hard links become separate files.
    """

    def __init__(
        self, context: RestoreContext, root: int | None, is_selected: Callable[[bytes], bool] | None
    ) -> None:
        self._plan, self._local, self._tracker = RestorePlan(context.stack), context.local, context.tracker
        self._cursor = None if root is None else context.stack.enter_context(DirectoryCursor(root))
        self._overwrite, self._dry_run = context.request.overwrite, context.request.dry_run
        self._prefix, self._is_selected, self._uid = context.target + b"/", is_selected, os.geteuid()
        self._missing_blocks = _find_missing_blocks(context) or None
        is_partial = context.recipe.snapshot.state == "partial"
        self._missing_reason: str | DamageError = SOURCE_CHANGED if is_partial else BlockNotStoredError()
        self._inodes, self._link_sources = InodeSet(), LinkSources()
        self._wider_directories: dict[bytes, str] = {}
        """Existing directories that grant more access than saved, with the difference."""
        self._foreign_children: dict[bytes, set[bytes]] = {}
        """For those of them that may be mere ancestors of the restored files, the names without an entry."""

    def make_plan(self, entries: Iterable[Entry]) -> RestorePlan:
        """Plan all `entries`, which are in listing order."""
        with closing(self._inodes), closing(self._link_sources):
            self._add_entries(entries)
        return self._plan

    def _add_entries(self, entries: Iterable[Entry]) -> None:
        absent_prefix: bytes | None = None if self._cursor else b""
        omitted_prefix: bytes | None = None
        for entry, segments in _group_segments(entries, self._tracker):
            path = entry.path
            if omitted_prefix is not None and path.startswith(omitted_prefix):
                continue
            if self._foreign_children:
                self._update_foreign_children(entry)
            is_absent = absent_prefix is not None and path.startswith(absent_prefix)
            try:
                task = RestoreTask(entry) if is_absent else self._compare_entry(entry, segments)
            except OSError as error:
                task = None
                self._tracker.omit_path(path, error)
            if task is None:
                if entry.is_directory:
                    omitted_prefix = self._tracker.omit_subtree(path)
            elif entry.is_directory:
                if task.replaced_inode is None and not is_absent:
                    absent_prefix = path + b"/"
                self._plan.tasks.append(task, _estimate_weight(entry))
            else:
                self._add_file(task, segments)
        # Resetting a shared ancestor, such as /home, could lock out the users of its other children.
        for path, difference in self._wider_directories.items():
            if self._foreign_children.get(path):
                self._tracker.record_permission_error(path, f"{difference}; {_SHARED_HINT}")
            else:
                self._record_reset(path)
                self._plan.directories_to_reset.add(path)

    def _add_file(self, task: RestoreTask, segments: Iterable[Entry]) -> None:
        entry, plan, missing = task.entry, self._plan, self._missing_blocks
        if missing is not None and any(_uses_blocks(segment, missing) for segment in segments):
            self._tracker.omit_path(entry.path, self._missing_reason)
            return
        plan.file_count += 1
        if (source := entry.hard_link) and self._is_selected:
            if source in self._tracker.omitted or not self._is_selected(source):
                source = self._link_sources.choose_source(source, entry.path)
            if source != entry.path:
                plan.links.append((task, source), _estimate_weight(entry))
                return
        plan.size_bytes += entry.size_bytes
        for segment in segments:
            if segment is not entry:
                task = RestoreTask(segment, task.replaced_inode, task.partial_inode)
            plan.tasks.append(task, _estimate_weight(segment))

    def _compare_entry(self, entry: Entry, segments: Iterable[Entry]) -> RestoreTask | None:
        """Return None if the target is up to date. Raise OSError if its path must not be replaced."""
        assert self._cursor
        try:
            directory, name = self._cursor.open_parent(entry.path)
        except FileNotFoundError:
            return RestoreTask(entry)
        existing = stat_at(directory, name)
        if existing is None:
            return RestoreTask(entry, None, self._find_partial_inode(directory, name, entry))
        if stat.S_IFMT(existing.st_mode) != stat.S_IFMT(entry.mode):
            saved_type, existing_type = format_file_type(entry.mode), format_file_type(existing.st_mode)
            raise FileExistsError(f"it is {saved_type}, but the target has {existing_type} there")
        if entry.is_directory:
            self._check_directory_access(directory, name, entry)
            return RestoreTask(entry, existing.st_ino)
        if self._overwrite and existing.st_nlink == 1 and not self._inodes.add_if_new(existing):
            raise FileExistsError(NAME_COLLISION)
        is_equal = self._has_content(directory, name, existing, entry, segments)
        if not self._overwrite and not is_equal:
            raise FileExistsError("the target has a different one, which was kept (see --overwrite)")
        if not (is_equal and self._keep_file(directory, name, existing, entry)):
            return RestoreTask(entry, existing.st_ino, self._find_partial_inode(directory, name, entry))
        self._plan.unchanged_count += 1
        if not self._dry_run:
            with suppress(OSError):
                os.unlink(make_partial_name(name), dir_fd=directory)
        return None

    def _has_content(
        self, directory: int, name: bytes, existing: os.stat_result, entry: Entry, segments: Iterable[Entry]
    ) -> bool:
        if stat.S_ISLNK(entry.mode):
            return os.readlink(name, dir_fd=directory) == entry.target
        if not entry.is_file:
            return existing.st_rdev == entry.device
        with suppress(PermissionError), open_at(directory, name, os.O_RDONLY) as descriptor:
            blocks = self._local.add_file(self._prefix + entry.path, descriptor, existing.st_size)
            is_equal = existing.st_size == entry.size_bytes and all(
                _matches_segment(blocks, segment) for segment in segments
            )
            return not sum(1 for _ in blocks) and is_equal  # The rest is read for reuse.
        return False

    def _find_partial_inode(self, directory: int, name: bytes, entry: Entry) -> int | None:
        """Return the inode of a resumable partial file. One that another user can open is not resumable."""
        name = make_partial_name(name)
        partial = stat_at(directory, name)
        if not (partial and entry.is_file and stat.S_ISREG(partial.st_mode)):
            return None
        if partial.st_nlink != 1 or partial.st_uid not in (self._uid, entry.uid):
            return None
        with suppress(PermissionError), open_at(directory, name, os.O_RDWR) as file:
            path = make_partial_path(self._prefix + entry.path)
            deque(self._local.add_file(path, file, partial.st_size), maxlen=0)
            return partial.st_ino
        return None

    def _keep_file(self, directory: int, name: bytes, existing: os.stat_result, entry: Entry) -> bool:
        """Keep a file with the saved content, resetting wider access. Return False if it must be replaced."""
        with open_at(directory, name, os.O_PATH) as descriptor:
            handle, is_root = make_proc_path(descriptor), self._uid == 0
            if self._overwrite and (entry.hard_link or not has_metadata(handle, entry, owner=is_root)):
                return False
            if not os.path.samestat(os.fstat(descriptor), existing):
                raise OSError("it was replaced during the restore")
            difference = describe_wider_access(handle, entry)
            has_wrong_owner = is_root and (existing.st_uid, existing.st_gid) != (entry.uid, entry.gid)
            if not (difference or has_wrong_owner) or stat.S_ISLNK(entry.mode):
                return True
            if self._overwrite:
                return False
            if self._uid not in (0, existing.st_uid):
                self._tracker.record_permission_error(entry.path, f"{difference}; {_OWNER_HINT}")
                return True
            # Other links may lie outside the target, and the previous owner may have it open for writing.
            is_setid = entry.mode & (stat.S_ISUID | stat.S_ISGID)
            if existing.st_nlink > 1 or is_setid or b"security.capability" in dict(entry.xattrs):
                return False
            self._record_reset(entry.path)
            if not self._dry_run:
                apply_permissions(handle, entry, self._tracker)
        return True

    def _check_directory_access(self, parent: int, name: bytes, entry: Entry) -> None:
        with open_at(parent, name, os.O_PATH | os.O_DIRECTORY) as descriptor:
            handle = make_proc_path(descriptor)
            if not (difference := describe_wider_access(handle, entry)):
                return
            existing = os.fstat(descriptor)
            if self._uid not in (0, existing.st_uid):
                self._tracker.record_permission_error(entry.path, f"{difference}; {_OWNER_HINT}")
            elif not self._overwrite and existing.st_mode & _SHARED_MODE == _SHARED_MODE:
                self._tracker.record_permission_error(entry.path, f"{difference}; {_SHARED_HINT}")
            else:
                self._wider_directories[entry.path] = difference
                if not self._overwrite and existing.st_mode & stat.S_IRUSR:
                    self._foreign_children[entry.path] = set(os.listdir(os.fsencode(handle)))

    def _update_foreign_children(self, entry: Entry) -> None:
        parent, _, name = entry.path.rpartition(b"/")
        if parent in self._foreign_children:
            self._foreign_children[parent].discard(name)
            # A selected directory in which the backup found a file is more than an ancestor.
            is_scanned_file = not entry.is_directory and entry.origin == "found"
            if is_scanned_file and (not self._is_selected or self._is_selected(parent)):
                del self._foreign_children[parent]

    def _record_reset(self, path: bytes) -> None:
        verb = "would be" if self._dry_run else "were"
        self._tracker.record_warning(path, f"existing owner and permissions {verb} reset to the saved ones")


def _find_missing_blocks(context: RestoreContext) -> Intervals:
    """Return the blocks that neither the repository nor a local file has."""
    missing = Intervals.from_ranges()
    for block_indexes, fingerprints in context.recipe.iter_missing_blocks():
        local_rows = [row for row, _, _ in context.local.find_blocks(fingerprints)]
        missing |= Intervals.from_points(np.delete(block_indexes, local_rows))
    return missing


def _group_segments(
    entries: Iterable[Entry], tracker: RestoreTracker
) -> Iterator[tuple[Entry, Iterable[Entry]]]:
    """Yield each valid path's first entry and its segments, which are readable until the next is yielded."""
    last_sort_key = b""
    for group in map(itemgetter(1), groupby(entries, attrgetter("path"))):
        entry, second = next(group), next(group, None)
        path = entry.path
        sort_key = make_path_sort_key(path)
        if not is_safe_path(path):
            tracker.omit_path(path, DamageError("its name in the listing leads out of the target"))
        elif sort_key <= last_sort_key:
            tracker.omit_path(path, DamageError("the listing has it twice or out of order"))
        elif path.endswith(b".partial") and PARTIAL_NAME.fullmatch(path.rpartition(b"/")[2]):
            tracker.omit_path(path, "its name is reserved for the partial file of an interrupted restore")
        else:
            last_sort_key = sort_key
            if second is None and _covers_file(entry, (entry,)):
                yield entry, (entry,)
                continue
            with closing(ScratchList(list[Entry])) as segments:
                for segment in chain((entry, second) if second else (entry,), group):
                    segments.append(segment, len(segment.lengths))
                if entry.size_bytes and _covers_file(entry, segments):
                    yield entry, segments
                else:
                    reason = f"its entries in the listing do not cover exactly {entry.size_bytes} bytes"
                    tracker.omit_path(path, DamageError(reason))


def _covers_file(entry: Entry, segments: Iterable[Entry]) -> bool:
    offset = 0
    for segment in segments:
        if segment.offset != offset or segment.size_bytes != entry.size_bytes:
            return False
        offset = segment.end_offset
        if (entry.size_bytes and offset == segment.offset) or segment.first_block > _MAX_INT64 // 2:
            return False
    return offset == entry.size_bytes <= _MAX_INT64 and (not offset or stat.S_ISREG(entry.mode))


def _matches_segment(blocks: Iterator[Block], segment: Entry) -> bool:
    """Consume as many `blocks` as `segment` has, and compare them. Equal content has equal blocks."""
    expected = list(segment.iter_blocks())
    actual = [(block.offset, block.length, block.fingerprint) for block in islice(blocks, len(expected))]
    digest = compute_digest(b"".join(row[2] for row in actual))
    return [row[:2] for row in actual] == expected and digest == segment.digest


def _estimate_weight(entry: Entry) -> int:
    xattr_bytes = sum(len(value) for _, value in entry.xattrs) if entry.xattrs else 0
    return len(entry.lengths) + (len(entry.path) + xattr_bytes) // 32


def _uses_blocks(entry: Entry, blocks: Intervals) -> bool:
    first = np.array([entry.first_block])
    return entry.block_count > 0 and bool(blocks.overlaps(first, first + entry.block_count)[0])
